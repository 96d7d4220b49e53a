"""Moving elements: views, concatenation and resampling."""

import numpy as np

from clserve.graph import primitives as p
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert, pitched
from clserve.kernels.defines import storage
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import Constant, divisor, small_constant
from clserve.kernels.tensor import Tensor, around, row_major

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
