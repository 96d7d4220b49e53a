"""Decodes a record into one row of a batch."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from clserve.errors import InputError
from clserve.jobs.sources.npy import parse_npy
from clserve.jobs.storage import reason
from clserve.jobs.transforms.images.opening import open_image, pillow_limits

Row = np.ndarray | dict[str, np.ndarray]
Size = int | tuple[int, int]
RowShape = tuple[int | None, ...] | None  # None for a free axis, or for an unknown rank

MODES = {3: "RGB", 1: "L", 4: "RGBA"}


class ImageDecoder(NamedTuple):
    """Gives uint8 pixels, height by width by channels, as torchvision's `Resize` and `CenterCrop` do."""

    resize: Size | None
    crop: Size | None
    interpolation: str
    max_pixels: int
    channels: int = 3

    @property
    def one_shape(self) -> bool:
        return self.crop is not None or isinstance(self.resize, tuple)

    def __call__(self, row: dict[str, Any]) -> np.ndarray:
        if not (content := row["data"]):
            raise InputError("the file is empty")
        try:
            with pillow_limits(self.max_pixels):
                image = self._cropped(self._resized(self._converted(open_image(content, self.max_pixels))))
        except InputError:
            raise
        except Exception as error:  # a damaged file can make a decoder raise nearly anything
            raise InputError(f"cannot be decoded: {reason(error)}") from error
        return np.asarray(image).reshape(image.height, image.width, self.channels)

    def _converted(self, image: Image.Image) -> Image.Image:
        # A fourth band such as infrared stays RGBX, since resizing RGBA would weight the colours by it.
        mode = MODES[self.channels]
        return image if image.mode == mode or (image.mode, mode) == ("RGBX", "RGBA") else image.convert(mode)

    def _resized(self, image: Image.Image) -> Image.Image:
        if self.resize is None:
            return image
        if isinstance(self.resize, tuple):
            height, width = self.resize
        else:
            longer = int(self.resize * max(image.size) / min(image.size))
            width, height = (self.resize, longer) if image.width <= image.height else (longer, self.resize)
        if width * height > self.max_pixels:
            raise InputError(f"resized to {height}x{width}, it would pass the limit, --max-pixels {self.max_pixels}")
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def _cropped(self, image: Image.Image) -> Image.Image:
        if self.crop is None:
            return image
        height, width = self.crop if isinstance(self.crop, tuple) else (self.crop, self.crop)
        left, top = _margin(image.width, width), _margin(image.height, height)
        return image.crop((left, top, left + width, top + height))


def _margin(size: int, wanted: int) -> int:
    """The centre crop's offset. It is negative if the image is too small, which Pillow then pads with black."""
    return round((size - wanted) / 2) if size >= wanted else -((wanted - size) // 2)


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


Decoder = ImageDecoder | ArrayDecoder
