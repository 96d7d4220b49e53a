"""Turns blocks of a table's rows into records."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.sources.source import Prefetched, ReadTask, Record, Records, checksum_of, consecutive
from clserve.jobs.sources.tables.image_paths import ImagePaths
from clserve.jobs.sources.tables.row_groups import RowBlock, Rows, Runs, read_blocks
from clserve.jobs.sources.tables.values import comparable_values, hook_values, model_values
from clserve.jobs.storage import StoragePath, reason


class RecordReader(NamedTuple):
    fields: dict[str, str]  # the column for each of a record's fields
    kept: pa.Schema | None
    is_for_hook: bool
    paths: ImagePaths | None  # if some images are given by their paths

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.fields.values(), *(self.kept.names if self.kept else ())]))

    def read(self, runs: Runs) -> Records:
        return self.records(read_blocks(self.columns, runs))

    def records(self, blocks: Iterable[RowBlock]) -> Records:
        for block in blocks:
            if isinstance(block, Exception):
                yield block
            elif self.paths:
                yield from self.paths.with_images(self._records(block.batch), block.folder)
            else:
                yield from self._records(block.batch)

    def _records(self, batch: pa.RecordBatch) -> Iterator[Record | Exception]:
        convert = hook_values if self.is_for_hook else model_values
        rows = zip(*(convert(batch[name], batch.schema.field(name)) for name in self.fields.values()), strict=True)
        try:
            kept = _kept_rows(batch, self.kept) if self.kept else itertools.repeat((None, 0))
        except pa.ArrowException as error:
            yield from [InputError(f"its kept columns do not fit the other files' types: {reason(error)}")] * len(batch)
            return
        for values, (row, crc) in zip(rows, kept, strict=False):
            for value in values:
                if isinstance(value, Exception):
                    yield value.with_traceback(None)
                    break
            else:
                yield Record(dict(zip(self.fields, values, strict=False)), row, crc)


def _kept_rows(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[tuple[pa.RecordBatch, int]]:
    pairs = [(batch[field.name], field.type) for field in schema]
    columns = [column if column.type == dtype else column.cast(dtype) for column, dtype in pairs]
    kept = pa.RecordBatch.from_arrays(columns, schema=schema)
    checksums = map(checksum_of, zip(*map(comparable_values, columns, schema), strict=True))
    return zip(map(kept.slice, range(len(kept)), itertools.repeat(1)), checksums, strict=True)


@dataclass(frozen=True, eq=False)
class PrefetchedRows(Prefetched):
    reader: RecordReader
    blocks: list[RowBlock]

    @classmethod
    def take(cls, reader: RecordReader, inputs: np.ndarray, blocks: Iterable[RowBlock], max_bytes: int) -> Self:
        taken, count, nbytes = list[RowBlock](), 0, 0
        for block in filter(_length, blocks):
            taken.append(block)
            count += _length(block)
            nbytes += 0 if isinstance(block, Exception) else block.batch.nbytes
            if nbytes > max_bytes:
                break
        return cls(inputs[:count], nbytes, reader, taken)

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        wanted, start, sent = np.isin(self.inputs, inputs), 0, list[_Serialized | Exception]()
        for block in self.blocks:
            for first, count in consecutive(np.flatnonzero(wanted[start : start + _length(block)])):
                sent.append(block if isinstance(block, Exception) else _Serialized.of(block, first, count))
            start += _length(block)
        return functools.partial(_read_serialized, self.reader, sent)


def _length(block: RowBlock) -> int:
    return 1 if isinstance(block, Exception) else len(block.batch)


class _Serialized(NamedTuple):
    """Pickle would copy the whole of the buffers that the rows are a slice of."""

    stream: bytes
    folder: StoragePath

    @classmethod
    def of(cls, rows: Rows, first: int, count: int) -> Self:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.batch.schema) as writer:
            writer.write_batch(rows.batch.slice(first, count))
        return cls(bytes(sink.getvalue()), rows.folder)

    def rows(self) -> Rows:
        return Rows(pa.ipc.open_stream(self.stream).read_next_batch(), self.folder)


def _read_serialized(reader: RecordReader, sent: list[_Serialized | Exception]) -> Records:
    return reader.records(one if isinstance(one, Exception) else one.rows() for one in sent)
