"""Encodes results as image files, and names them."""

import hashlib
import io
import re
from typing import NamedTuple

import numpy as np
from PIL import Image

from clserve.errors import InputError
from clserve.ops.spec import Spec

_FOLDER = "_images"
_CHANNELS = {"png": (1, 3, 4), "jpg": (1, 3)}
_MAX_NAME_BYTES = 240  # of the 255 that file systems allow
_JPEG_QUALITY = 95


class ImageEncoder(NamedTuple):
    suffix: str
    black: float
    white: float
    channels_last: bool  # in the model's results
    palette: bool = False  # the results are class numbers

    def check(self, name: str, output: Spec) -> None:
        """Its shape is N, C, H, W, or N, H, W."""
        shape, dtype = output
        if self.palette and dtype != np.uint8:
            raise InputError(f"{name!r} has more than the 256 classes that a palette PNG holds. Leave out --images")
        if self.palette and len(shape) != 3:
            raise InputError(f"--argmax with --images needs scores for each pixel, but {name!r} gives {shape[1:]}")
        allowed = _CHANNELS[self.suffix]
        if not (len(shape) == 3 or (len(shape) == 4 and shape[1] in allowed)) or 0 in shape:
            raise InputError(
                f"--images {self.suffix} needs images with {' or '.join(map(str, allowed))} channels, "
                f"but a row of {name!r} has the shape {shape[1:]}"
            )

    def path(self, input_id: object) -> str:
        """Relative to the output folder. No id escapes `_images`, and no two ids share a file."""
        *folders, name = str(input_id).split("/")
        # A folder must not be named like another input's file.
        parts = [re.sub(rf"\.(?={self.suffix}$)", "%2E", _escaped(folder)) for folder in folders]
        return "/".join([_FOLDER, *parts, f"{_escaped(name)}.{self.suffix}"])

    def encode(self, row: np.ndarray) -> memoryview:
        if row.ndim == 3:
            row = row if self.channels_last else row.transpose(1, 2, 0)
            row = row[..., 0] if row.shape[-1] == 1 else row
        file = io.BytesIO()
        options = {"compress_level": 1} if self.suffix == "png" else {"quality": _JPEG_QUALITY, "subsampling": 0}
        image = Image.fromarray(self._pixels(row))
        if self.palette:
            image.putpalette(_palette())
        image.save(file, "PNG" if self.suffix == "png" else "JPEG", **options)
        return file.getbuffer()

    def _pixels(self, row: np.ndarray) -> np.ndarray:
        if row.dtype.kind in "iu":
            return np.asarray(row if row.dtype == np.uint8 else row.astype(np.int64).clip(0, 255).astype(np.uint8))
        scaled = (row.astype(np.float32) - self.black) * np.float32(255 / (self.white - self.black))
        return np.asarray(np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8))


def _palette() -> bytes:
    """PASCAL VOC's: a class's bits are dealt to red, green and blue in turn, from the top bit down."""
    bits = np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
    return bytes((bits * np.array([[128], [64], [32]])).sum(1).astype(np.uint8))


def _escaped(name: str) -> str:
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    safe = re.sub(r"[%\\\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)
    if len(encoded := safe.encode()) <= _MAX_NAME_BYTES:
        return safe
    return f"{encoded[:200].decode(errors='ignore')}%%{hashlib.sha256(encoded).hexdigest()[:32]}"
