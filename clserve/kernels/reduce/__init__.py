"""Reductions along any axes, and running sums."""

import itertools
import math

from clserve.graph.primitives import ArgReduce, CumSum, Reduce
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import storage, value_type
from clserve.kernels.launch import divisor
from clserve.kernels.lines import lines_of
from clserve.kernels.pooling import pool_globally
from clserve.kernels.tensor import Tensor, around, dense_tensor, row_major
from clserve.ops.spec import FLOAT32, Spec, is_narrow_float


def reduce(builder: Builder, primitive: Reduce, inputs: list[Tensor], y: Output) -> Tensor:
    """Each run of axes that are adjacent in memory is a global pooling."""
    order, dtype = inputs[0].order, y.unrounded().spec.dtype
    x = convert(builder, inputs[0], order)
    long_axes = (axis for axis in order if x.shape[axis] > 1)
    runs = [list(run) for reduced, run in itertools.groupby(long_axes, primitive.axes.__contains__) if reduced]
    dtype = FLOAT32 if len(runs) > 1 and is_narrow_float(dtype) else dtype  # partial sums are never rounded
    for run in runs[::-1] or [[primitive.axes[0]]]:
        outer, inner = around(x.shape, order, run[0], run[-1])
        spec = Spec((outer, math.prod(x.shape[axis] for axis in run), inner), x.dtype)
        shape = tuple(1 if axis in run else size for axis, size in enumerate(x.shape))
        x = dense_tensor(pool_globally(builder, primitive.kind, x.memory, spec, dtype), Spec(shape, dtype), order)
    return x


def arg_reduce(builder: Builder, primitive: ArgReduce, inputs: list[Tensor], y: Output) -> Tensor:
    (x,), (axis,) = inputs, primitive.axes
    result = y.allocate(x.order)
    builder.launch_grid(
        "reduce/arg_reduce.cl",
        storage(x.dtype, result.dtype, 1, value_type(x.dtype)) | {"LARGEST": primitive.largest},
        y.spec.size,
        1,
        *(convert(builder, x, x.order).memory, result.memory),
        *(x.shape[axis], divisor(around(x.shape, x.order, axis, axis)[1]), primitive.last),
    )
    return result


def cumulative_sum(builder: Builder, primitive: CumSum, inputs: list[Tensor], y: Output) -> Tensor:
    (x,), (axis,) = inputs, primitive.axes
    result = y.unrounded().allocate(row_major(len(x.shape)))
    builder.launch_grid(
        "reduce/cumulative_sum.cl",
        storage(x.dtype, result.dtype, 1, value_type(x.dtype)),
        y.spec.size // x.shape[axis],
        1,
        *(*lines_of(builder, x, axis), result.memory),
        *(x.shape[axis], primitive.exclusive, divisor(math.prod(x.shape[axis + 1 :]))),
    )
    return result
