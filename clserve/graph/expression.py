"""Element-wise arithmetic as a list of steps. Each function is defined in kernels/include/functions.cl."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from clserve.ops import Activation
from clserve.ops.activation import clamp_bounds
from clserve.ops.spec import FLOAT32, is_narrow_float

OPERAND = "operand"
_FAST_GROWING = "exp", "expm1", "sinh", "cosh", "power"


class Step(NamedTuple):
    function: str
    arguments: tuple[int, ...]  # earlier steps; for OPERAND, which one
    dtype: np.dtype


Expression = tuple[Step, ...]  # the last step is the result


def call(function: str, operands: Sequence[np.dtype], dtype: np.dtype) -> Expression:
    loads = tuple(Step(OPERAND, (index,), held) for index, held in enumerate(operands))
    return *loads, Step(function, tuple(range(len(loads))), dtype)


def append(steps: list[Step], expression: Expression, operands: Sequence[int]) -> int:
    """Adds the expression to `steps`, reading each operand from the given step. Returns its result's step."""
    places: list[int] = []
    for step in expression:
        if step.function == OPERAND:
            places.append(operands[step.arguments[0]])
        else:
            places.append(len(steps))
            steps.append(step._replace(arguments=tuple(places[argument] for argument in step.arguments)))
    return places[-1]


def is_float_cast(expression: Expression) -> bool:
    """Whether it only changes between float16 and float32, which every kernel can do as it reads."""
    return all(step.function in (OPERAND, "cast") and is_narrow_float(step.dtype) for step in expression)


def may_overflow_half(expression: Expression, operands: Sequence[object]) -> bool:
    """Whether it has an exponential, a power or a square."""
    sources = [
        operands[step.arguments[0]] if step.function == OPERAND else index for index, step in enumerate(expression)
    ]
    return any(
        function in _FAST_GROWING or (function == "multiply" and sources[arguments[0]] == sources[arguments[1]])
        for function, arguments, _ in expression
    )


class Epilogue(NamedTuple):
    """The element-wise arithmetic that a kernel applies to each finished accumulator before it stores it."""

    expression: Expression
    # Each "tensor" is the node's next input, and broadcasts to the result's shape.
    operands: tuple[Literal["accumulator", "tensor"] | float, ...]
    dtype: np.dtype | None = None  # how the result must be stored; None leaves it to the target


def chained(first: Epilogue, second: Epilogue) -> Epilogue:
    """`second` takes the result of `first` as its accumulator."""
    steps, operands, places = list(first.expression), list(first.operands), []
    for operand in second.operands:
        places.append(len(first.expression) - 1 if operand == "accumulator" else len(steps))
        if operand != "accumulator":
            steps.append(Step(OPERAND, (len(operands),), FLOAT32))
            operands.append(operand)
    append(steps, second.expression, places)
    return Epilogue(tuple(steps), tuple(operands), second.dtype)


def epilogue_of(activation: Activation | None) -> Epilogue:
    """No activation is a clamp too, so that it shares a program with the ReLUs."""
    if bounds := clamp_bounds(activation):
        return Epilogue(call("clamp", [FLOAT32] * 3, FLOAT32), ("accumulator", *bounds))
    assert activation is not None
    numbers = (activation.slope,) if activation.kind == "leaky_relu" else ()
    return Epilogue(call(activation.kind, [FLOAT32] * (1 + len(numbers)), FLOAT32), ("accumulator", *numbers))


def requantizing(low: int, high: int, zero_point: int, dtype: np.dtype) -> Epilogue:
    """`clamp(round(accumulator) + zero_point, low, high)`."""
    numbers = map(float, (low - zero_point, high - zero_point, zero_point))
    return Epilogue(call("quantize", [FLOAT32] * 4, FLOAT32), ("accumulator", *numbers), dtype)


NO_EPILOGUE = epilogue_of(None)
# For a convolution of integers: its accumulators as they are, without its scale and bias.
INTEGER_SUMS = Epilogue((Step(OPERAND, (0,), FLOAT32),), ("accumulator",), np.dtype(np.int32))
