"""The launch of matmul.cl."""

import math

import numpy as np

from clserve.kernels.builder import Builder
from clserve.kernels.elementwise import copy
from clserve.kernels.expression import value_type
from clserve.kernels.launch import Value, ceil_div, divisor, round_up
from clserve.kernels.move import dense
from clserve.kernels.tensor import storage
from clserve.kernels.view import View, merged_axes, new_view, row_major
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT16, FLOAT32, Spec

_USUAL_RANK = 2


def matmul(builder: Builder, a: View, b: View, y: Spec) -> View:
    target, order, (*stack, rows, columns) = builder.target, row_major(len(y.shape)), y.shape
    tile_rows, vectors, width = (6, 2, target.vector_width) if target.is_cpu else (8, 1, 4)
    if target.is_cpu and a.dtype == FLOAT16:
        a = dense(builder, a, a.order, FLOAT32)
    padded = _padded(builder, b, round_up(columns, vectors * width), a.dtype)
    strides = [x.expanded((*stack, *x.shape[-2:])).strides[:-2] for x in (a, padded)]
    axes: list[Value] = [(divisor(size), *steps) for size, steps in reversed(merged_axes(stack, strides))]
    rank = _USUAL_RANK if len(axes) <= _USUAL_RANK else MAX_RANK
    axes += [(divisor(1), 0, 0)] * (rank - len(axes))
    result, strips = new_view(y, order), ceil_div(rows, tile_rows)
    builder.launch_grid(
        "matmul/matmul.cl",
        storage(a.dtype, y.dtype, width, value_type(y.dtype)) | {"ROWS": tile_rows, "VECTORS": vectors, "RANK": rank},
        math.prod(stack) * strips,
        padded.shape[-1] // (vectors * width),
        *(a.memory, padded.memory, result.memory),
        (rows, columns, a.shape[-1], a.offset, *a.strides[-2:], divisor(strips), *axes),
    )
    return result


def _padded(builder: Builder, b: View, columns: int, dtype: np.dtype) -> View:
    order = row_major(len(b.shape))
    if columns == b.shape[-1]:
        return dense(builder, b, order, dtype)
    padded = new_view(Spec((*b.shape[:-1], columns), dtype), order)
    copy(builder, b, padded.sliced(order[-1], 0, b.shape[-1]))
    return padded
