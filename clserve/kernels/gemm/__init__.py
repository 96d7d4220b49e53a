"""Matrix products of two activations. Those with constant weights are convolutions."""

import math

import numpy as np

from clserve.graph.primitives import MatMul
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import storage, value_type
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import ByValue, ceil_div, divisor, round_up
from clserve.kernels.tensor import Tensor, merged_axes, new_tensor, row_major
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT16, FLOAT32, Spec

_USUAL_RANK = 2


def matmul(builder: Builder, primitive: MatMul, inputs: list[Tensor], output: Output) -> Tensor:
    (a, b), y = inputs, output.spec
    target, order, (*stack, rows, columns) = builder.target, row_major(len(y.shape)), y.shape
    tile_rows, vectors, width = (6, 2, target.vector_width) if target.is_cpu else (8, 1, 4)
    if target.is_cpu and a.dtype == FLOAT16:
        a = convert(builder, a, a.order, FLOAT32)
    padded = _padded(builder, b, round_up(columns, vectors * width), a.dtype)
    strides = [x.expanded((*stack, *x.shape[-2:])).strides[:-2] for x in (a, padded)]
    axes: list[ByValue] = [(divisor(size), *steps) for size, steps in reversed(merged_axes(stack, strides))]
    rank = _USUAL_RANK if len(axes) <= _USUAL_RANK else MAX_RANK
    axes += [(divisor(1), 0, 0)] * (rank - len(axes))
    result, strips = new_tensor(y, order), ceil_div(rows, tile_rows)
    builder.launch_grid(
        "gemm/matmul.cl",
        storage(a.dtype, y.dtype, width, value_type(y.dtype)) | {"ROWS": tile_rows, "VECTORS": vectors, "RANK": rank},
        math.prod(stack) * strips,
        padded.shape[-1] // (vectors * width),
        *(a.memory, padded.memory, result.memory),
        (rows, columns, a.shape[-1], a.offset, *a.strides[-2:], divisor(strips), *axes),
    )
    return result


def _padded(builder: Builder, b: Tensor, columns: int, dtype: np.dtype) -> Tensor:
    order = row_major(len(b.shape))
    if columns == b.shape[-1]:
        return convert(builder, b, order, dtype)
    padded = new_tensor(Spec((*b.shape[:-1], columns), dtype), order)
    copy(builder, b, padded.sliced(order[-1], 0, b.shape[-1]))
    return padded
