"""Moving elements: views, concatenation and resampling."""

import math
from typing import get_args

import numpy as np

from clserve.graph import primitives as p
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert, pitched
from clserve.kernels.defines import storage
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import Constant, divisor, small_constant
from clserve.kernels.tensor import Tensor, around, row_major
from clserve.ops.spec import FLOAT32

_ONE_TAP = p.Taps(np.zeros((1, 1)), np.ones((1, 1)))


def reshape(builder: Builder, primitive: p.Reshape, inputs: list[Tensor], y: Output) -> Tensor:
    (x,), shape = inputs, y.spec.shape
    result = x.reshaped(shape) or convert(builder, x, row_major(len(x.shape))).reshaped(shape)
    assert result is not None
    return result


def expand(builder: Builder, primitive: p.Expand, inputs: list[Tensor], y: Output) -> Tensor:
    return inputs[0].expanded(y.spec.shape)


def transpose(builder: Builder, primitive: p.Transpose, inputs: list[Tensor], y: Output) -> Tensor:
    return inputs[0].transposed(primitive.axes)


def slice_axis(builder: Builder, primitive: p.Slice, inputs: list[Tensor], y: Output) -> Tensor:
    (axis,) = primitive.axes
    return inputs[0].sliced(axis, primitive.start, y.spec.shape[axis], primitive.step)


def concat(builder: Builder, primitive: p.Concat, parts: list[Tensor], y: Output) -> Tensor:
    """Copies only the parts that were not computed in place."""
    (axis,), start = primitive.axes, 0
    result = y.allocate(max(parts, key=lambda part: part.spec.size).order, lambda view: True)
    for part in parts:
        if part != (view := result.sliced(axis, start, part.shape[axis])):
            copy(builder, part, view)
        start += part.shape[axis]
    return result


def resample(builder: Builder, primitive: p.Resample, inputs: list[Tensor], y: Output) -> Tensor:
    (x,), first, last = inputs, primitive.axes[0], primitive.axes[-1]
    order = x.order if x.order.index(last) - x.order.index(first) == last - first else row_major(len(x.shape))
    _, inner = around(y.spec.shape, order, first, last)
    if order[-2:-1] == (last,):
        x, result = pitched(builder, x, order), builder.allocate_pitched(y, order)
        pitches = x.pitch(order), result.pitch(order)
    else:
        x, result, pitches = convert(builder, x, order), y.allocate(order), (inner, inner)
    width = builder.target.width_for(inner, x.dtype)
    down, across = (_ONE_TAP, *primitive.taps)[-2:]
    builder.launch_grid(
        "move/resample.cl",
        storage(x.dtype, result.dtype, width) | {"TAPS_Y": down.indices.shape[1], "TAPS_X": across.indices.shape[1]},
        y.spec.size // inner,
        inner // width,
        *(x.memory, result.memory, (x.offset, pitches[0]), (result.offset, pitches[1]), _table(down), _table(across)),
        *(1, *(x.shape[axis] for axis in primitive.axes))[-2:],
        *(divisor(len(taps.indices)) for taps in (down, across)),
    )
    return result


def _table(taps: p.Taps) -> Constant:
    return small_constant(np.stack([taps.indices.astype(np.int32), taps.weights.astype(np.float32).view(np.int32)], -1))


def grid_sample(builder: Builder, primitive: p.GridSample, inputs: list[Tensor], y: Output) -> Tensor:
    (x, points), shape, channel_axis = inputs, y.spec.shape, primitive.axes[0] - 1
    images, channels = shape[:channel_axis], shape[channel_axis]
    order = *range(channel_axis), *primitive.axes, channel_axis
    x = convert(builder, x.expanded((*images, *x.shape[channel_axis:])), order)
    points = points.expanded((*images, *points.shape[channel_axis:]))
    result, width = y.allocate(order), builder.target.width_for(channels, x.dtype)
    sizes = tuple(x.shape[axis] for axis in reversed(primitive.axes))
    padding = get_args(p.GridPadding).index(primitive.padding)
    builder.launch_grid(
        "move/grid_sample.cl",
        storage(x.dtype, result.dtype, width) | {"AXES": len(sizes), "TAPS": primitive.taps},
        y.spec.size // channels,
        channels // width,
        *(x.memory, convert(builder, points, row_major(len(points.shape)), FLOAT32).memory, result.memory),
        (sizes, padding, primitive.align_corners, divisor(math.prod(shape[channel_axis + 1 :]))),
    )
    return result
