"""Folders of input files for the benchmarks of jobs, made from scikit-image's sample photos."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data


@functools.cache
def _photos() -> list[Image.Image]:
    return [Image.fromarray(getattr(data, name)()) for name in ("astronaut", "chelsea", "coffee", "rocket")]


def grainy_photo(number: int, size: tuple[int, int], grain: int) -> Image.Image:
    """A random crop. Grain gives its file the size that a camera's would have."""
    photo, random = _photos()[number % 4], np.random.default_rng(number)
    left, top, right, bottom = random.integers(0, 60, 4)
    pixels = np.asarray(photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom)))
    noise = grain * random.standard_normal((*size[::-1], 1), np.float32)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def write_files(folder: Path, suffix: str, distinct: int, count: int, write: Callable[[int, Path], None]) -> list[Path]:
    """Returns the distinct ones. The others are links to those."""
    folder.mkdir()
    files = [folder / f"{number:06}{suffix}" for number in range(count)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(distinct), files))
    for number in range(distinct, count):
        files[number].hardlink_to(files[number % distinct])
    return files[:distinct]
