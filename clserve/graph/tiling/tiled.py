"""An op that the engine runs one tile at a time, and where those tiles lie."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from clserve.errors import InputError
from clserve.graph.wrapper import Wrapper
from clserve.ops import Op
from clserve.ops.batches import Batch, Specs, each
from clserve.ops.interface import infer, reference_of
from clserve.ops.spec import Spec, image_shape

_PIXELS_AT_ONCE = 1 << 20  # small tiles of several images run together, up to this

_Positive = Annotated[int, Field(ge=1)]
Pair = tuple[int, int]


class TileAxis(NamedTuple):
    """How tiles are laid along the height or the width."""

    length: _Positive
    stride: _Positive  # each tile starts at a multiple of this
    step: _Positive  # at most, from one tile's start to the next one's
    scale: Fraction  # the result's pixels for each of the image's
    margin: Annotated[int, Field(ge=0)]  # the result's pixels that are cut from a tile's inner side


class Span(NamedTuple):
    """One tile along one axis."""

    source: slice  # of the image
    length: int  # that the op gets, which is more if it must be padded
    kept: slice  # of its own result
    target: slice  # of the whole result


class Tile(NamedTuple):
    """Its methods take arrays whose last two axes are the height and the width."""

    rows: slice  # of the batch
    down: Span
    across: Span

    @property
    def size(self) -> Pair:
        return self.down.length, self.across.length

    def spec(self, images: Spec) -> Spec:
        return with_size(images, self.size).with_rows(len(range(images.shape[0])[self.rows]))

    def read(self, images: np.ndarray) -> np.ndarray:
        pixels = images[self.rows, :, self.down.source, self.across.source]
        pads = [(0, wanted - size) for wanted, size in zip(self.size, pixels.shape[2:], strict=True)]
        return pixels if self.size == pixels.shape[2:] else np.pad(pixels, [(0, 0), (0, 0), *pads], "reflect")

    def write(self, result: np.ndarray, whole: np.ndarray) -> None:
        whole[self.rows, ..., self.down.target, self.across.target] = result[..., self.down.kept, self.across.kept]


class Tiled(Wrapper):
    """`op` on each tile of a batch of images. `make_tiled` works out the axes."""

    axes: tuple[TileAxis, TileAxis]

    def tiles(self, x: Spec) -> list[Tile]:
        down, across, groups = list(self._spans(x, -2)), list(self._spans(x, -1)), [slice(None)]
        step = max(_PIXELS_AT_ONCE // (down[0].length * across[0].length), 1)
        if step < x.shape[0] and self.op.rows_independent:
            groups = [slice(start, start + step) for start in range(0, x.shape[0], step)]
        return list(itertools.starmap(Tile, itertools.product(groups, down, across)))

    def _spans(self, x: Spec, axis: int) -> Iterator[Span]:
        """The last tile moves back to be as long as the others, or as nearly as the stride allows."""
        size, (length, stride, step, scale, margin) = image_shape(x)[axis], self.axes[axis]
        last = max(-(-(size - length) // stride) * stride, 0)
        starts = [*range(0, last, step), last]
        padded, result_length = self._accepted(x, axis, size - last)
        end = int(last * scale) + result_length - math.floor((padded - (size - last)) * scale)
        if end <= 0:
            raise InputError(f"a side of {size} pixels is too short for the model to give a result")
        edges = [0, *(int(start * scale) + margin for start in starts[1:]), end]
        for start, (low, high) in zip(starts, itertools.pairwise(edges), strict=True):
            kept = slice(low - int(start * scale), high - int(start * scale))
            yield Span(slice(start, start + length), padded if start == last else length, kept, slice(low, high))

    def _accepted(self, x: Spec, axis: int, needed: int) -> Pair:
        """A length that the op takes, and its result's. Padding changes the result nearby, so it is a last resort."""

        def lengths(length: int) -> Pair:
            sides = [along.length for along in self.axes]
            sides[axis] = length
            return length, result_size(self.op, x, sides)[axis]

        full = self.axes[axis].length
        for length in (needed, needed + (full - needed) % self.axes[axis].stride):
            with contextlib.suppress(InputError):
                return lengths(length)
        return lengths(full)

    def _infer(self, x: Spec) -> Specs:
        corner = Tile(slice(None), *(list(self._spans(x, axis))[-1] for axis in (-2, -1)))
        results = infer(self.op, with_size(x, corner.size))
        size = corner.down.target.stop, corner.across.target.stop
        if isinstance(results, dict):
            return {name: with_size(y, size) for name, y in results.items()}
        return with_size(results, size)

    def _reference(self, x: np.ndarray) -> Batch:
        specs = self._infer(Spec.of(x))
        wholes = [np.empty(y.shape, np.float64) for y in each(specs)]
        for tile in self.tiles(Spec.of(x)):
            for result, whole in zip(each(reference_of(self.op, tile.read(x))), wholes, strict=True):
                tile.write(result, whole)
        return dict(zip(specs, wholes, strict=True)) if isinstance(specs, dict) else wholes[0]


def with_size(x: Spec, size: Sequence[int]) -> Spec:
    return Spec((*x.shape[:-2], *size), x.dtype)


def result_size(op: Op, x: Spec, size: Sequence[int]) -> tuple[int, ...]:
    """The height and width of the op's results, for images like `x` of this size."""
    return each(infer(op, with_size(x, size)))[0].shape[-2:]
