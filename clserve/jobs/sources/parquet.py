"""Inputs that are the rows of Parquet files."""

import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clserve.errors import InputError
from clserve.jobs.arrow import numbers
from clserve.jobs.footers import PARQUET_ERRORS, column_chunks, group_rows
from clserve.jobs.places import Place, reason
from clserve.jobs.places.outages import map_with_retries
from clserve.jobs.sources.access import TableFile, guarded
from clserve.jobs.sources.cells import content_of
from clserve.jobs.sources.row_groups import PrefetchedRows, RowGroup, Runs, read_pieces, read_rows
from clserve.jobs.sources.source import Portion, Source
from clserve.specs.problems import suggestion

if TYPE_CHECKING:
    from clserve.jobs.sources.listing import Listing

_SMALL_GROUP_BYTES = 16 << 20  # which cost little to read again


@dataclass(frozen=True, eq=False)
class ParquetRows(Source):
    columns: dict[str, str]  # for each of the model's inputs
    groups: list[RowGroup]
    starts: np.ndarray  # the number of each group's first row

    def portion(self, inputs: np.ndarray) -> Portion:
        return functools.partial(read_rows, self.columns, self._runs(inputs))

    def file_of(self, number: int) -> Place:
        return self._group_of(number).file.place

    def sharing_a_file(self, number: int) -> range:
        file = self.file_of(number)
        own = [index for index, group in enumerate(self.groups) if group.file.place == file]
        return range(self.starts[own[0]], self.starts[own[-1]] + self.groups[own[-1]].rows)

    def cuts(self, inputs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.diff(np.searchsorted(self.starts, inputs, "right"))) + 1

    def is_sequential(self, number: int, inputs_at_once: int) -> bool:
        group = self._group_of(number)
        return group.rows > inputs_at_once and group.nbytes > _SMALL_GROUP_BYTES

    def prefetch(
        self, inputs: np.ndarray, most_bytes: int, probes: Sequence[Place], stop: threading.Event
    ) -> PrefetchedRows:
        pieces = guarded(functools.partial(read_pieces, tuple(self.columns.values()), self._runs(inputs)), probes)
        return PrefetchedRows.take(
            self.columns, inputs, itertools.takewhile(lambda _: not stop.is_set(), pieces), most_bytes
        )

    def _group_of(self, number: int) -> RowGroup:
        return self.groups[np.searchsorted(self.starts, number, "right") - 1]

    def _runs(self, inputs: np.ndarray) -> Runs:
        runs = np.split(inputs, self.cuts(inputs)) if len(inputs) else []
        homes = np.searchsorted(self.starts, [run[0] for run in runs], "right") - 1
        return [(self.groups[home], run - self.starts[home]) for run, home in zip(runs, homes, strict=True)]


class _Table(NamedTuple):
    file: Place
    stamp: int
    schema: pa.Schema
    groups: list[RowGroup]  # that have rows
    ids: pa.ChunkedArray | None


def open_parquet(
    listing: "Listing", given: Sequence[str] | None, id_column: str | None, model_inputs: Sequence[str]
) -> ParquetRows:
    def survey(name: str, columns: Sequence[str] = (), id_column: str | None = None) -> _Table:
        return _survey(listing.folder / name, listing.stamps[name], columns, id_column)

    origin = str(listing.folder / next(iter(listing.stamps))) if listing.alone else listing.origin
    names = sorted(listing.stamps)
    # pandas gives an empty table's columns no types.
    if (first := next((table for table in map(survey, names) if table.groups), None)) is None:
        raise InputError(f"the input {origin} has no rows")
    if id_column is not None:
        _check_has(first, id_column)
    columns = _choose_columns(first, given, id_column, model_inputs or [""])
    in_full = functools.partial(survey, columns=list(columns.values()), id_column=id_column)
    tables = [one for one in map_with_retries("read the input", in_full, names, listing.folder.threads) if one.groups]
    contents = {_content(table, column) for table in tables for column in columns.values()}
    if "images" in contents and (len(contents) > 1 or len(columns) > 1):
        raise InputError(f"encoded images can be a model's only input, in every file. Got {list(columns.values())}")
    groups = [group for table in tables for group in table.groups]
    _check_any_is_readable(groups, tuple(columns.values()))
    sizes = [group.rows for group in groups]
    return ParquetRows(
        holds="images" if "images" in contents else "arrays",
        origin=origin,
        ids=numbers(np.arange(sum(sizes))) if id_column is None else _ids(tables, id_column),
        stamps=_stamps(tables, numbered=id_column is None),
        columns=columns,
        groups=groups,
        starts=np.cumsum([0, *sizes])[:-1],
    )


def _survey(file: Place, stamp: int, columns: Sequence[str], id_column: str | None) -> _Table:
    try:
        pinned = TableFile.of(file, stamp)
        with file.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
            sizes = group_rows(parquet)
            chunks = column_chunks(opened, parquet, columns if id_column is None else [*columns, id_column])
            groups = [RowGroup.of(pinned, n, *group) for n, group in enumerate(zip(sizes, chunks, strict=True))]
            table = _Table(file, stamp, parquet.schema_arrow, [group for group in groups if group.rows], None)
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
        raise _refusal(file, error) from error


def _refusal(file: Place, error: BaseException) -> InputError:
    return InputError(f"{file} cannot be read as Parquet: {reason(error).rstrip('.')}. Mend it, or leave it out")


def _check_any_is_readable(groups: list[RowGroup], columns: tuple[str, ...]) -> None:
    """Some damage to a footer shows only when a page is read."""
    for group in groups:
        (piece,) = read_pieces(columns, [(group, np.array([0]))])
        if not isinstance(piece, Exception):
            return
    raise _refusal(group.file.place, piece)


def _check_has(table: _Table, column: str) -> None:
    if table.schema.get_field_index(column) < 0:
        raise InputError(f"{table.file} has no column {column!r}. {suggestion(column, table.schema.names)}")


def _content(table: _Table, column: str) -> str:
    _check_has(table, column)
    kind = table.schema.field(column).type
    if (content := content_of(kind)) is None:
        raise InputError(f"the column {column!r} of {table.file} is {kind}. Expected encoded images, or numbers")
    return content


def _choose_columns(
    table: _Table, given: Sequence[str] | None, id_column: str | None, inputs: Sequence[str]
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


def _stamps(tables: list[_Table], numbered: bool) -> np.ndarray:
    counts = [sum(group.rows for group in table.groups) for table in tables]
    stamps = np.array([table.stamp for table in tables], np.uint64)
    # Row numbers shift when an earlier file grows, and so are part of the stamp.
    return np.repeat(stamps + np.cumsum([0, *counts], dtype=np.uint64)[:-1] * numbered, counts)


def _ids(tables: list[_Table], column: str) -> pa.Array:
    chunks = [chunk for table in tables if table.ids is not None for chunk in table.ids.chunks]
    kind = _id_type(tables[0].schema.field(column).type)
    try:
        ids = pa.chunked_array([chunk.cast(kind) for chunk in chunks], kind).combine_chunks()
        counts = pc.value_counts(ids)
    except pa.ArrowException as error:
        raise InputError(f"the column {column!r} cannot serve as ids: {reason(error)}") from error
    if ids.null_count:
        raise InputError(f"the id column {column!r} is empty in {ids.null_count:,} rows")
    if len(counts) < len(ids):
        repeated = counts.field("values")[int(np.argmax(counts.field("counts").to_numpy()))].as_py()
        raise InputError(f"the id column {column!r} repeats {repeated!r}. Name another, or none for row numbers")
    return ids


def _id_type(kind: pa.DataType) -> pa.DataType:
    """One type for all the ways in which libraries write the same ids."""
    if pa.types.is_dictionary(kind):
        return _id_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _id_type(kind.storage_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind
