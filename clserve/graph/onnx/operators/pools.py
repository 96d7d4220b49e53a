"""Pooling in 1 to 3 dimensions. It is separable, so a third axis is pooled after the other two."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.onnx.operators.windows import FLAT, refuse_past_3d, sliding_axes
from clserve.graph.tracer import Tracer
from clserve.ops import AvgPool, MaxPool
from clserve.ops.window import Axis


@operator("MaxPool", refuse=refuse_past_3d, float32_only=True)
def max_pool(t: Tracer, node: OnnxNode, x: Value) -> list[Value]:
    axes = sliding_axes(node, x, node.get("kernel_shape"))
    y = _pool(t, x, axes, functools.partial(MaxPool, ceil_mode=_rounds_up(node)))
    return [y, _places_of_maxima(t, x, y, axes, node.get("storage_order"))] if node.wants(1) else [y]


@operator("AveragePool", refuse=refuse_past_3d, float32_only=True)
def average_pool(t: Tracer, node: OnnxNode, x: Value) -> Value:
    make = functools.partial(AvgPool, ceil_mode=_rounds_up(node), count_include_pad=bool(node.get("count_include_pad")))
    return _pool(t, x, sliding_axes(node, x, node.get("kernel_shape")), make)


@operator("LpPool", refuse=refuse_past_3d, float32_only=True)
def lp_pool(t: Tracer, node: OnnxNode, x: Value) -> Value:
    axes, power = sliding_axes(node, x, node.get("kernel_shape")), node.get("p", 2)
    if _rounds_up(node):  # the overhang becomes padding, so that every window has the same count
        axes = [_padded_to_round_up(axis) for axis in axes]
    means = _pool(t, t.apply("power", t.apply("abs", x), power), axes, AvgPool)
    return t.apply("power", t.apply("multiply", means, math.prod(axis.kernel for axis in axes)), 1 / power)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.reduce("max" if node.kind == "GlobalMaxPool" else "mean", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(t: Tracer, node: OnnxNode, x: Value) -> Value:
    power = node.get("p", 2)
    return t.apply("power", t.reduce("sum", t.apply("power", t.apply("abs", x), power), range(2, x.rank)), 1 / power)


def _rounds_up(node: OnnxNode) -> bool:
    return bool(node.get("ceil_mode")) and node.get("auto_pad") not in ("SAME_UPPER", "SAME_LOWER")


def _padded_to_round_up(axis: Axis) -> Axis:
    overhang = -(axis.size + axis.before + axis.after - axis.span) % axis.stride
    starts_inside = axis.out * axis.stride < axis.size + axis.before
    return axis._replace(after=axis.after + overhang) if starts_inside else axis


def _pool(t: Tracer, x: Value, axes: Sequence[Axis], make: Callable[..., AvgPool | MaxPool]) -> Value:
    def over(images: Value, down: Axis, across: Axis) -> Value:
        op = make(
            kernel_size=(down.kernel, across.kernel),
            stride=(down.stride, across.stride),
            dilation=(down.dilation, across.dilation),
            padding=((down.before, down.after), (across.before, across.after)),
        )
        return t.layer(op, images)

    rows, channels = x.shape[:2]
    if len(axes) == 2:
        return over(x, *axes)
    if len(axes) == 1:
        y = over(t.reshape(x, (rows, channels, 1, axes[0].size)), FLAT, axes[0])
        return t.reshape(y, (rows, channels, y.shape[3]))
    depth = axes[0].size
    slices = over(t.reshape(t.transpose(x, (0, 2, 1, 3, 4)), (rows * depth, channels, *x.shape[3:])), *axes[1:])
    columns = t.transpose(t.reshape(slices, (rows, depth, channels, math.prod(slices.shape[2:]))), (0, 2, 1, 3))
    y = over(columns, axes[0], FLAT)
    return t.reshape(y, (*y.shape[:3], *slices.shape[2:]))


def _places_of_maxima(t: Tracer, x: Value, y: Value, axes: Sequence[Axis], column_major: bool) -> Value:
    """Gathers each window, finds its largest element, and looks up where that came from."""
    planes, sizes, elements = math.prod(x.shape[:2]), x.shape[2:], math.prod(x.shape[2:])
    outs = np.indices(y.shape[2:]).reshape(len(axes), -1, 1)
    taps = np.indices([axis.kernel for axis in axes]).reshape(len(axes), 1, -1)
    places = [out * a.stride + tap * a.dilation - a.before for out, tap, a in zip(outs, taps, axes, strict=True)]
    real = np.all([(place >= 0) & (place < size) for place, size in zip(places, sizes, strict=True)], axis=0)
    # Padding repeats the window's first real element, so it never wins.
    places = [np.where(real, place, np.take_along_axis(place, real.argmax(1)[:, None], 1)) for place in places]
    sources = np.ravel_multi_index(places, sizes)
    named = np.ravel_multi_index(places, sizes, order="F") if column_major else sources

    best = t.arg_reduce(t.gather(t.reshape(x, (planes, elements)), constant(sources), 1), 2, largest=True)
    entries = t.apply("add", best, constant(np.arange(0, sources.size, sources.shape[1])[:, None]))
    in_plane = t.gather(constant(named.reshape(-1), np.int64), entries, 0)
    return t.reshape(t.apply("add", in_plane, constant(np.arange(planes)[:, None, None] * elements)), y.shape)
