"""Reads rows of Parquet files, a few at a time."""

import functools
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.jobs.sources.access import AccessError, TableFile, read_failure
from clserve.jobs.sources.arrow_values import value_of
from clserve.jobs.sources.source import Prefetched, ReadTask, Record, Records, consecutive
from clserve.jobs.storage.footers import PARQUET_ERRORS

_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 4096

# Zero or more consecutive rows, or the error for one row.
RowBlock: TypeAlias = pa.RecordBatch | Exception


class RowGroup(NamedTuple):
    file: TableFile
    number: int
    rows: int
    nbytes: int  # of the job's columns, when they are read

    @classmethod
    def of(cls, file: TableFile, number: int, rows: int, chunks: Sequence[pq.ColumnChunkMetaData]) -> Self:
        # Repeated values take far less room in the file than when they are read.
        nbytes = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        return cls(file, number, rows, nbytes)


Runs = list[tuple[RowGroup, np.ndarray]]  # row groups, each with the numbers of the wanted rows in it


class _RowGroupCursor:
    """A row group can only be read from its start, and pandas writes a million rows to one."""

    def __init__(self, group: RowGroup, columns: tuple[str, ...]) -> None:
        self.key = group, columns
        self.first = self._end = 0  # the range of `_rows`
        self._batches = _batches(group, columns)
        self._failure: Exception | None = None  # for all later rows, which then need no scan

    def blocks(self, first: int, end: int) -> Iterator[RowBlock]:
        while first < end:
            if first < self._end:
                yield (block := self._rows.slice(first - self.first, min(end, self._end) - first))
                first += len(block)
            elif self._failure:
                yield from [self._failure] * (end - first)
                return
            elif self._advance() and first >= self._end:
                yield self._rows.slice(0, 0)  # so that a caller can stop during a long skip

    def _advance(self) -> bool:
        _thread.cursor = None  # any exception, even an interrupt, ends the generator
        try:
            if (rows := next(self._batches, None)) is None:
                raise ValueError("a row group has fewer rows than its footer says")
        except PARQUET_ERRORS as error:
            file = self.key[0].file.path
            self._failure = read_failure(file, error, f"cannot be read from {file.name!r}")
            if not isinstance(self._failure, AccessError) and not isinstance(error, MemoryError):  # may be temporary
                _thread.cursor = self
            return False
        self._rows: pa.RecordBatch = rows
        self.first, self._end, _thread.cursor = self._end, self._end + len(rows), self
        return True


def _batches(group: RowGroup, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
    size = min(max(1, _BATCH_BYTES * group.rows // max(group.nbytes, 1)), _MAX_BATCH_ROWS)
    with group.file.path.open() as opened:
        try:
            file = pq.ParquetFile(opened, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
            for rows in file.iter_batches(size, [group.number], list(dict.fromkeys(columns)), use_threads=False):
                group.file.check_unchanged()
                yield rows
        except PARQUET_ERRORS:
            group.file.check_unchanged()  # a rewritten file is the likelier cause
            raise


# Tasks get rows in ascending order, so each thread keeps its cursor for its next task.
_thread = threading.local()


def read_blocks(columns: tuple[str, ...], runs: Runs) -> Generator[RowBlock, None, None]:
    for group, rows in runs:
        for first, count in consecutive(rows):
            cursor: _RowGroupCursor | None = getattr(_thread, "cursor", None)
            if cursor is None or cursor.key != (group, columns) or cursor.first > first:
                cursor = _thread.cursor = _RowGroupCursor(group, columns)
            yield from cursor.blocks(first, first + count)


def read_rows(columns: dict[str, str], runs: Runs) -> Records:
    return _records(columns, read_blocks(tuple(columns.values()), runs))


@dataclass(frozen=True, eq=False)
class PrefetchedRows(Prefetched):
    columns: dict[str, str]
    blocks: list[RowBlock]

    @classmethod
    def take(cls, columns: dict[str, str], inputs: np.ndarray, blocks: Iterable[RowBlock], max_bytes: int) -> Self:
        taken, count, nbytes = list[RowBlock](), 0, 0
        for block in filter(_length, blocks):
            taken.append(block)
            count += _length(block)
            nbytes += 0 if isinstance(block, Exception) else block.nbytes
            if nbytes > max_bytes:
                break
        return cls(inputs[:count], nbytes, columns, taken)

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        wanted, start, sent = np.isin(self.inputs, inputs), 0, list[bytes | Exception]()
        for block in self.blocks:
            for first, count in consecutive(np.flatnonzero(wanted[start : start + _length(block)])):
                sent.append(block if isinstance(block, Exception) else _serialized(block.slice(first, count)))
            start += _length(block)
        return functools.partial(_read_serialized, self.columns, sent)


def _length(block: RowBlock) -> int:
    return 1 if isinstance(block, Exception) else len(block)


def _serialized(rows: pa.RecordBatch) -> bytes:
    """Pickle would copy the whole of the buffers that they are a slice of."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(sink.getvalue())


def _read_serialized(columns: dict[str, str], sent: list[bytes | Exception]) -> Records:
    blocks = (pa.ipc.open_stream(one).read_next_batch() if isinstance(one, bytes) else one for one in sent)
    return _records(columns, blocks)


def _records(columns: dict[str, str], blocks: Iterable[RowBlock]) -> Records:
    for block in blocks:
        if isinstance(block, Exception):
            yield block
            continue
        arrays = [(block[name], block.schema.field(name)) for name in columns.values()]
        for row in range(len(block)):
            yield _record(columns, [(array.slice(row, 1), field) for array, field in arrays])


def _record(columns: dict[str, str], slices: list[tuple[pa.Array, pa.Field]]) -> Record | Exception:
    try:
        values = [value_of(*each) for each in slices]
    except ValueError as error:
        return error
    return Record(dict(zip(columns if len(columns) > 1 else ["data"], values, strict=True)))
