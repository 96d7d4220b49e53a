"""Opens Parquet files whose footer, which has no checksum, may be damaged."""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

# What Arrow raises for damage. A name that is not UTF-8 is a ValueError.
PARQUET_ERRORS = (pa.ArrowException, OSError, ValueError)
# How a page's header starts, in Thrift's compact encoding: its type, its size, and its size when compressed.
_PAGE_SIZES = re.compile(rb"\x15.\x15([\x80-\xff]*.)\x15([\x80-\xff]*.)", re.DOTALL)


def group_rows(parquet: pq.ParquetFile) -> list[int]:
    rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
    if min(rows, default=0) < 0 or parquet.metadata.num_rows not in (0, sum(rows)):  # some writers leave it at 0
        raise ValueError(f"its footer counts {parquet.metadata.num_rows:,} rows, but {sum(rows):,} in the row groups")
    return rows


def column_chunks(
    opened: BinaryIO, parquet: pq.ParquetFile, columns: Sequence[str]
) -> Iterator[list[pq.ColumnChunkMetaData]]:
    """Yields the checked metadata of `columns` for each row group, without reading an intact file's pages.

    `RowGroupMetaData.column` aborts the process on a damaged entry. A reader raises instead, so one runs first.
    """
    leaves = [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    empty = _NoPages(opened.seek(0, io.SEEK_END))
    checker = pq.ParquetFile(empty, metadata=parquet.metadata, buffer_size=1, pre_buffer=False)
    for group, rows in enumerate(group_rows(parquet)):
        if not rows:
            yield []
            continue
        with contextlib.suppress(_ReachedPages):
            next(checker.reader.iter_batches(1, [group], leaves, use_threads=False), None)
        chunks = [parquet.metadata.row_group(group).column(leaf) for leaf in leaves]
        for leaf, chunk in zip(leaves, chunks, strict=True):
            column = parquet.schema.column(leaf)
            is_counted = chunk.num_values >= rows if column.max_repetition_level else chunk.num_values == rows
            if chunk.physical_type != column.physical_type or not is_counted or _lost_its_codec(opened, chunk):
                raise ValueError(f"its footer contradicts itself on the column {column.path!r}")
        yield chunks


def _lost_its_codec(opened: BinaryIO, chunk: pq.ColumnChunkMetaData) -> bool:
    """One bit tells Snappy from no compression, and Arrow would take the compressed bytes for values."""
    if chunk.compression != "UNCOMPRESSED" or chunk.total_compressed_size == chunk.total_uncompressed_size:
        return False
    opened.seek(chunk.dictionary_page_offset or chunk.data_page_offset)  # writers disagree on those totals
    sizes = _PAGE_SIZES.match(opened.read(32))
    return sizes is not None and sizes[1] != sizes[2]


class _ReachedPages(Exception):
    pass


class _NoPages(io.RawIOBase):
    """A file of some size that cannot be read."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        raise _ReachedPages
