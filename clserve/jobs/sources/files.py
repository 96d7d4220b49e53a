"""Inputs that are a file each."""

import functools
import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from clserve.jobs.places import Place
from clserve.jobs.sources.access import read_failure
from clserve.jobs.sources.source import Portion, Source

if TYPE_CHECKING:
    from clserve.jobs.sources.listing import Listing


@dataclass(frozen=True, eq=False)
class Files(Source):
    folder: Place
    odd_names: dict[str, str]  # by id, the names that are not UTF-8

    def portion(self, inputs: np.ndarray) -> Portion:
        return functools.partial(_read_files, self.folder, self._names(inputs))

    def file_of(self, number: int) -> Place:
        return self.folder / self._names(np.array([number]))[0]

    def _names(self, inputs: np.ndarray) -> list[str]:
        return [self.odd_names.get(name, name) for name in self.ids_of(inputs).to_pylist()]


def open_files(listing: "Listing") -> Files:
    from clserve.jobs.arrow import texts

    names = sorted(listing.stamps)
    return Files(
        holds="images" if listing.kind == "image" else "arrays",
        origin=listing.origin,
        ids=texts(map(_id, names)),
        stamps=np.fromiter((listing.stamps[name] for name in names), np.uint64, len(names)),
        folder=listing.folder,
        odd_names={_id(name): name for name in names if _id(name) != name},
    )


def _id(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _read_files(folder: Place, names: list[str]) -> Generator[bytes | Exception, None, None]:
    if folder.threads == 1:
        yield from (_read(folder / name) for name in names)
        return
    with ThreadPoolExecutor(folder.threads) as threads:
        ahead = deque(threads.submit(_read, folder / name) for name in names[: folder.threads])
        for name in names[folder.threads :]:
            yield ahead.popleft().result()
            ahead.append(threads.submit(_read, folder / name))
        yield from (read.result() for read in ahead)


def _read(file: Place) -> bytes | Exception:
    try:
        return file.read()
    except (OSError, ValueError, MemoryError) as error:
        return read_failure(file, error)
