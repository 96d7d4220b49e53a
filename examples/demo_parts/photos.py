"""Reads photos of any size and mode as upright RGB arrays of one size."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from skimage import data

WIDTH, HEIGHT = 256, 192
# Pillow reads more, but some of the rest start other programs.
FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}


@dataclass(frozen=True)
class Photo:
    name: str
    pixels: np.ndarray  # uint8, HEIGHT by WIDTH by RGB


def sample_photos() -> list[Photo]:
    """Sample photos from scikit-image's wheel."""
    names = ("coffee", "chelsea", "camera", "astronaut")
    return [Photo(name, _fit(Image.fromarray(getattr(data, name)()))) for name in names]


def read_folder(folder: Path, limit: int) -> tuple[list[Photo], list[str]]:
    """The first `limit` photos in a folder and below it, and the names of the files that were skipped."""
    Image.init()
    formats = sorted(FORMATS.intersection(Image.OPEN))
    photos: list[Photo] = []
    skipped: list[str] = []
    for path in _visible_files(folder):
        name = "".join(letter if letter.isprintable() else "?" for letter in str(path.relative_to(folder)))
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
                image.draft(None, (2 * WIDTH, 2 * WIDTH))  # a JPEG decodes far faster at a fraction of its size
                photos.append(Photo(name, _fit(ImageOps.exif_transpose(image))))
        except Exception:  # decoders raise errors of many classes on a damaged file
            skipped.append(name)
        if len(photos) == limit:
            break
    return photos, skipped


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(path := Path(parent, name)):  # noqa: PTH113 (never raises)
                yield path


def _fit(image: Image.Image) -> np.ndarray:
    # The crop is above the middle, where the faces in upright photos are.
    return np.asarray(ImageOps.fit(_as_rgb(image), (WIDTH, HEIGHT), Image.Resampling.LANCZOS, centering=(0.5, 0.25)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and float greys instead of scaling them
        values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0).clip(0)
        image = Image.fromarray(np.rint(values * 255 / (values.max() or 1)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
