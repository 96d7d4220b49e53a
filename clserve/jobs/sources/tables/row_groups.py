"""Reads rows of a table's files, a few at a time."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from clserve.jobs.sources.access import AccessError, TableFile, read_failure
from clserve.jobs.sources.source import consecutive
from clserve.jobs.storage import StoragePath

ARROW_ERRORS = (pa.ArrowException, OSError, ValueError)


@dataclass(frozen=True)
class RowGroup(ABC):
    """Rows of a file that can be read without the others, though only from the first one on."""

    file: TableFile
    rows: int
    nbytes: int  # of the job's columns, when they are read

    @abstractmethod
    def batches(self, opened: BinaryIO, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
        """Their columns are named as in `columns`, whatever the letter case in the file."""

    def may_have_paths(self, column: str) -> bool:
        """False if a column of images is known to hold them all itself."""
        return True


@dataclass(frozen=True)
class Table:
    """One file."""

    file: TableFile
    schema: pa.Schema
    groups: list[RowGroup]  # without the empty ones

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    def column(self, name: str) -> list[pa.Array]:
        with self.file.path.open() as opened:
            return [batch[name] for group in self.groups for batch in group.batches(opened, (name,))]


class Rows(NamedTuple):
    batch: pa.RecordBatch
    folder: StoragePath  # of their file


# Zero or more consecutive rows, or the error for one row.
RowBlock: TypeAlias = Rows | Exception
Runs = list[tuple[RowGroup, np.ndarray]]  # row groups, each with the numbers of the wanted rows in it


class _RowGroupCursor:
    """A row group can only be read from its start, and pandas writes a million rows to one."""

    def __init__(self, group: RowGroup, columns: tuple[str, ...]) -> None:
        self.key = group, columns
        self._folder = group.file.path.parent
        self.first = self._end = 0  # the range of `_rows`
        self._batches = _checked_batches(group, columns)
        self._failure: Exception | None = None  # for all later rows, which then need no scan

    def blocks(self, first: int, end: int) -> Iterator[RowBlock]:
        while first < end:
            if first < self._end:
                block = self._rows.slice(first - self.first, min(end, self._end) - first)
                yield Rows(block, self._folder)
                first += len(block)
            elif self._failure:
                yield from [self._failure] * (end - first)
                return
            elif self._advance() and first >= self._end:
                yield Rows(self._rows.slice(0, 0), self._folder)  # so that a caller can stop during a long skip

    def _advance(self) -> bool:
        _thread.cursor = None  # any exception, even an interrupt, ends the generator
        try:
            if (rows := next(self._batches, None)) is None:
                raise ValueError("a row group has fewer rows than its footer says")
        except ARROW_ERRORS as error:
            file = self.key[0].file.path
            self._failure = read_failure(file, error, f"cannot be read from {file.name!r}")
            if not isinstance(self._failure, AccessError) and not isinstance(error, MemoryError):  # may be temporary
                _thread.cursor = self
            return False
        self._rows: pa.RecordBatch = rows
        self.first, self._end, _thread.cursor = self._end, self._end + len(rows), self
        return True


def _checked_batches(group: RowGroup, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
    with group.file.path.open() as opened:
        try:
            for rows in group.batches(opened, columns):
                group.file.check_unchanged()
                yield rows
        except ARROW_ERRORS:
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
