"""Parquet files."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile
from clserve.jobs.sources.columns import find_column, matching
from clserve.jobs.sources.source import FileListing, InputFormat, Source
from clserve.jobs.sources.tables.row_groups import RowGroup, Table, read_blocks
from clserve.jobs.sources.tables.values import content_of
from clserve.jobs.storage import StoragePath, reason
from clserve.jobs.storage.footers import PARQUET_ERRORS, column_chunks, group_rows

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 4096


@dataclass(frozen=True)
class _ParquetGroup(RowGroup):
    number: int
    with_paths: tuple[str, ...]  # the job's columns that have, or may have, paths in place of images

    def batches(self, opened: BinaryIO, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
        size = min(max(1, _BATCH_BYTES * self.rows // max(self.nbytes, 1)), _MAX_BATCH_ROWS)
        file = pq.ParquetFile(opened, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
        own = [find_column(name, file.schema_arrow.names, self.file.path) for name in columns]
        for rows in file.iter_batches(size, [self.number], list(dict.fromkeys(own)), use_threads=False):
            fields = [rows.schema.field(name).with_name(wanted) for name, wanted in zip(own, columns, strict=True)]
            yield pa.RecordBatch.from_arrays([rows[name] for name in own], schema=pa.schema(fields))

    def may_have_paths(self, column: str) -> bool:
        return bool(matching(column, self.with_paths))


class _ParquetTable(Table):
    def column(self, name: str) -> list[pa.Array]:
        with _opened(self.file.path) as (_, parquet):
            values = parquet.read([find_column(name, self.schema.names, self.file.path)], use_threads=False).column(0)
            if len(values) != self.rows:
                raise ValueError(f"it has {len(values):,} ids for {self.rows:,} rows")
            values.validate(full=True)
            return list(values.chunks)


def _open(listing: FileListing, spec: "JobSpec", model_inputs: Sequence[str]) -> Source:
    from clserve.jobs.sources.tables.source import open_tables  # too heavy for a read task

    def inspect(name: str, columns: Sequence[str]) -> Table:
        return inspect_parquet(listing.folder / name, listing.stat_hashes[name], columns)

    source = open_tables(listing, spec, model_inputs, inspect)
    _check_any_is_readable(source.groups, source.reader.columns)
    return source


def inspect_parquet(path: StoragePath, stat_hash: int, columns: Sequence[str]) -> Table:
    with _opened(path) as (opened, parquet):
        file, schema, groups = TableFile.of(path, stat_hash), parquet.schema_arrow, list[RowGroup]()
        own = [found for name in columns for found in matching(name, schema.names)]
        sizes = group_rows(parquet)
        for number, (rows, chunks) in enumerate(zip(sizes, column_chunks(opened, parquet, own), strict=True)):
            # Repeated values take far less room in the file than when they are read.
            nbytes = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
            with_paths = tuple(each.name for each in schema if each.name in own and _may_have_paths(each, chunks))
            groups.append(_ParquetGroup(file, rows, nbytes, number, with_paths))
        return _ParquetTable(file, schema, [group for group in groups if group.rows])


def _may_have_paths(field: pa.Field, chunks: Sequence[pq.ColumnChunkMetaData]) -> bool:
    """The footer tells whether all of a column's Hugging Face images have their bytes, which spares reading them."""
    return content_of(field.type) == "strings" or any(
        not (chunk.is_stats_set and chunk.statistics.has_null_count and chunk.statistics.null_count == 0)
        for chunk in chunks
        if chunk.path_in_schema == f"{field.name}.bytes"
    )


@contextlib.contextmanager
def _opened(file: StoragePath) -> Iterator[tuple[BinaryIO, pq.ParquetFile]]:
    try:
        with file.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
            yield opened, parquet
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
        error = _unreadable(group.file.path, block)
    raise error


PARQUET = InputFormat("parquet", "a .parquet file", "Parquet files", [".parquet", ".pq"], _open, has_columns=True)
