"""Decodes a record into one row of a batch."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from clserve.errors import InputError
from clserve.jobs.sources.npy import parse_npy
from clserve.jobs.storage import reason
from clserve.jobs.transforms.geometry import Geometry, ResizeAndCrop
from clserve.jobs.transforms.images.opening import open_image, pillow_limits, with_eight_bits

Row = np.ndarray | dict[str, np.ndarray]
RowShape = tuple[int | None, ...] | None  # None for a free axis, or for an unknown rank

MODES = {3: "RGB", 1: "L", 4: "RGBA"}
_STRIP_PIXELS = 1 << 20


class ImageDecoder(NamedTuple):
    """Gives uint8 pixels, height by width by channels, and notes the upright image's `width` and `height` in the row.

    The row's `data` is an encoded image, or a Pillow image, which is taken to be upright.
    """

    geometry: Geometry
    interpolation: str
    max_pixels: int
    channels: int = 3

    @property
    def one_shape(self) -> bool:
        return self.geometry.one_shape

    def __call__(self, row: dict[str, Any]) -> np.ndarray:
        if not (data := row["data"]):
            raise InputError("the file is empty")
        try:
            with pillow_limits(self.max_pixels):
                image = with_eight_bits(data) if isinstance(data, Image.Image) else open_image(data, self.max_pixels)
                row["width"], row["height"] = image.size
                steps = self.geometry.of(image.height, image.width)
                image = _cropped(self._resized(self._converted(image), steps), steps)
        except InputError:
            raise
        except Exception as error:  # a damaged file can make a decoder raise nearly anything
            raise InputError(f"cannot be decoded: {reason(error)}") from error
        return _pixels_of(image).reshape(image.height, image.width, self.channels)

    def _converted(self, image: Image.Image) -> Image.Image:
        # A fourth band such as infrared stays RGBX, since resizing RGBA would weight the colours by it.
        mode = MODES[self.channels]
        return image if image.mode == mode or (image.mode, mode) == ("RGBX", "RGBA") else image.convert(mode)

    def _resized(self, image: Image.Image, steps: ResizeAndCrop) -> Image.Image:
        for height, width in (steps.resized, steps.size):
            if width * height > self.max_pixels:
                limit = f"--max-pixels {self.max_pixels}"
                raise InputError(f"resized to {height}x{width}, it would pass the limit, {limit}")
        if steps.resized == steps.original:
            return image
        return image.resize(steps.resized[::-1], Image.Resampling[self.interpolation.upper()])


def _cropped(image: Image.Image, steps: ResizeAndCrop) -> Image.Image:
    if steps.size == steps.resized:
        return image
    window = Image.new(image.mode, steps.size[::-1], (steps.fill,) * len(image.getbands()))
    window.paste(image, (-steps.corner[1], -steps.corner[0]))
    return window


def _pixels_of(image: Image.Image) -> np.ndarray:
    """A large image is copied in strips, since `np.asarray` holds two copies for a moment."""
    if (rows := max(_STRIP_PIXELS // image.width, 1)) >= image.height:
        return np.asarray(image)
    pixels = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    for top in range(0, image.height, rows):
        strip = pixels[top : top + rows]
        strip[...] = np.asarray(image.crop((0, top, image.width, top + len(strip)))).reshape(strip.shape)
    return pixels


class ArrayDecoder(NamedTuple):
    """Gives a row of the model's input, or of each of its inputs."""

    shapes: dict[str, RowShape]
    one_shape: bool
    keeps_doubles: bool = False  # otherwise float64 is narrowed here, as the device would do anyway

    def __call__(self, row: dict[str, Any]) -> Row:
        if len(self.shapes) > 1:
            return {name: self._as_row(row[name], shape) for name, shape in self.shapes.items()}
        if isinstance(data := row["data"], bytes) and not data:
            raise InputError("the file is empty")
        array = parse_npy(data) if isinstance(data, bytes) else data
        return self._as_row(array, next(iter(self.shapes.values())))

    def _as_row(self, array: np.ndarray, shape: RowShape) -> np.ndarray:
        if shape is not None:
            sizes = [size or 0 for size in shape]
            if array.ndim == len(shape) + 1 and len(array) == 1:  # saved as a batch of one
                array = array[0, ...]
            elif array.ndim <= 1 and array.size == math.prod(sizes) > 0:  # flattened, as is common in tables
                array = array.reshape(sizes)
        wide = array.dtype.kind == "f" and array.dtype.itemsize > 4 and not self.keeps_doubles
        return array.astype(np.float32 if wide else array.dtype.newbyteorder("="), copy=False)
