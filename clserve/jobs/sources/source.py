"""What an input format provides: an `InputFormat` to find its files, and a `Source` to list and read their inputs."""

import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from clserve.jobs.storage import StoragePath

if TYPE_CHECKING:
    import pyarrow as pa

    from clserve.jobs.spec import JobSpec


class Record(NamedTuple):
    """One input, before it is decoded."""

    # A file's bytes, or a model's only input, is `data`. Several inputs have the model's names for them.
    # Text is `data` too, and the second text of a pair is `pair`.
    # For `--preprocess`, a table gives all its columns, under their own names.
    fields: dict[str, Any]
    kept: "pa.RecordBatch | None" = None  # one row, with the source's `kept_schema`
    kept_checksum: int = 0  # of that row. Sources compute it for many rows at once, which is far cheaper.


# Yields a record for each input, or the exception for one that cannot be read. An `Outage` is raised instead.
Records = Generator[Record | Exception, None, None]
ReadTask = Callable[[], Records]  # picklable, so that it can run on any node

_INPUTS_PER_THREAD = 64
_PROBES = 4


class InputFormat(NamedTuple):
    name: str
    singular: str  # for messages, as is the next
    plural: str
    suffixes: Sequence[str]
    open: Callable[["FileListing", "JobSpec", Sequence[str]], "Source"]  # the last argument names the model's inputs
    has_columns: bool = False


class FileListing(NamedTuple):
    format: InputFormat
    origin: str
    folder: StoragePath
    stat_hashes: dict[str, int]  # by each file's path from the folder
    single_file: StoragePath | None = None  # if INPUT is the name of one file


@dataclass(frozen=True, eq=False)
class Prefetched(ABC):
    """Inputs that the driver has read, for read tasks to decode."""

    inputs: np.ndarray
    nbytes: int

    @abstractmethod
    def read_task(self, inputs: np.ndarray) -> ReadTask:
        """For some of `self.inputs`, in the same order."""


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """A job's inputs, indexed from 0."""

    holds: Literal["images", "arrays", "text", "rows"]  # "rows" are a table's, for `--preprocess`
    origin: str  # what the ids are relative to
    ids: "pa.Array"
    stat_hashes: np.ndarray  # of each input's file

    file_per_input: ClassVar[bool] = False
    one_shape: ClassVar[bool] = False  # whether all records are known to have the same shape

    def __len__(self) -> int:
        return len(self.stat_hashes)

    def id_of(self, index: int) -> Any:
        return self.ids[int(index)].as_py()

    def ids_of(self, inputs: np.ndarray) -> "pa.Array":
        from clserve.jobs.storage.arrow import numbers

        return self.ids.take(numbers(inputs))

    @abstractmethod
    def read_task(self, inputs: np.ndarray) -> ReadTask: ...

    @abstractmethod
    def file_of(self, index: int) -> StoragePath: ...

    def inputs_in_file(self, index: int) -> range:
        """All the inputs that are in the same file as this one."""
        return range(index, index + 1)

    @property
    def kept_schema(self) -> "pa.Schema | None":
        """The columns of `--keep-columns` that the source has, in that order."""
        return None

    @property
    def is_partial(self) -> bool:
        """Whether `--limit` ended the listing early."""
        return False

    def settings(self) -> dict[str, Any]:
        """For the manifest: the format's own choices that affect the results."""
        return {}

    def caches(self) -> dict[str, bytes]:
        """Files to write to the output, by name, from which the next run opens the source sooner."""
        return {}

    def probes(self, readable: int) -> list[StoragePath]:
        """A few files, of which one can be read unless the storage as a whole is failing."""
        spread = np.linspace(0, len(self) - 1, _PROBES).astype(np.int64).tolist()
        return list(dict.fromkeys(map(self.file_of, [readable, *spread])))

    def split_points(self, inputs: np.ndarray) -> np.ndarray:
        """Where to split sorted inputs into groups that threads can read in parallel."""
        return np.arange(_INPUTS_PER_THREAD, len(inputs), _INPUTS_PER_THREAD)

    def is_sequential(self, index: int, inputs_at_once: int) -> bool:
        """Whether the driver should prefetch this input, since a read task would scan or download its file again."""
        return False

    def prefetch(
        self, inputs: np.ndarray, max_bytes: int, probes: Sequence[StoragePath], stop: threading.Event
    ) -> Prefetched:
        """Reads sequential inputs, or only the first of them. It is always called on the same thread."""
        raise NotImplementedError


def checksum(record: Record) -> int:
    """The CRC-32 of an input, which tells a changed one from one that was only copied or touched."""
    return checksum_of(record.fields.values(), record.kept_checksum)


def checksum_of(values: Iterable[object], crc: int = 0) -> int:
    """Outputs store it, so it must not change."""
    for value in values:
        if isinstance(value, bytes):
            crc = zlib.crc32(value, crc)
        elif isinstance(value, np.ndarray):
            crc = zlib.crc32(f"{value.dtype.str}{value.shape}".encode(), crc)
            crc = zlib.crc32(value.ravel().view(np.uint8).data, crc)
        elif isinstance(value, str):
            crc = zlib.crc32(value.encode() + b"\xff", crc)  # UTF-8 has no such byte, so it marks the end
        else:
            crc = zlib.crc32(ascii(value).encode() + b"\xfe", crc)
    return crc


def consecutive(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and length of each run of consecutive numbers."""
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        if len(run):
            yield int(run[0]), len(run)
