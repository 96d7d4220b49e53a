"""Inputs that are the rows of Parquet files."""

import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile, detect_outages
from clserve.jobs.sources.arrow_values import content_of
from clserve.jobs.sources.row_groups import PrefetchedRows, RowGroup, Runs, read_blocks, read_rows
from clserve.jobs.sources.source import FileListing, InputFormat, ReadTask, Source
from clserve.jobs.storage import StoragePath, reason
from clserve.jobs.storage.arrow import numbers
from clserve.jobs.storage.footers import PARQUET_ERRORS, column_chunks, group_rows
from clserve.jobs.storage.outages import map_with_retries
from clserve.specs.problems import suggestion

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_SMALL_GROUP_BYTES = 16 << 20  # a row group this small is cheap for each task to scan


@dataclass(frozen=True, eq=False)
class ParquetSource(Source):
    columns: dict[str, str]  # for each of the model's inputs
    groups: list[RowGroup]
    starts: np.ndarray  # the index of each group's first row

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        return functools.partial(read_rows, self.columns, self._runs(inputs))

    def file_of(self, index: int) -> StoragePath:
        return self._group_of(index).file.path

    def inputs_in_file(self, index: int) -> range:
        file = self.file_of(index)
        own = [index for index, group in enumerate(self.groups) if group.file.path == file]
        return range(self.starts[own[0]], self.starts[own[-1]] + self.groups[own[-1]].rows)

    def settings(self) -> dict[str, Any]:
        return {"input_column": list(self.columns.values())}

    def split_points(self, inputs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.diff(np.searchsorted(self.starts, inputs, "right"))) + 1

    def is_sequential(self, index: int, inputs_at_once: int) -> bool:
        group = self._group_of(index)
        return group.rows > inputs_at_once and group.nbytes > _SMALL_GROUP_BYTES

    def prefetch(
        self, inputs: np.ndarray, max_bytes: int, probes: Sequence[StoragePath], stop: threading.Event
    ) -> PrefetchedRows:
        read = functools.partial(read_blocks, tuple(self.columns.values()), self._runs(inputs))
        until_stopped = itertools.takewhile(lambda _: not stop.is_set(), detect_outages(read, probes))
        return PrefetchedRows.take(self.columns, inputs, until_stopped, max_bytes)

    def _group_of(self, index: int) -> RowGroup:
        return self.groups[np.searchsorted(self.starts, index, "right") - 1]

    def _runs(self, inputs: np.ndarray) -> Runs:
        runs = np.split(inputs, self.split_points(inputs)) if len(inputs) else []
        groups = np.searchsorted(self.starts, [run[0] for run in runs], "right") - 1
        return [(self.groups[group], run - self.starts[group]) for run, group in zip(runs, groups, strict=True)]


class _ParquetInfo(NamedTuple):
    file: StoragePath
    stat_hash: int
    schema: pa.Schema
    groups: list[RowGroup]  # without the empty ones
    ids: pa.ChunkedArray | None


def _open(listing: FileListing, spec: "JobSpec", model_inputs: Sequence[str]) -> ParquetSource:
    def inspect(name: str, columns: Sequence[str] = (), id_column: str | None = None) -> _ParquetInfo:
        return _inspect(listing.folder / name, listing.stat_hashes[name], columns, id_column)

    origin, id_column = str(listing.single_file or listing.origin), spec.id_column
    names = sorted(listing.stat_hashes)
    # pandas gives an empty table's columns no types.
    if (first := next((table for table in map(inspect, names) if table.groups), None)) is None:
        raise InputError(f"the input {origin} has no rows")
    if id_column is not None:
        _check_has(first, id_column)
    columns = _choose_columns(first, spec.input_column, id_column, model_inputs or [""])
    in_full = functools.partial(inspect, columns=list(columns.values()), id_column=id_column)
    tables = [one for one in map_with_retries("read the input", in_full, names, listing.folder.threads) if one.groups]
    contents = {_content(table, column) for table in tables for column in columns.values()}
    if "images" in contents and (len(contents) > 1 or len(columns) > 1):
        raise InputError(f"encoded images can be a model's only input, in every file. Got {list(columns.values())}")
    groups = [group for table in tables for group in table.groups]
    _check_any_is_readable(groups, tuple(columns.values()))
    sizes = [group.rows for group in groups]
    return ParquetSource(
        holds="images" if "images" in contents else "arrays",
        origin=origin,
        ids=numbers(np.arange(sum(sizes))) if id_column is None else _ids(tables, id_column),
        stat_hashes=_stat_hashes(tables, numbered=id_column is None),
        columns=columns,
        groups=groups,
        starts=np.cumsum([0, *sizes])[:-1],
    )


def _inspect(file: StoragePath, stat_hash: int, columns: Sequence[str], id_column: str | None) -> _ParquetInfo:
    try:
        table_file = TableFile.of(file, stat_hash)
        with file.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
            sizes = group_rows(parquet)
            chunks = column_chunks(opened, parquet, columns if id_column is None else [*columns, id_column])
            groups = [RowGroup.of(table_file, n, *group) for n, group in enumerate(zip(sizes, chunks, strict=True))]
            table = _ParquetInfo(file, stat_hash, parquet.schema_arrow, [group for group in groups if group.rows], None)
            if id_column is None or not table.groups:
                return table
            _check_has(table, id_column)
            ids = parquet.read([id_column], use_threads=False).column(0)
            if len(ids) != sum(sizes):
                raise ValueError(f"it has {len(ids):,} ids for {sum(sizes):,} rows")
            ids.validate(full=True)
            return table._replace(ids=ids)
    except InputError:
        raise
    except PARQUET_ERRORS as error:
        # Its rows are unknown, so they could not be listed as failed.
        raise _unreadable(file, error) from error


def _unreadable(file: StoragePath, error: BaseException) -> InputError:
    return InputError(f"{file} cannot be read as Parquet: {reason(error).rstrip('.')}. Mend it, or leave it out")


def _check_any_is_readable(groups: list[RowGroup], columns: tuple[str, ...]) -> None:
    """Some damage to a footer shows only when a page is read."""
    for group in groups:
        (block,) = read_blocks(columns, [(group, np.array([0]))])
        if not isinstance(block, Exception):
            return
    raise _unreadable(group.file.path, block)


def _check_has(table: _ParquetInfo, column: str) -> None:
    if table.schema.get_field_index(column) < 0:
        raise InputError(f"{table.file} has no column {column!r}. {suggestion(column, table.schema.names)}")


def _content(table: _ParquetInfo, column: str) -> str:
    _check_has(table, column)
    dtype = table.schema.field(column).type
    if (content := content_of(dtype)) is None:
        raise InputError(f"the column {column!r} of {table.file} is {dtype}. Expected encoded images, or numbers")
    return content


def _choose_columns(
    table: _ParquetInfo, given: Sequence[str] | None, id_column: str | None, inputs: Sequence[str]
) -> dict[str, str]:
    if given is None and set(inputs) <= set(table.schema.names):
        given = inputs
    if given is None and len(inputs) == 1:
        usable = [field for field in table.schema if field.name != id_column and content_of(field.type)]
        given = [field.name for field in usable if not pa.types.is_primitive(field.type)]
    if given is None or len(given) != len(inputs):
        wanted = "the column" if len(inputs) == 1 else f"a column for each of {list(inputs)}, by name or in that order,"
        raise InputError(
            f"name {wanted} to run the model on with --input-column. {table.file} has {table.schema.names}"
        )
    # A column that is named as an input goes to that one. The other columns go to the other inputs, in order.
    others = [column for name, column in zip(inputs, given, strict=True) if column != name]
    for name, column in zip(inputs, given, strict=True):
        if name != column and name in others:
            others.remove(name)
    return {name: name if name in given else others.pop(0) for name in inputs}


def _stat_hashes(tables: list[_ParquetInfo], numbered: bool) -> np.ndarray:
    counts = [sum(group.rows for group in table.groups) for table in tables]
    stat_hashes = np.array([table.stat_hash for table in tables], np.uint64)
    # Row numbers shift when an earlier file grows, so each file's first one is added to its hash.
    return np.repeat(stat_hashes + np.cumsum([0, *counts], dtype=np.uint64)[:-1] * numbered, counts)


def _ids(tables: list[_ParquetInfo], column: str) -> pa.Array:
    chunks = [chunk for table in tables if table.ids is not None for chunk in table.ids.chunks]
    dtype = _id_type(tables[0].schema.field(column).type)
    try:
        ids = pa.chunked_array([chunk.cast(dtype) for chunk in chunks], dtype).combine_chunks()
        counts = pc.value_counts(ids)
    except pa.ArrowException as error:
        raise InputError(f"the column {column!r} cannot serve as ids: {reason(error)}") from error
    if ids.null_count:
        raise InputError(f"the id column {column!r} is empty in {ids.null_count:,} rows")
    if len(counts) < len(ids):
        repeated = counts.field("values")[int(np.argmax(counts.field("counts").to_numpy()))].as_py()
        raise InputError(f"the id column {column!r} repeats {repeated!r}. Name another, or none for row numbers")
    return ids


def _id_type(dtype: pa.DataType) -> pa.DataType:
    """One type for all the ways in which libraries write the same ids."""
    if pa.types.is_dictionary(dtype):
        return _id_type(dtype.value_type)
    if isinstance(dtype, pa.BaseExtensionType):
        return _id_type(dtype.storage_type)
    if dtype in (pa.string(), pa.string_view()):
        return pa.large_string()
    if dtype in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    return pa.int64() if pa.types.is_integer(dtype) and dtype != pa.uint64() else dtype


PARQUET = InputFormat("parquet", "a .parquet file", "Parquet files", [".parquet", ".pq"], _open, has_columns=True)
