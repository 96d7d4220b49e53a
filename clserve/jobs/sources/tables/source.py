"""The `Source` of every table format."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.sources.access import detect_outages
from clserve.jobs.sources.columns import kept_columns
from clserve.jobs.sources.source import FileListing, ReadTask, Source
from clserve.jobs.sources.tables.choice import choose_fields, content, field_of, kept_schema
from clserve.jobs.sources.tables.ids import checked_ids
from clserve.jobs.sources.tables.image_paths import ImagePaths
from clserve.jobs.sources.tables.records import PrefetchedRows, RecordReader
from clserve.jobs.sources.tables.row_groups import RowGroup, Runs, Table, read_blocks
from clserve.jobs.sources.tables.values import content_of
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import numbers
from clserve.jobs.storage.outages import map_with_retries

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_SMALL_GROUP_BYTES = 16 << 20  # a row group this small is cheap for each task to scan


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    reader: RecordReader
    groups: list[RowGroup]
    starts: np.ndarray  # the index of each group's first row

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        return functools.partial(self.reader.read, self._runs(inputs))

    def file_of(self, index: int) -> StoragePath:
        return self._group_of(index).file.path

    def inputs_in_file(self, index: int) -> range:
        file = self.file_of(index)
        own = [index for index, group in enumerate(self.groups) if group.file.path == file]
        return range(self.starts[own[0]], self.starts[own[-1]] + self.groups[own[-1]].rows)

    @property
    def kept_schema(self) -> pa.Schema | None:
        return self.reader.kept

    def settings(self) -> dict[str, Any]:
        return {"input_column": list(self.reader.fields.values())}

    def split_points(self, inputs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.diff(np.searchsorted(self.starts, inputs, "right"))) + 1

    def is_sequential(self, index: int, inputs_at_once: int) -> bool:
        group = self._group_of(index)
        return group.rows > inputs_at_once and group.nbytes > _SMALL_GROUP_BYTES

    def prefetch(
        self, inputs: np.ndarray, max_bytes: int, probes: Sequence[StoragePath], stop: threading.Event
    ) -> PrefetchedRows:
        read = functools.partial(read_blocks, self.reader.columns, self._runs(inputs))
        until_stopped = itertools.takewhile(lambda _: not stop.is_set(), detect_outages(read, probes))
        return PrefetchedRows.take(self.reader, inputs, until_stopped, max_bytes)

    def _group_of(self, index: int) -> RowGroup:
        return self.groups[np.searchsorted(self.starts, index, "right") - 1]

    def _runs(self, inputs: np.ndarray) -> Runs:
        runs = np.split(inputs, self.split_points(inputs)) if len(inputs) else []
        groups = np.searchsorted(self.starts, [run[0] for run in runs], "right") - 1
        return [(self.groups[group], run - self.starts[group]) for run, group in zip(runs, groups, strict=True)]


def open_tables(
    listing: FileListing, spec: "JobSpec", model_inputs: Sequence[str], inspect: Callable[[str, Sequence[str]], Table]
) -> TableSource:
    """`inspect` takes the name of a file in the listing, and the columns that will be read from it."""
    origin, names, threads = (
        str(listing.single_file or listing.origin),
        sorted(listing.stat_hashes),
        listing.folder.threads,
    )
    # pandas gives an empty table's columns no types.
    if (first := next((table for name in names if (table := inspect(name, ())).groups), None)) is None:
        raise InputError(f"the input {origin} has no rows")
    id_columns = [] if spec.id_column is None else [spec.id_column]
    for column in id_columns:
        field_of(first, column)
    fields = choose_fields(first, spec, model_inputs or [""])
    kept = kept_columns(spec.keep_columns, first.schema.names, first.file.path)
    columns = [*fields.values(), *kept, *id_columns]
    inspected = map_with_retries("read the input", lambda name: inspect(name, columns), names, threads)
    tables = [table for table in inspected if table.groups]
    for table, column in itertools.product(tables, columns):
        field_of(table, column)
    holds: Literal["images", "arrays", "text", "rows"]
    holds = "rows" if spec.preprocess else content(tables, list(fields.values()), spec)

    groups = [group for table in tables for group in table.groups]
    starts = np.cumsum([0, *(group.rows for group in groups)])
    ids = _read_ids(tables, id_columns[0], threads) if id_columns else numbers(np.arange(starts[-1]))
    stat_hashes = _stat_hashes(tables, numbered=not id_columns)
    paths = _find_images(tables, fields["data"], stat_hashes) if holds == "images" else None
    reader = RecordReader(fields, kept_schema(tables, kept), holds == "rows", paths)
    return TableSource(holds, origin, ids, stat_hashes, reader, groups, starts[:-1])


def _read_ids(tables: list[Table], column: str, threads: int) -> pa.Array:
    chunks = map_with_retries("read the input", lambda table: table.column(column), tables, threads)
    return checked_ids(list(itertools.chain.from_iterable(chunks)), column)


def _stat_hashes(tables: list[Table], numbered: bool) -> np.ndarray:
    counts = [table.rows for table in tables]
    stat_hashes = np.array([table.file.stat_hash for table in tables], np.uint64)
    # Row numbers shift when an earlier file grows, so each file's first one is added to its hash.
    return np.repeat(stat_hashes + np.cumsum([0, *counts], dtype=np.uint64)[:-1] * numbered, counts)


def _find_images(tables: list[Table], column: str, stat_hashes: np.ndarray) -> ImagePaths | None:
    """None if the table itself holds all the images."""
    dtypes = [field_of(table, column).type for table in tables]
    is_text = all(content_of(dtype) == "strings" for dtype in dtypes)
    paths, groups = ImagePaths(), [group for table in tables for group in table.groups]
    return paths if paths.mix_stat_hashes(groups, column, is_text, stat_hashes) else None
