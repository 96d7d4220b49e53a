"""Pillow's rotation, resize and crop of an image, as the strides and filters that a device takes."""

import functools
from typing import NamedTuple

import numpy as np
from PIL import Image

from clserve.images.geometry import Pair, ResizeAndCrop

_WEIGHT_BITS = 22
_RADII = {"bilinear": 1, "bicubic": 2}
_MAX_ASPECT = 100  # releases of Pillow differ in how they resize a taller image
# For each EXIF orientation: whether the axes are swapped, and whether the stored rows and columns are read backwards.
_ORIENTATIONS = {1: (0, 0, 0), 2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0)}
_ORIENTATIONS |= {5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}


class AxisFilter(NamedTuple):
    """For the outputs along one axis that the crop keeps."""

    start: int  # the first input that any of them reads
    length: int
    table: np.ndarray  # as filter.cl says, with taps counted from `start`

    @property
    def outputs(self) -> int:
        return int(self.table.shape[1])


class ResizePlan(NamedTuple):
    """`resize_plan` in image.cl. It starts with the window of the stored image that is read."""

    left: int
    top: int
    width: int
    height: int
    origin: int  # the place in that window of the upright image's first pixel
    step: int  # along the axis that is resized first
    line_step: int
    lines: int
    is_vertical_first: bool
    first_outputs: int
    second_outputs: int
    output_left: int  # of what is not padding
    output_top: int


class Resize(NamedTuple):
    plan: ResizePlan
    filters: tuple[np.ndarray, np.ndarray]  # of the first pass and the second


@functools.lru_cache(1024)
def plan_resize(steps: ResizeAndCrop, orientation: int, interpolation: str) -> Resize | None:
    """None for an image that only Pillow should resize."""
    if steps.original[0] > _MAX_ASPECT * steps.original[1] and steps.resized != steps.original:
        return None
    filters = [_axis_filter(*axis, interpolation) for axis in zip(*steps[:4], strict=True)]
    is_swapped, *reversals = _ORIENTATIONS[orientation]
    turn = -1 if is_swapped else 1  # between the upright axes and the stored ones

    stored = zip(filters[::turn], steps.original[::turn], reversals, strict=True)
    top, left = (size - each.start - each.length if is_reversed else each.start for each, size, is_reversed in stored)
    height, width = (each.length for each in filters[::turn])
    origin = reversals[0] * (height - 1) * width + reversals[1] * (width - 1)
    strides = [-width if reversals[0] else width, -1 if reversals[1] else 1][::turn]

    is_vertical_first = _is_vertical_first(steps.original, steps.resized)
    (first, step), (second, line_step) = list(zip(filters, strides, strict=True))[:: 1 if is_vertical_first else -1]
    window, padding = (left, top, width, height), (max(-steps.corner[1], 0), max(-steps.corner[0], 0))
    passes = second.length, is_vertical_first, first.outputs, second.outputs
    return Resize(ResizePlan(*window, origin, step, line_step, *passes, *padding), (first.table, second.table))


def _is_vertical_first(original: Pair, resized: Pair) -> bool:
    """The order counts, since the first pass is rounded to bytes."""
    rows, columns = original[0] - resized[0], original[1] - resized[1]
    return rows > max(2 * columns, 0) and _pillow_reorders_passes()


@functools.cache
def _pillow_reorders_passes() -> bool:
    """Older releases always start with the horizontal pass."""
    image, method = Image.frombytes("L", (9, 28), bytes(n * 97 % 256 for n in range(252))), Image.Resampling.BICUBIC
    return image.resize((8, 9), method) != image.resize((8, 28), method).resize((8, 9), method)


@functools.lru_cache(1024)
def _axis_filter(size: int, resized: int, corner: int, window: int, interpolation: str) -> AxisFilter:
    """It makes the same float64 operations as Pillow, in the same order."""
    outputs, scale = np.arange(max(corner, 0), min(corner + window, resized)), size / resized
    if interpolation == "nearest" or size == resized:
        firsts = np.cumsum([scale / 2, *[scale] * int(outputs[-1])])[outputs].astype(np.int64)
        counts, weights = np.ones_like(firsts), np.ones((1, len(outputs)))
    else:
        stretch, centres = max(scale, 1), (outputs + 0.5) * scale
        support = _RADII[interpolation] * stretch
        firsts = np.maximum((centres - support + 0.5).astype(np.int64), 0)
        counts = np.minimum((centres + support + 0.5).astype(np.int64), size) - firsts
        taps = np.arange(counts.max())[:, None]
        weights = _kernel(np.abs((taps + firsts - centres + 0.5) * (1 / stretch)), interpolation) * (taps < counts)
        weights /= np.cumsum(weights, axis=0)[-1]
    fixed = np.trunc(weights * (1 << _WEIGHT_BITS) + np.copysign(0.5, weights))
    start, end = int(firsts[0]), int(firsts[-1] + counts[-1])
    return AxisFilter(start, end - start, np.vstack([firsts - start, counts, fixed]).astype(np.int32))


def _kernel(x: np.ndarray, interpolation: str) -> np.ndarray:
    """A triangle, or Keys' cubic with a = -0.5."""
    if interpolation == "bilinear":
        return np.asarray(np.maximum(1 - x, 0))
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))
