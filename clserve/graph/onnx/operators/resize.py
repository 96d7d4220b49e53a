"""Resize. Every mode becomes a table for each axis, of the inputs that each output blends."""

import math
from typing import Any, NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import float_for
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.primitives import Resample, Taps
from clserve.graph.tracer import Tracer, axis_of, resized
from clserve.ops.limits import MAX_PAD
from clserve.ops.spec import FLOAT64, is_float, is_narrow_float

_MODES = "nearest", "linear", "bilinear", "cubic"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


class _ResizeAxis(NamedTuple):
    size: int
    out: int
    scale: float
    region: tuple[float, float]


def _transform(node: OnnxNode) -> str:
    return str(node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 11 else "asymmetric"))


def _refuse(node: OnnxNode) -> str | None:
    is_known = node.get("mode", "nearest") in _MODES and _transform(node) in _TRANSFORMS
    return None if is_known else f"resizing by {node.get('mode')} and {_transform(node)} is not supported"


@operator("Resize", "Upsample", static=(1, 2, 3), refuse=_refuse)
def resize(t: Tracer, node: OnnxNode, x: Value, *operands: Value | None) -> Value:
    given: list[list[Any]] = [known(operand).tolist() if operand else [] for operand in (*operands, None, None, None)]
    region, scales, sizes = given[:3] if node.opset >= 11 else ([], given[0] or node.get("scales"), [])
    crops = _transform(node) == "tf_crop_and_resize"
    axes = {index: axis for index, axis in _axes(node, x, region, scales, sizes).items() if crops or axis.scale != 1}
    places = {index: _places(node, axis) for index, axis in axes.items()}
    places = {index: at for index, at in places.items() if not np.array_equal(at, np.arange(x.shape[index]))}
    tables = {index: _taps(node, axes[index], at) for index, at in places.items()}

    y = x
    if not is_narrow_float(x.dtype) and node.get("mode", "nearest") == "nearest":
        for index, taps in tables.items():
            y = t.gather(y, constant(taps.indices[:, 0]), index)
    elif tables:
        y = _blend(t, x if is_float(x.dtype) else t.cast(x, float_for(x.dtype)), tables)
        if not is_float(x.dtype):
            y = t.cast(t.apply("round", t.apply("clamp", y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)), x.dtype)
    if crops:
        outside = constant(node.get("extrapolation_value", 0), x.dtype)
        for index, at in places.items():
            inside = ((at >= 0) & (at <= x.shape[index] - 1)).reshape(resized((1,) * x.rank, index, -1))
            y = t.apply("choose", constant(inside), y, outside, dtype=x.dtype)
    return y


def _blend(t: Tracer, x: Value, tables: dict[int, Taps]) -> Value:
    if x.dtype == FLOAT64:  # resample.cl computes only in float32
        for index, taps in tables.items():
            weights = constant(taps.weights.reshape(*taps.weights.shape, *[1] * (x.rank - index - 1)), FLOAT64)
            sums = t.reduce(
                "sum", t.apply("multiply", t.gather(x, constant(taps.indices), index), weights), [index + 1]
            )
            x = t.reshape(sums, resized(x.shape, index, len(taps.indices)))
        return x
    remaining = sorted(tables)
    while remaining:
        last = remaining.pop()
        axes = (remaining.pop(), last) if last - 1 in remaining else (last,)
        shape = [len(tables[axis].indices) if axis in axes else size for axis, size in enumerate(x.shape)]
        x = t.emit(Resample(axes, taps=tuple(tables[axis] for axis in axes)), [x], shape)
    return x


def _axes(
    node: OnnxNode, x: Value, region: list[float], scales: list[float], outs: list[int]
) -> dict[int, _ResizeAxis]:
    indices = [axis_of(x, axis) for axis in node.get("axes", range(x.rank))]
    sizes = [x.shape[index] for index in indices]
    if not (region and _transform(node) == "tf_crop_and_resize"):
        region = [0.0] * len(sizes) + [1.0] * len(sizes)
    regions = list(zip(region[: len(sizes)], region[len(sizes) :], strict=True))
    if outs:
        scales = [out / size if size else 1 for out, size in zip(outs, sizes, strict=True)]
        if policy := {"not_larger": min, "not_smaller": max}.get(node.get("keep_aspect_ratio_policy")):
            scales = [policy(scales)] * len(sizes)
            outs = [math.floor(scales[0] * size + 0.5) for size in sizes]
    else:
        # In float32, as the scales are: 10 elements times 0.7 are 7.
        outs = [int(np.float32(size) * np.float32(scale)) for size, scale in zip(sizes, scales, strict=True)]
    if any(not 0 <= out <= MAX_PAD or (out and not size) for out, size in zip(outs, sizes, strict=True)):
        raise InputError(f"the sizes {tuple(sizes)} cannot be resized to {tuple(outs)}")
    return dict(zip(indices, map(_ResizeAxis, sizes, outs, scales, regions), strict=True))


def _places(node: OnnxNode, axis: _ResizeAxis) -> np.ndarray:
    """Where each output lies among the inputs."""
    index, exact, last = np.arange(axis.out, dtype=np.float64), axis.size * axis.scale, axis.size - 1
    match _transform(node):
        case "asymmetric":
            return index / axis.scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / axis.scale
        case "align_corners":
            return index * last / max(axis.out - 1, 1)
        case "pytorch_half_pixel" if axis.out == 1:
            return index
        case "half_pixel_symmetric":
            return axis.size / 2 * (1 - axis.out / exact) + (index + 0.5) / axis.scale - 0.5
        case "tf_crop_and_resize":
            start, end = axis.region
            return start * last + (end - start) * last * (index / (axis.out - 1) if axis.out > 1 else index + 0.5)
    return (index + 0.5) / axis.scale - 0.5


def _taps(node: OnnxNode, axis: _ResizeAxis, places: np.ndarray) -> Taps:
    mode = node.get("mode", "nearest")
    if mode == "nearest":
        indices = _nearest(node, axis, places)[:, None]
        return Taps(np.clip(indices, 0, axis.size - 1).astype(np.int64), np.ones(indices.shape))
    squeeze = min(axis.scale, 1) if node.get("antialias") else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
    indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(indices - places[:, None]) * squeeze
    weights = _cubic(distances, node.get("cubic_coeff_a", -0.75)) if mode == "cubic" else np.maximum(1 - distances, 0)
    if node.get("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < axis.size))
    totals = weights.sum(axis=1, keepdims=True)
    return Taps(np.clip(indices, 0, axis.size - 1).astype(np.int64), weights / np.where(totals, totals, 1))


def _nearest(node: OnnxNode, axis: _ResizeAxis, places: np.ndarray) -> np.ndarray:
    halves = np.round(places * 2) / 2  # an exact tie must not depend on a scale's last bit
    places = np.where(np.abs(places - halves) <= 1e-7 * (np.abs(places) + 1), halves, places)
    old_rule = "ceil" if axis.scale < 1 else "floor"
    match node.get("nearest_mode", "round_prefer_floor" if node.opset >= 11 else old_rule):
        case "floor":
            return np.asarray(np.floor(places))
        case "ceil":
            return np.asarray(np.ceil(places))
        case "round_prefer_ceil":
            return np.asarray(np.floor(places + 0.5))
    return np.asarray(np.ceil(places - 0.5))


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic convolution kernel."""
    return np.asarray(
        np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
    )
