"""Reads rows of Parquet files, a few at a time."""

import threading
from collections.abc import Generator, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clserve.errors import InputError
from clserve.jobs.places import Place, reason
from clserve.jobs.sources.cells import cell
from clserve.jobs.sources.source import Stored, check_unchanged

_STEP_BYTES = 4 << 20
_MOST_STEP_ROWS = 4096


class RowGroup(NamedTuple):
    file: Place
    stamp: int
    number: int


class _Cursor:
    """A row group can only be read from its start, and pandas writes a million rows to one."""

    def __init__(self, group: RowGroup, columns: tuple[str, ...]) -> None:
        self.key = group, columns
        self.first = 0  # of the rows in hand
        self._steps = _steps(group, columns)
        self._rows = next(self._steps)

    def cells(self, row: int) -> list[tuple[pa.Array, pa.Field]]:
        while row >= self.first + len(self._rows):
            self._rows, self.first = next(self._steps), self.first + len(self._rows)
        return [(self._rows[name].slice(row - self.first, 1), self._rows.schema.field(name)) for name in self.key[1]]


def _steps(group: RowGroup, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
    with group.file.open() as opened:
        parquet = pq.ParquetFile(opened, buffer_size=_STEP_BYTES, pre_buffer=False, page_checksum_verification=True)
        about = parquet.metadata.row_group(group.number)
        # Repeated values take far less room in the file than when they are read.
        size = max(about.total_byte_size, 4 * sum(about.column(n).num_values for n in range(about.num_columns)))
        step = min(max(1, _STEP_BYTES * about.num_rows // max(size, 1)), _MOST_STEP_ROWS)
        for rows in parquet.iter_batches(step, [group.number], list(dict.fromkeys(columns)), use_threads=False):
            check_unchanged(group.file, group.stamp)
            yield rows


# A reader is given rows in rising order, so it goes on from where its last task ended.
_last = threading.local()


def read_rows(
    columns: dict[str, str], runs: list[tuple[RowGroup, list[int]]]
) -> Generator[Stored | Exception, None, None]:
    for group, rows in runs:
        failure = None
        for row in rows:
            try:
                cells = [] if failure else _cursor(group, tuple(columns.values()), row).cells(row)
            except (pa.ArrowException, OSError, InputError, StopIteration) as error:
                _last.cursor, failure = None, InputError(f"cannot be read from {group.file.name!r}: {reason(error)}")
            yield failure or _row(columns, cells)


def _cursor(group: RowGroup, columns: tuple[str, ...], row: int) -> _Cursor:
    cursor: _Cursor | None = getattr(_last, "cursor", None)
    if cursor is None or cursor.key != (group, columns) or cursor.first > row:
        cursor = _last.cursor = _Cursor(group, columns)
    return cursor


def _row(columns: dict[str, str], cells: list[tuple[pa.Array, pa.Field]]) -> Stored | Exception:
    try:
        values = [cell(*each) for each in cells]
    except ValueError as error:
        return error
    if len(values) == 1:
        return values[0]
    return {name: value for name, value in zip(columns, values, strict=True) if not isinstance(value, bytes)}
