"""A few small JPEGs, whose pixels from a device are compared with Pillow's before that device decodes any others."""

import io
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image

from clserve.images.decoder import ImageDecoder
from clserve.images.encoded import EncodedImages
from clserve.images.geometry import Geometry

# The width and height, the mode, the EXIF orientation, and options for saving.
_SAMPLES: tuple[tuple[tuple[int, int], str, int, dict[str, object]], ...] = (
    ((83, 61), "RGB", 1, {"subsampling": "4:2:0", "quality": 95, "optimize": True}),
    ((37, 90), "RGB", 1, {"subsampling": "4:2:2", "restart_marker_blocks": 3}),
    ((45, 52), "RGB", 6, {"subsampling": "4:4:4"}),
    ((19, 23), "L", 3, {}),
)


def fault_of(decode: Callable[[EncodedImages], tuple[np.ndarray, int]]) -> str | None:
    """What is wrong, or None. `decode` gives the pixels, and how many of the JPEGs the device left to the host."""
    decoder = ImageDecoder(Geometry((33, 34), 30), "bicubic", 1 << 20)
    images = EncodedImages.read(decoder, (_jpeg(*sample) for sample in _SAMPLES), defers=True)
    pixels, on_host = decode(images)
    if on_host:
        return "it takes sound files for damaged ones"
    return None if np.array_equal(pixels, images.to_array()) else "its pixels differ from Pillow's"


def _jpeg(size: tuple[int, int], mode: str, orientation: int, options: dict[str, object]) -> bytes:
    noise, file, exif = (
        np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8),
        io.BytesIO(),
        Image.Exif(),
    )
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise).convert(mode).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()
