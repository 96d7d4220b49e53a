"""Fused element-wise arithmetic, and copies between any two tensors."""

import math
from collections.abc import Sequence

import numpy as np

from clserve.graph.expression import OPERAND, Expression, Step, call, is_float_cast, may_overflow_half
from clserve.graph.primitives import Elementwise
from clserve.kernels.builder import Builder, Output
from clserve.kernels.defines import expression_defines, operand_entry, storage, value_type
from clserve.kernels.launch import Memory, ceil_div, divisor
from clserve.kernels.tensor import Tensor, merged_axes, row_major
from clserve.ops.spec import FLOAT16, Spec, is_narrow_float

_RANKS = 1, 3, 5, 12  # few, so that programs are shared
_VECTORS_PER_RUN = 512
_SHORTEST_VECTOR_LINE = 3


def elementwise(builder: Builder, primitive: Elementwise, inputs: list[Tensor], y: Output) -> Tensor:
    if is_float_cast(primitive.expression):
        return inputs[0]
    # Along an axis that no input varies on, as in an expanded mask, one element stands for all.
    shape = y.spec.shape
    varies = [any(x.strides[axis] and x.shape[axis] > 1 for x in inputs) for axis in range(len(shape))]
    if (
        needed := tuple(size if used else 1 for size, used in zip(shape, varies, strict=True))
    ) != shape and not y.final_order:
        parts = [x._replace(spec=Spec(tuple(map(min, x.shape, needed)), x.dtype)) for x in inputs]
        return elementwise(builder, primitive, parts, Output(Spec(needed, y.spec.dtype))).expanded(shape)
    whole = [x for x in inputs if isinstance(x.memory, Memory) and x.shape == y.spec.shape]
    if not any(x.dtype == FLOAT16 for x in whole) or may_overflow_half(primitive.expression, inputs):
        y = y.unrounded()
    result = y.allocate(whole[0].order if whole else row_major(len(y.spec.shape)), lambda view: True)
    evaluate(builder, primitive.expression, inputs, result)
    return result


def copy(builder: Builder, x: Tensor, y: Tensor) -> None:
    """`x` broadcasts. Without a change of dtype, its bits are kept."""
    if x.dtype != y.dtype:
        evaluate(builder, call("cast", [x.dtype], y.dtype), [x], y)
        return
    word = np.dtype(f"u{x.dtype.itemsize}")
    x, y = (view._replace(spec=Spec(view.shape, word)) for view in (x, y))
    evaluate(builder, (Step(OPERAND, (0,), word),), [x], y)


def evaluate(builder: Builder, expression: Expression, operands: Sequence[Tensor], y: Tensor) -> None:
    if y.spec.size == 0:
        return
    views = [view.expanded(y.shape).transposed(y.order) for view in (*operands, y)]
    axes = merged_axes(views[-1].shape, [view.strides for view in views])
    unit_axis = 1, (0,) * len(views)
    length, steps = axes.pop() if axes and axes[-1][1][-1] == 1 else unit_axis
    rank = next(rank for rank in _RANKS if rank >= len(axes))
    axes = [*reversed(axes), *[unit_axis] * (rank - len(axes))]
    layouts = [(view.offset, steps[i], *(strides[i] for _, strides in axes)) for i, view in enumerate(views)]

    width = _width(builder, expression, length, layouts, y)
    vectors = ceil_div(length, width)
    inners = min(vectors, _VECTORS_PER_RUN) if builder.target.is_cpu else vectors
    runs = ceil_div(vectors, inners)
    kinds = {step.arguments[0]: value_type(step.dtype) for step in expression if step.function == OPERAND}
    entries = (operand_entry(i, x.dtype, kinds[i], steps[i], rank) for i, x in enumerate(operands))
    builder.launch_grid(
        "elementwise/elementwise.cl",
        storage(y.dtype, y.dtype, width, value_type(y.dtype))
        | expression_defines(expression, [f"value{i}" for i in range(len(operands))])
        | {"OPERANDS(X)": " ".join(entries), "COUNT": len(operands), "RANK": rank},
        y.spec.size // length * runs,
        inners,
        *(view.memory for view in views),
        (length, divisor(runs), *(divisor(size) for size, _ in axes), *layouts),
    )


def _width(builder: Builder, expression: Expression, length: int, layouts: list[tuple[int, ...]], y: Tensor) -> int:
    """Vectors of integers, bools and doubles follow other rules than scalars, so they are only loaded and cast."""
    others = {index for index, step in enumerate(expression) if not is_narrow_float(step.dtype)}
    for index, (function, arguments, _) in enumerate(expression):
        if function not in (OPERAND, "cast") and others.intersection((index, *arguments)):
            return 1
    if builder.target.is_cpu:
        return builder.target.vector_width if length >= _SHORTEST_VECTOR_LINE else 1
    starts = (start for offset, step, *strides in layouts if step == 1 for start in (offset, *strides))
    return builder.target.width_for(math.gcd(length, *starts), y.dtype)
