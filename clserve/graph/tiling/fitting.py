"""Fits tiles to an op: to the sizes that it takes, its strides, and how it scales an image."""

import contextlib
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from clserve.errors import InputError
from clserve.graph.tiling.strides import Strides, strides_of
from clserve.graph.tiling.tiled import TileAxis, Tiled, result_size, with_size
from clserve.graph.tracing import graph_of
from clserve.ops import Op
from clserve.ops.batches import each
from clserve.ops.interface import infer
from clserve.ops.spec import Spec, image_shape

_MULTIPLES = 256, 128, 64, 32, 16, 8, 4, 2, 1, 96, 56, 14, 3  # that a model may need its sizes to be


def accepted_tile(op: Op, x: Spec, largest: int, fixed: Sequence[int | None]) -> Spec:
    """Images like `x`, at a size up to `largest` that the op takes. `fixed` has the height and width it declares."""
    image_shape(x)
    if any(side and side > largest for side in fixed):
        raise InputError(f"its input is {fixed[0] or 'any'}x{fixed[1] or 'any'}, which is more than --tile {largest}")
    lengths = filter(None, (largest // multiple * multiple for multiple in _MULTIPLES))
    for size in dict.fromkeys(tuple(side or length for side in fixed) for length in lengths):
        with contextlib.suppress(InputError):
            infer(op, tile := with_size(x, size))
            return tile
    infer(op, tile := with_size(x, [side or largest for side in fixed]))  # raises the reason
    return tile


def make_tiled(op: Op, tile: Spec, largest: int, overlap: int) -> Tiled:
    """`tile` is what `accepted_tile` gave."""
    graph, size = graph_of(op, tile), tile.shape[2:]
    down, across = strides_of(graph, -2), strides_of(graph, -1)
    if not (down and across and _scales_as_found(op, tile, (down, across))):
        shapes = " and ".join(str(y.shape[1:]) for y in each(graph.result_specs))
        raise InputError(
            f"--tile needs results of one size that follows the image's, but for {size[0]}x{size[1]} they are {shapes}"
        )
    fullest = largest - (largest - size[0]) % down.total, largest - (largest - size[1]) % across.total
    with contextlib.suppress(InputError):
        result_size(op, tile, fullest)
        size = fullest
    result = result_size(op, tile, size)
    return Tiled(op=op, axes=(_axis(size[0], result[0], down, overlap), _axis(size[1], result[1], across, overlap)))


def _scales_as_found(op: Op, tile: Spec, strides: Sequence[Strides]) -> bool:
    """Checks the strides against an image about twice as large, if the op takes one."""
    size = np.array(tile.shape[2:])
    totals, scales = zip(*strides, strict=True)
    more = -(-size // totals) * totals
    try:
        growth = np.subtract(result_size(op, tile, (size + more).tolist()), result_size(op, tile, size.tolist()))
    except InputError:
        return True
    return bool((growth == more * scales).all())


def _axis(length: int, result_length: int, strides: Strides, overlap: int) -> TileAxis:
    # Pyramid pooling has strides that no two tiles can share.
    stride = strides.total if strides.total < length else strides.scale.denominator
    margin = math.ceil(overlap * strides.scale)
    step = min(Fraction(length - 2 * overlap), (result_length - 2 * margin) / strides.scale) // stride * stride
    if step <= 0:
        raise InputError(
            f"tiles of {length} leave nothing between two overlaps of {overlap}, as they must start at multiples of "
            f"the model's stride, {stride}. Give a larger --tile, or a smaller --overlap"
        )
    return TileAxis(length, stride, step, strides.scale, margin)
