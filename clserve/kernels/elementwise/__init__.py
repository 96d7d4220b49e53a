"""Launches of elementwise.cl: fused arithmetic, and copies between any two views."""

import math
from collections.abc import Sequence

import numpy as np

from clserve.graph.expression import OPERAND, Expression, Step, call
from clserve.kernels.builder import Builder
from clserve.kernels.expression import expression_defines, value_type
from clserve.kernels.launch import ceil_div, divisor
from clserve.kernels.tensor import c_type, storage
from clserve.kernels.view import View, merged_axes
from clserve.ops.spec import FLOAT16, Spec, is_narrow_float

_RANKS = 1, 3, 5, 12  # few, so that programs are shared
_VECTORS_PER_RUN = 512
_SHORTEST_VECTOR_LINE = 3
_STRIDED = 2


def copy(builder: Builder, x: View, y: View) -> None:
    """`x` broadcasts. Without a change of dtype, its bits are kept."""
    if x.dtype != y.dtype:
        evaluate(builder, call("cast", [x.dtype], y.dtype), [x], y)
        return
    word = np.dtype(f"u{x.dtype.itemsize}")
    x, y = (view._replace(spec=Spec(view.shape, word)) for view in (x, y))
    evaluate(builder, (Step(OPERAND, (0,), word),), [x], y)


def evaluate(builder: Builder, expression: Expression, operands: Sequence[View], y: View) -> None:
    if y.spec.size == 0:
        return
    views = [view.expanded(y.shape).transposed(y.order) for view in (*operands, y)]
    axes = merged_axes(views[-1].shape, [view.strides for view in views])
    nowhere = 1, (0,) * len(views)
    length, steps = axes.pop() if axes and axes[-1][1][-1] == 1 else nowhere
    rank = next(rank for rank in _RANKS if rank >= len(axes))
    axes = [*reversed(axes), *[nowhere] * (rank - len(axes))]
    places = [(view.offset, steps[i], *(strides[i] for _, strides in axes)) for i, view in enumerate(views)]

    width = _width(builder, expression, length, places, y)
    vectors = ceil_div(length, width)
    inners = min(vectors, _VECTORS_PER_RUN) if builder.target.is_cpu else vectors
    runs = ceil_div(vectors, inners)
    kinds = {step.arguments[0]: value_type(step.dtype) for step in expression if step.function == OPERAND}
    listed = (
        f"X({i}, {c_type(x.dtype)}, {'FROM_HALF' if x.dtype == FLOAT16 else 'FROM_PLAIN'}, {kinds[i]}, "
        f"{steps[i] if steps[i] in (0, 1) else _STRIDED})"
        for i, x in enumerate(operands)
    )
    builder.launch_grid(
        "elementwise/elementwise.cl",
        storage(y.dtype, y.dtype, width, value_type(y.dtype))
        | expression_defines(expression, [f"operand{i}" for i in range(len(operands))])
        | {"OPERANDS(X)": " ".join(listed), "COUNT": len(operands), "RANK": rank},
        y.spec.size // length * runs,
        inners,
        *(view.memory for view in views),
        (length, divisor(runs), *(divisor(size) for size, _ in axes), *places),
    )


def _width(builder: Builder, expression: Expression, length: int, places: list[tuple[int, ...]], y: View) -> int:
    """Vectors of integers, bools and doubles follow other rules than scalars, so they are only loaded and cast."""
    others = {index for index, step in enumerate(expression) if not is_narrow_float(step.dtype)}
    for index, (function, arguments, _) in enumerate(expression):
        if function not in (OPERAND, "cast") and others.intersection((index, *arguments)):
            return 1
    if builder.target.is_cpu:
        return builder.target.vector_width if length >= _SHORTEST_VECTOR_LINE else 1
    starts = (start for offset, step, *strides in places if step == 1 for start in (offset, *strides))
    return builder.target.width_for(math.gcd(length, *starts), y.dtype)
