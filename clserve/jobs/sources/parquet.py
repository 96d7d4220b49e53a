"""Inputs that are the rows of Parquet files."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clserve.errors import InputError
from clserve.jobs.arrow import numbers
from clserve.jobs.places import Place, reason
from clserve.jobs.sources.cells import content_of
from clserve.jobs.sources.row_groups import RowGroup, read_rows
from clserve.jobs.sources.source import Portion, Source
from clserve.specs.problems import suggestion

if TYPE_CHECKING:
    from clserve.jobs.sources.listing import Listing


@dataclass(frozen=True, eq=False)
class ParquetRows(Source):
    columns: dict[str, str]  # for each of the model's inputs
    groups: list[RowGroup]
    starts: np.ndarray  # the number of each group's first row

    def portion(self, inputs: np.ndarray) -> Portion:
        homes = np.searchsorted(self.starts, inputs, "right") - 1
        cuts = np.flatnonzero(np.diff(homes)) + 1
        runs = zip(np.split(inputs - self.starts[homes], cuts), homes[[0, *cuts]], strict=True)
        return functools.partial(read_rows, self.columns, [(self.groups[home], rows.tolist()) for rows, home in runs])

    def file_of(self, number: int) -> Place:
        return self.groups[np.searchsorted(self.starts, number, "right") - 1].file


class _Table(NamedTuple):
    file: Place
    stamp: int
    schema: pa.Schema
    group_rows: list[int]
    ids: pa.ChunkedArray | None


def open_parquet(
    listing: "Listing", given: Sequence[str] | None, id_column: str | None, model_inputs: Sequence[str]
) -> ParquetRows:
    def survey(name: str) -> _Table:
        return _survey(listing.folder / name, listing.stamps[name], id_column)

    origin = str(listing.folder / next(iter(listing.stamps))) if listing.alone else listing.origin
    with ThreadPoolExecutor(listing.folder.threads) as threads:
        tables = list(threads.map(survey, sorted(listing.stamps)))
    tables = [table for table in tables if any(table.group_rows)]  # pandas gives an empty table's columns no types
    if not tables:
        raise InputError(f"the input {origin} has no rows")
    columns = _choose_columns(tables[0], given, id_column, model_inputs or [""])
    contents = {_content(table, column) for table in tables for column in columns.values()}
    if "images" in contents and (len(contents) > 1 or len(columns) > 1):
        raise InputError(f"encoded images can be a model's only input, in every file. Got {list(columns.values())}")
    sizes = [rows for table in tables for rows in table.group_rows]
    return ParquetRows(
        holds="images" if "images" in contents else "arrays",
        origin=origin,
        ids=numbers(np.arange(sum(sizes))) if id_column is None else _ids(tables, id_column),
        stamps=_stamps(tables, numbered=id_column is None),
        columns=columns,
        groups=[RowGroup(table.file, table.stamp, group) for table in tables for group in range(len(table.group_rows))],
        starts=np.cumsum([0, *sizes])[:-1],
    )


def _survey(file: Place, stamp: int, id_column: str | None) -> _Table:
    try:
        with file.open() as opened, pq.ParquetFile(opened) as parquet:
            rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            table = _Table(file, stamp, parquet.schema_arrow, rows, None)
            if id_column is None or not any(rows):
                return table
            _check_has(table, id_column)
            return table._replace(ids=parquet.read([id_column], use_threads=False).column(0))
    except (pa.ArrowException, OSError) as error:
        # Its rows are unknown, so they could not be listed as failed.
        why = reason(error).rstrip(".")
        raise InputError(f"{file} cannot be read as Parquet: {why}. Mend it, or leave it out") from error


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
        wanted = "the column" if len(inputs) == 1 else f"a column for each of {list(inputs)}, in that order,"
        raise InputError(
            f"name {wanted} to run the model on with --input-column. {table.file} has {table.schema.names}"
        )
    return dict(zip(inputs, given, strict=True))


def _stamps(tables: list[_Table], numbered: bool) -> np.ndarray:
    counts = [sum(table.group_rows) for table in tables]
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
