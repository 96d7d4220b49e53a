"""Reads rows of Parquet files, a few at a time."""

import functools
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.jobs.footers import PARQUET_ERRORS
from clserve.jobs.sources.access import AccessError, TableFile, read_failure
from clserve.jobs.sources.cells import cell
from clserve.jobs.sources.source import Portion, Prefetched, Stored, consecutive

_STEP_BYTES = 4 << 20
_MOST_STEP_ROWS = 4096

# Consecutive rows, which may be none, or what takes the place of one row.
Piece: TypeAlias = pa.RecordBatch | Exception


class RowGroup(NamedTuple):
    file: TableFile
    number: int
    rows: int
    nbytes: int  # of the job's columns, when they are read

    @classmethod
    def of(cls, file: TableFile, number: int, rows: int, chunks: Sequence[pq.ColumnChunkMetaData]) -> Self:
        # Repeated values take far less room in the file than when they are read.
        return cls(
            file, number, rows, sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        )


Runs = list[tuple[RowGroup, np.ndarray]]  # rows within each group


class _Cursor:
    """A row group can only be read from its start, and pandas writes a million rows to one."""

    def __init__(self, group: RowGroup, columns: tuple[str, ...]) -> None:
        self.key = group, columns
        self.first = self._end = 0  # of the rows in hand
        self._steps = _steps(group, columns)
        self._failure: Exception | None = None  # of all later rows, kept so that each does not read up to it again

    def pieces(self, first: int, end: int) -> Iterator[Piece]:
        while first < end:
            if first < self._end:
                yield (piece := self._rows.slice(first - self.first, min(end, self._end) - first))
                first += len(piece)
            elif self._failure:
                yield from [self._failure] * (end - first)
                return
            elif self._advance() and first >= self._end:
                yield self._rows.slice(0, 0)  # so that a caller can stop during a long skip

    def _advance(self) -> bool:
        _last.cursor = None  # its steps end with any exception, an interrupt included
        try:
            if (rows := next(self._steps, None)) is None:
                raise ValueError("a row group has fewer rows than its footer says")
        except PARQUET_ERRORS as error:
            file = self.key[0].file.place
            self._failure = read_failure(file, error, f"cannot be read from {file.name!r}")
            if not isinstance(self._failure, AccessError) and not isinstance(error, MemoryError):  # which may pass
                _last.cursor = self
            return False
        self._rows: pa.RecordBatch = rows
        self.first, self._end, _last.cursor = self._end, self._end + len(rows), self
        return True


def _steps(group: RowGroup, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
    step = min(max(1, _STEP_BYTES * group.rows // max(group.nbytes, 1)), _MOST_STEP_ROWS)
    with group.file.place.open() as opened:
        try:
            parquet = pq.ParquetFile(opened, buffer_size=_STEP_BYTES, pre_buffer=False, page_checksum_verification=True)
            for rows in parquet.iter_batches(step, [group.number], list(dict.fromkeys(columns)), use_threads=False):
                group.file.check_unchanged()
                yield rows
        except PARQUET_ERRORS:
            group.file.check_unchanged()  # which is the likelier cause
            raise


# A reader is given rows in rising order, so it goes on from where its last task ended.
_last = threading.local()


def read_pieces(columns: tuple[str, ...], runs: Runs) -> Generator[Piece, None, None]:
    for group, rows in runs:
        for first, count in consecutive(rows):
            cursor: _Cursor | None = getattr(_last, "cursor", None)
            if cursor is None or cursor.key != (group, columns) or cursor.first > first:
                cursor = _last.cursor = _Cursor(group, columns)
            yield from cursor.pieces(first, first + count)


def read_rows(columns: dict[str, str], runs: Runs) -> Generator[Stored | Exception, None, None]:
    return _rows(columns, read_pieces(tuple(columns.values()), runs))


@dataclass(frozen=True, eq=False)
class PrefetchedRows(Prefetched):
    columns: dict[str, str]
    pieces: list[Piece]

    @classmethod
    def take(cls, columns: dict[str, str], inputs: np.ndarray, pieces: Iterable[Piece], most_bytes: int) -> Self:
        taken, count, nbytes = list[Piece](), 0, 0
        for piece in filter(_length, pieces):
            taken.append(piece)
            count += _length(piece)
            nbytes += 0 if isinstance(piece, Exception) else piece.nbytes
            if nbytes > most_bytes:
                break
        return cls(inputs[:count], nbytes, columns, taken)

    def portion(self, inputs: np.ndarray) -> Portion:
        wanted, start, sent = np.isin(self.inputs, inputs), 0, list[bytes | Exception]()
        for piece in self.pieces:
            for first, count in consecutive(np.flatnonzero(wanted[start : start + _length(piece)])):
                sent.append(piece if isinstance(piece, Exception) else _serialized(piece.slice(first, count)))
            start += _length(piece)
        return functools.partial(_read_serialized, self.columns, sent)


def _length(piece: Piece) -> int:
    return 1 if isinstance(piece, Exception) else len(piece)


def _serialized(rows: pa.RecordBatch) -> bytes:
    """Pickle would copy the whole of the buffers that they are a slice of."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(sink.getvalue())


def _read_serialized(
    columns: dict[str, str], sent: list[bytes | Exception]
) -> Generator[Stored | Exception, None, None]:
    return _rows(
        columns, (pa.ipc.open_stream(one).read_next_batch() if isinstance(one, bytes) else one for one in sent)
    )


def _rows(columns: dict[str, str], pieces: Iterable[Piece]) -> Generator[Stored | Exception, None, None]:
    for piece in pieces:
        if isinstance(piece, Exception):
            yield piece
            continue
        arrays = [(piece[name], piece.schema.field(name)) for name in columns.values()]
        for row in range(len(piece)):
            yield _row(columns, [(array.slice(row, 1), field) for array, field in arrays])


def _row(columns: dict[str, str], cells: list[tuple[pa.Array, pa.Field]]) -> Stored | Exception:
    try:
        values = [cell(*each) for each in cells]
    except ValueError as error:
        return error
    if len(values) == 1:
        return values[0]
    return {name: value for name, value in zip(columns, values, strict=True) if not isinstance(value, bytes)}
