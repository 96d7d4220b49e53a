"""What a job knows of its inputs before it reads any."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from clserve.errors import InputError
from clserve.jobs.places import Place

if TYPE_CHECKING:
    import pyarrow as pa

# One input as it is stored: a file's bytes, a row, or a row of each of several columns.
Stored = bytes | np.ndarray | dict[str, np.ndarray]
# Reads some inputs, on any node. An exception takes the place of one that cannot be read.
Portion = Callable[[], Generator[Stored | Exception, None, None]]


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """The inputs, numbered from 0."""

    holds: Literal["images", "arrays"]
    origin: str  # what the ids are relative to
    ids: "pa.Array"
    stamps: np.ndarray  # of the file that each input is, or is in

    def __len__(self) -> int:
        return len(self.stamps)

    def ids_of(self, inputs: np.ndarray) -> "pa.Array":
        from clserve.jobs.arrow import numbers

        return self.ids.take(numbers(inputs))

    @abstractmethod
    def portion(self, inputs: np.ndarray) -> Portion: ...

    @abstractmethod
    def file_of(self, number: int) -> Place: ...


def checksum(stored: Stored) -> int:
    """The CRC-32 of an input, which tells a changed one from one that was only copied or touched."""
    if isinstance(stored, bytes):
        return zlib.crc32(stored)
    crc = 0
    for array in stored.values() if isinstance(stored, dict) else [stored]:
        crc = zlib.crc32(array.tobytes(), zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), crc))
    return crc


def check_unchanged(file: Place, stamp: int) -> None:
    """Rows are found by position, so those of a rewritten table would get the wrong ids."""
    if file.stamp() != stamp:
        raise InputError(f"{file.name!r} changed or went away while the job ran")
