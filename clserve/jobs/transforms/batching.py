"""The body of a read task: reads some inputs, preprocesses each, and gathers the results into batches."""

import contextlib
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from clserve.images.encoded import DeferringDecoder, EncodedImage
from clserve.jobs.sources.access import detect_outages
from clserve.jobs.sources.columns import IMAGE_SIZE
from clserve.jobs.sources.source import ReadTask, checksum
from clserve.jobs.storage import StoragePath, reason
from clserve.jobs.storage.outages import Outage
from clserve.jobs.transforms.decoding import Row
from clserve.jobs.transforms.interface import Preprocessor
from clserve.ops.batches import by_name, from_names, row_count

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_SHAPES = 32

# The name, shape and dtype of each of a row's arrays. A lone array has no name.
RowSchema = tuple[tuple[str | None, tuple[int, ...], np.dtype], ...]


def schema_of(row: Row) -> RowSchema:
    return tuple((name, array.shape, array.dtype) for name, array in by_name(row).items())


class ReadRequest(NamedTuple):
    task: ReadTask
    max_batches: int
    ids: list[Any] | None = None  # only for a hook, since they cost the driver time
    on_gpu: bool = False


class StackedRows(NamedTuple):
    positions: np.ndarray  # among the task's inputs
    batch: Row  # which may have more rows, as padding
    lengths: np.ndarray | None = None  # of each row's text, in tokens


class Batcher(Protocol):
    def max_batches(self, inputs: int) -> int:
        """For a task with that many inputs. Ray must know beforehand how many objects a task returns."""

    def __call__(
        self, rows: Iterable[tuple[int, Any]], request: ReadRequest, failures: dict[int, str]
    ) -> list[StackedRows]:
        """Takes as many of the numbered rows as it likes. Those that it neither stacks nor fails are read again."""


class ShapeBatcher(NamedTuple):
    """Makes a batch for each schema."""

    one_shape: bool
    max_bytes: int
    min_rows: int = 1  # smaller batches are padded by repeating their last row
    images: DeferringDecoder | None = None  # if that is what gives the rows

    def max_batches(self, inputs: int) -> int:
        return 1 if self.one_shape else min(inputs, _MAX_SHAPES)

    def __call__(
        self, rows: Iterable[tuple[int, Row]], request: ReadRequest, failures: dict[int, str]
    ) -> list[StackedRows]:
        groups, nbytes = dict[RowSchema, dict[int, Row]](), 0
        for position, row in rows:
            if (schema := schema_of(row)) not in groups and len(groups) == request.max_batches:
                break
            groups.setdefault(schema, {})[position] = row
            nbytes += sum(array.nbytes for array in by_name(row).values())
            if nbytes >= self.max_bytes:
                break
        return [StackedRows(np.array(list(group)), self._stack(list(group.values()))) for group in groups.values()]

    def _stack(self, rows: list[Any]) -> Any:
        rows = rows + rows[-1:] * (self.min_rows - len(rows))
        if self.images and any(isinstance(row, EncodedImage) for row in rows):
            return self.images.stack(rows)
        named = list(map(by_name, rows))
        return from_names({name: np.stack([row[name] for row in named]) for name in named[0]})


class RowMetadata(NamedTuple):
    """What a write task needs to know of a batch's rows. It goes there through the object store, past the model."""

    kept: "pa.RecordBatch | None" = None  # the source's kept columns
    sizes: np.ndarray | None = None  # each image's width and height, which are 0 if they are unknown
    lengths: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self if each is not None)

    def select(self, rows: slice) -> "RowMetadata":
        return RowMetadata(*(None if each is None else each[rows] for each in self))


class DecodedBatch(NamedTuple):
    schema: RowSchema
    rows: int  # with the padding
    positions: np.ndarray  # of its rows, among the task's inputs
    checksums: np.ndarray
    batch_bytes: int
    metadata_bytes: int


@dataclass
class ReadReport:
    """What a read task tells the driver. The batches themselves stay in the object store."""

    batches: list[DecodedBatch] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    count: int = 0  # of the inputs that it read
    outage: Outage | None = None  # if that is what stopped it
    read_seconds: float = 0
    decode_seconds: float = 0

    def unhandled(self, inputs: int) -> np.ndarray:
        """Of the first `inputs` positions, those that are in no batch and did not fail."""
        left = np.ones(inputs, bool)
        left[list(self.failures)] = False
        for batch in self.batches:
            left[batch.positions] = False
        return np.flatnonzero(left)


@dataclass
class _Noted:
    """What is remembered of each row that was preprocessed, by its position."""

    checksums: dict[int, int] = field(default_factory=dict)
    kept: dict[int, "pa.RecordBatch"] = field(default_factory=dict)
    sizes: dict[int, list[int]] = field(default_factory=dict)

    def metadata(self, positions: list[int], lengths: np.ndarray | None) -> RowMetadata:
        sizes = np.array([self.sizes[position] for position in positions], np.int32) if self.sizes else None
        if not self.kept:
            return RowMetadata(None, sizes, lengths)
        import pyarrow as pa

        return RowMetadata(pa.concat_batches([self.kept[position] for position in positions]), sizes, lengths)


@dataclass(frozen=True, eq=False)
class BatchReader:
    preprocess: Preprocessor
    batcher: Batcher
    probes: Sequence[StoragePath]  # files that tell a storage outage from the fault of one file
    keeps_sizes: bool = False
    has_metadata: bool = False

    def __call__(self, request: ReadRequest) -> tuple[ReadReport, list[Row | RowMetadata]]:
        """With `has_metadata`, each batch is followed by its `RowMetadata`."""
        started, report, noted = time.perf_counter(), ReadReport(), _Noted()
        with contextlib.closing(self._rows(request, report, noted)) as rows:
            stacks = self.batcher(rows, request, report.failures)
        objects = list[Row | RowMetadata]()
        for positions, batch, lengths in stacks:
            order = positions.tolist()
            metadata = noted.metadata(order, lengths) if self.has_metadata else RowMetadata()
            schema = tuple((name, array.shape[1:], array.dtype) for name, array in by_name(batch).items())
            checksums = np.array([noted.checksums[position] for position in order], np.uint32)
            sizes = sum(array.nbytes for array in by_name(batch).values()), metadata.nbytes
            report.batches.append(DecodedBatch(schema, row_count(batch), positions, checksums, *sizes))
            objects += [batch, metadata] if self.has_metadata else [batch]
        report.decode_seconds = time.perf_counter() - started - report.read_seconds
        return report, objects

    def _rows(self, request: ReadRequest, report: ReadReport, noted: _Noted) -> Generator[tuple[int, Any], None, None]:
        waiting_since, ids = time.perf_counter(), request.ids
        try:
            with contextlib.closing(detect_outages(request.task, self.probes)) as records:
                for position, record in enumerate(records):
                    report.read_seconds += time.perf_counter() - waiting_since
                    report.count += 1
                    try:
                        if isinstance(record, Exception):
                            raise record
                        noted.checksums[position] = checksum(record)
                        row = {"id": ids[position], **record.fields} if ids else dict(record.fields)
                        value = self.preprocess(row)
                        if self.keeps_sizes:
                            noted.sizes[position] = [int(row[name]) for name in IMAGE_SIZE]
                    except Exception as error:
                        report.failures[position] = reason(error)
                    else:
                        if record.kept is not None:
                            noted.kept[position] = record.kept
                        yield position, value
                    waiting_since = time.perf_counter()
        except Outage as outage:
            report.outage = outage
