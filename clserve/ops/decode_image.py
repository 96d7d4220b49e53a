"""Encoded images to pixels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from clserve.errors import InputError
from clserve.images.geometry import Geometry
from clserve.ops.base import Op
from clserve.ops.fields import ImageSize
from clserve.ops.limits import MAX_PIXELS
from clserve.ops.spec import Spec

if TYPE_CHECKING:
    from clserve.images.encoded import EncodedImages


class DecodeImage(Op):
    """Takes a list of encoded images, as `bytes`, and gives upright uint8 RGB. A GPU decodes the JPEGs itself.

    `resize` is the shorter side, or a height and a width. `crop` then keeps that much of the centre.
    """

    resize: ImageSize | None = None
    crop: ImageSize | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"

    @property
    def _takes_files(self) -> bool:
        return True

    def _read(self, files: Sequence[bytes], defers: bool) -> "EncodedImages":
        from clserve.images.decoder import ImageDecoder  # imports Pillow
        from clserve.images.encoded import EncodedImages

        decoder = ImageDecoder(Geometry(self.resize, self.crop), self.interpolation, MAX_PIXELS)
        if files:
            return EncodedImages.read(decoder, files, defers)
        if not decoder.one_shape:
            raise InputError("the batch has no images, so its result has no size. Give crop, or a height and a width")
        return EncodedImages.of(decoder, [], (*decoder.geometry.of(1, 1).size, decoder.channels))

    # Plans start after the decoding, so to them this op passes its pixels on.

    def _infer(self, x: Spec) -> Spec:
        return x

    def _reference(self, x: np.ndarray) -> np.ndarray:
        return x
