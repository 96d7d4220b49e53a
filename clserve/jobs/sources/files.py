"""Inputs that are one file each: images, or .npy files."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from clserve.jobs.sources.access import read_failure
from clserve.jobs.sources.source import FileListing, InputFormat, ReadTask, Record, Records, Source
from clserve.jobs.storage import StoragePath

T = TypeVar("T")

_IMAGE_SUFFIXES = ".bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp .avif"


@dataclass(frozen=True, eq=False)
class FileSource(Source):
    folder: StoragePath
    raw_names: dict[str, str]  # by id, the names that are not UTF-8

    file_per_input = True

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        return functools.partial(_read_files, self.folder, self._names(inputs))

    def file_of(self, index: int) -> StoragePath:
        return self.folder / self._names(np.array([index]))[0]

    def _names(self, inputs: np.ndarray) -> list[str]:
        return [self.raw_names.get(name, name) for name in self.ids_of(inputs).to_pylist()]


def open_files(listing: FileListing, *_: object) -> FileSource:
    from clserve.jobs.storage.arrow import texts

    names = sorted(listing.stat_hashes)
    return FileSource(
        holds="images" if listing.format is IMAGES else "arrays",
        origin=listing.origin,
        ids=texts(map(id_of_name, names)),
        stat_hashes=np.fromiter((listing.stat_hashes[name] for name in names), np.uint64, len(names)),
        folder=listing.folder,
        raw_names={id_of_name(name): name for name in names if not name.isascii() and id_of_name(name) != name},
    )


def id_of_name(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _read_files(folder: StoragePath, names: list[str]) -> Records:
    threads = min(max(len(names) // 2, folder.threads), folder.most_threads)  # a task gets many only if they are small
    return read_ahead(lambda name: _read(folder / name), names, threads)


def read_ahead(read: Callable[[T], Record | Exception], items: Iterable[T], threads: int) -> Records:
    """In order, with up to `threads` reads under way."""
    if threads == 1:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(threads) as executor:
        ahead = deque[Future[Record | Exception]]()
        for item in items:
            ahead.append(executor.submit(read, item))
            if len(ahead) == threads:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)


def _read(file: StoragePath) -> Record | Exception:
    try:
        return Record({"data": file.read()})
    except (OSError, ValueError, MemoryError) as error:
        return read_failure(file, error)


IMAGES = InputFormat("image", "an image", "images", _IMAGE_SUFFIXES.split(), open_files)
