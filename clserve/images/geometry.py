"""How an image is resized, cropped and padded, as a function of its upright size alone."""

from typing import Literal, NamedTuple, Self

import numpy as np

Pair = tuple[int, int]  # height and width
Size = int | Pair

_LETTERBOX_GREY = 114


class ResizeAndCrop(NamedTuple):
    """For one image: it is resized, and then a window of `size` is cut at `corner`. What lies outside is padding."""

    original: Pair
    resized: Pair
    corner: Pair  # top and left, which are negative where it is padded
    size: Pair

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Maps rows of x0, y0, x1, y1 from the window's pixels to the original's."""
        scale = np.divide(self.original, self.resized)
        return np.asarray((boxes + np.tile(self.corner[::-1], 2)) * np.tile(scale[::-1], 2))


class Geometry(NamedTuple):
    resize: Size | None = None
    crop: Size | None = None
    crop_offset: Literal["round", "floor"] = "round"
    max_side: int | None = None
    letterbox: int | None = None

    @classmethod
    def of_job(cls, spec: object) -> Self:
        return cls(*(getattr(spec, name) for name in cls._fields))

    @property
    def one_shape(self) -> bool:
        return bool(self.crop or self.letterbox) or isinstance(self.resize, tuple)

    @property
    def fill(self) -> int:
        """The padding's value."""
        return _LETTERBOX_GREY if self.letterbox else 0

    def of(self, height: int, width: int) -> ResizeAndCrop:
        original = height, width
        if side := self.letterbox:
            resized = _fitted(original, side)
            corner = -((side - resized[0]) // 2), -((side - resized[1]) // 2)
            return ResizeAndCrop(original, resized, corner, (side, side))
        resized = self._resized(original)
        size = (self.crop, self.crop) if isinstance(self.crop, int) else self.crop or resized
        corner = self._offset(resized[0] - size[0]), self._offset(resized[1] - size[1])
        return ResizeAndCrop(original, resized, corner, size)

    def _resized(self, original: Pair) -> Pair:
        if isinstance(self.resize, int):
            return _with_shorter_side(original, self.resize, self.max_side)
        size = self.resize or original
        return _fitted(size, self.max_side) if self.max_side and max(size) > self.max_side else size

    def _offset(self, excess: int) -> int:
        """An odd pixel of padding comes first in transformers, and last in torchvision."""
        if self.crop_offset == "floor":
            return excess // 2
        return round(excess / 2) if excess >= 0 else -(-excess // 2)


def _fitted(size: Pair, longer: int) -> Pair:
    scale = longer / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _with_shorter_side(size: Pair, wanted: int, max_side: int | None) -> Pair:
    """Rounds as transformers does for DETR, which without `max_side` is as torchvision does."""
    shorter, longer = sorted(size)
    exact = max_side * shorter / longer if max_side and longer / shorter * wanted > max_side else wanted
    if round(exact) == shorter:
        return size
    sides = max(round(exact), 1), max(int(exact * longer / shorter), 1)
    return sides if size[0] <= size[1] else (sides[1], sides[0])
