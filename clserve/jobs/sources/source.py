"""What a job knows of its inputs before it reads any."""

import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from clserve.jobs.places import Place

if TYPE_CHECKING:
    import pyarrow as pa

# One input as it is stored: a file's bytes, a row, or a row of each of several columns.
Stored = bytes | np.ndarray | dict[str, np.ndarray]
# Reads some inputs, on any node. An exception takes the place of one that cannot be read, but `Outage` is raised.
Portion = Callable[[], Generator[Stored | Exception, None, None]]

_INPUTS_IN_A_CHUNK = 64
_PROBES = 4


@dataclass(frozen=True, eq=False)
class Prefetched(ABC):
    """Inputs that the driver has read, for readers to decode."""

    inputs: np.ndarray
    nbytes: int

    @abstractmethod
    def portion(self, inputs: np.ndarray) -> Portion:
        """Some of them, in their order."""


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

    def sharing_a_file(self, number: int) -> range:
        """The inputs that are in this one's file."""
        return range(number, number + 1)

    def probes(self, readable: int) -> list[Place]:
        """A few files, of which one can be read unless the storage as a whole is failing."""
        spread = np.linspace(0, len(self) - 1, _PROBES).astype(np.int64).tolist()
        return list(dict.fromkeys(map(self.file_of, [readable, *spread])))

    def cuts(self, inputs: np.ndarray) -> np.ndarray:
        """Where to split rising inputs into chunks that threads can read side by side."""
        return np.arange(_INPUTS_IN_A_CHUNK, len(inputs), _INPUTS_IN_A_CHUNK)

    def is_sequential(self, number: int, inputs_at_once: int) -> bool:
        """Whether readers that take so many inputs between them would each read all that comes before this one."""
        return False

    def prefetch(
        self, inputs: np.ndarray, most_bytes: int, probes: Sequence[Place], stop: threading.Event
    ) -> Prefetched:
        """For sequential inputs, always on the same thread. It may read only the first of them."""
        raise NotImplementedError


def checksum(stored: Stored) -> int:
    """The CRC-32 of an input, which tells a changed one from one that was only copied or touched."""
    if isinstance(stored, bytes):
        return zlib.crc32(stored)
    crc = 0
    for array in stored.values() if isinstance(stored, dict) else [stored]:
        crc = zlib.crc32(array.tobytes(), zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), crc))
    return crc


def consecutive(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and length of each run of consecutive numbers."""
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        if len(run):
            yield int(run[0]), len(run)
