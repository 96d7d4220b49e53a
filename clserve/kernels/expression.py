"""An expression as the macros STEPS and RESULT. Only function names and numbers reach the source, never users' text."""

from collections.abc import Sequence

import numpy as np

from clserve.graph.expression import MAX_EPILOGUE_NUMBERS, OPERAND, Epilogue, Expression
from clserve.kernels.tensor import c_type
from clserve.ops.spec import FLOAT64, is_narrow_float

# The functions that functions.cl defines again for doubles.
_DOUBLE_FORMS = {"clamp", "exp", "tanh", "erf", "sigmoid", "gelu", "tanh_gelu", "hardswish", "hard_sigmoid", "elu"}
_DOUBLE_FORMS |= {"softplus", "divide_or_zero", "finite_or_zero", "nudge"}


def value_type(dtype: np.dtype) -> str:
    return "float" if is_narrow_float(dtype) else c_type(dtype)


def expression_defines(expression: Expression, operands: Sequence[str]) -> dict[str, int | str]:
    """`operands` is the source text that reads each one."""
    statements = []
    for index, (function, arguments, dtype) in enumerate(expression):
        names, kind = ", ".join(f"v{argument}" for argument in arguments), value_type(dtype)
        if function == OPERAND:
            text = operands[arguments[0]]
        elif function == "divide" and dtype != FLOAT64 and _is_only_approximated(expression, index):
            text = f"op_fast_divide({names})"
        elif function == "cast":
            text = f"CONVERT({kind}, {names})"
        else:
            text = f"{'double' if dtype == FLOAT64 and function in _DOUBLE_FORMS else 'op'}_{function}({names})"
        statements.append(f"const VECTOR({kind}) v{index} = {text};")
    return {"STEPS": " ".join(statements), "RESULT": f"v{len(expression) - 1}"}


def _is_only_approximated(expression: Expression, index: int) -> bool:
    """As in an exported GELU, whose correctly rounded division would cost ConvNeXt 7% on a GPU."""
    readers = {step.function for step in expression if step.function != OPERAND and index in step.arguments}
    return bool(readers) and readers <= {"erf", "sigmoid", "tanh"}


def epilogue_defines(epilogue: Epilogue) -> dict[str, int | str]:
    """For include/epilogue.cl."""
    numbers = iter(range(MAX_EPILOGUE_NUMBERS))
    texts = [operand if isinstance(operand, str) else f"given.at[{next(numbers)}]" for operand in epilogue.operands]
    return expression_defines(epilogue.expression, texts) | {"HAS_RESIDUAL": "residual" in texts}


def epilogue_numbers(epilogue: Epilogue) -> tuple[float, ...]:
    numbers = [float(operand) for operand in epilogue.operands if not isinstance(operand, str)]
    return (*numbers, *[0.0] * (MAX_EPILOGUE_NUMBERS - len(numbers)))
