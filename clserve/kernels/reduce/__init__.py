"""Reductions along any axes, and what is computed from a whole line."""

import itertools
import math

from clserve.graph.primitives import Locate, Reduce, Rescale
from clserve.kernels.builder import Builder
from clserve.kernels.expression import value_type
from clserve.kernels.launch import divisor
from clserve.kernels.move import dense
from clserve.kernels.pool import pool_globally
from clserve.kernels.tensor import Tensor, storage
from clserve.kernels.view import View, around, dense_view, new_view
from clserve.ops.spec import FLOAT32, Spec, is_narrow_float

_TEAM = 32


def reduce(builder: Builder, primitive: Reduce, x: View, y: Spec) -> View:
    """Each run of axes that are adjacent in memory is a global pooling."""
    order = x.order
    x = dense(builder, x, order)
    long_axes = (axis for axis in order if x.shape[axis] > 1)
    runs = [list(run) for reduced, run in itertools.groupby(long_axes, primitive.axes.__contains__) if reduced]
    dtype = FLOAT32 if len(runs) > 1 and is_narrow_float(y.dtype) else y.dtype  # partial sums are never rounded
    for run in runs[::-1] or [[primitive.axes[0]]]:
        outer, inner = around(x.shape, order, run[0], run[-1])
        images = Spec((outer, inner, math.prod(x.shape[axis] for axis in run), 1), x.dtype)
        result = pool_globally(builder, primitive.kind, Tensor(x.memory, images, "NHWC"), dtype)
        shape = tuple(1 if axis in run else size for axis, size in enumerate(x.shape))
        x = dense_view(result.memory, Spec(shape, dtype), order)
    return x


def locate(builder: Builder, primitive: Locate, x: View, y: Spec) -> View:
    (axis,), order = primitive.axes, x.order
    result = new_view(y, order)
    builder.launch_grid(
        "reduce/locate.cl",
        storage(x.dtype, y.dtype, 1, value_type(x.dtype)) | {"LARGEST": primitive.largest},
        y.size,
        1,
        *(dense(builder, x, order).memory, result.memory),
        *(x.shape[axis], divisor(around(x.shape, order, axis, axis)[1]), primitive.last),
    )
    return result


def rescale(builder: Builder, primitive: Rescale, x: View, y: Spec) -> View:
    (axis,), target = primitive.axes, builder.target
    order, length = (*(other for other in x.order if other != axis), axis), x.shape[axis]
    result = new_view(y, order)
    team = 1 if target.is_cpu or length < _TEAM else _TEAM
    builder.launch_grid(
        "reduce/rescale.cl",
        storage(x.dtype, y.dtype, target.vector_width if target.is_cpu else target.width_for(length, x.dtype))
        | {"KIND": primitive.kind.upper(), "TEAM": team},
        y.size // length,
        team,
        *(dense(builder, x, order).memory, result.memory, length, float(primitive.epsilon)),
    )
    return result
