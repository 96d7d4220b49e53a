"""Writes and reads the output's parts. Each footer has a ledger: the stat hash and checksum of each row's input."""

import base64
import io
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import numbers, texts
from clserve.jobs.storage.footers import column_chunks
from clserve.jobs.transforms.columns import ColumnEncoder
from clserve.jobs.transforms.image_files import ImageEncoder
from clserve.ops.batches import Batch

LEDGER = np.dtype([("stat_hash", "<u8"), ("checksum", "<u4")])
_JOB_KEY, _LEDGER_KEY, _FOOTER_KEY = b"clserve.job", b"clserve.ledger", b"clserve.footer"
_BLANK_CHECKSUM = b"crc32:--------"  # stands in the footer while its checksum is computed
_TAIL = 8  # bytes after the footer: its length, and "PAR1"


class PartIndex(NamedTuple):
    job: str | None  # None for a file that no job wrote
    ids: pa.ChunkedArray
    ledger: np.ndarray


def encode_part(table: pa.Table, job: str, ledger: np.ndarray) -> memoryview:
    sink = pa.BufferOutputStream()
    # For a model's outputs, dictionaries and statistics cost time, and save nothing.
    options = {"use_dictionary": False, "write_statistics": ["id"], "write_page_checksum": True}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        packed = base64.b64encode(zlib.compress(ledger.tobytes()))
        writer.add_key_value_metadata({_JOB_KEY: job, _LEDGER_KEY: packed, _FOOTER_KEY: _BLANK_CHECKSUM})
    content = bytearray(sink.getvalue())
    footer = content[-_TAIL - int.from_bytes(content[-_TAIL:][:4], "little") : -_TAIL]
    at = content.rindex(_BLANK_CHECKSUM)
    content[at : at + len(_BLANK_CHECKSUM)] = _footer_checksum(footer)
    return memoryview(content)


def _footer_checksum(footer: bytes | bytearray) -> bytes:
    return b"crc32:%08x" % zlib.crc32(footer)


def read_index(part: StoragePath) -> PartIndex:
    """Reads the ids and the footer, and none of the results."""
    with part.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
        notes = parquet.metadata.metadata or {}
        if _JOB_KEY not in notes and _LEDGER_KEY not in notes:
            return PartIndex(None, None, np.empty(0, LEDGER))
        if written := notes.get(_FOOTER_KEY):  # the first release wrote none
            opened.seek(-_TAIL - parquet.metadata.serialized_size, io.SEEK_END)
            if _footer_checksum(opened.read()[:-_TAIL].replace(written, _BLANK_CHECKSUM)) != written:
                raise ValueError("its footer does not match its checksum")
        if not {_JOB_KEY, _LEDGER_KEY} <= notes.keys() or "id" not in parquet.schema_arrow.names:
            raise ValueError("its footer is incomplete")
        list(column_chunks(opened, parquet, parquet.schema_arrow.names))
        try:
            ledger = np.frombuffer(zlib.decompress(base64.b64decode(notes[_LEDGER_KEY])), LEDGER)
        except zlib.error as error:
            raise ValueError(f"its ledger is damaged: {error}") from error
        ids = parquet.read(["id"], use_threads=False).column(0)
        if not len(ids) == len(ledger) == parquet.metadata.num_rows or ids.null_count:
            raise ValueError("its ids do not match its ledger")
        return PartIndex(notes[_JOB_KEY].decode(), ids, ledger)


def encode_rows_of(part: StoragePath, keep: np.ndarray) -> memoryview:
    """The part with only the rows for which `keep` is true."""
    job, _, ledger = read_index(part)
    assert job is not None
    with part.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
        table = parquet.read().filter(numbers(keep))
    return encode_part(table.replace_schema_metadata(None), job, ledger[keep])


class WriteTask(NamedTuple):
    staged: StoragePath  # where to write the part
    ids: list[pa.Array]  # of each batch
    ledger: np.ndarray


class PartWriter(NamedTuple):
    """The body of a write task: encodes results as a part, and stages it for the driver to commit."""

    folder: StoragePath
    job: str
    columns: ColumnEncoder
    images: ImageEncoder | None

    def __call__(self, task: WriteTask, results: Sequence[Batch]) -> None:
        batches = [self._batch(ids, result, task.staged) for ids, result in zip(task.ids, results, strict=True)]
        task.staged.write(encode_part(pa.Table.from_batches(batches), self.job, task.ledger))

    def _batch(self, ids: pa.Array, result: Batch, staged: StoragePath) -> pa.RecordBatch:
        named = result if isinstance(result, dict) else {self.columns.outputs[0]: result}
        rows = {name: named[name][: len(ids)] for name in self.columns.outputs}  # without the batch's padding
        if self.images:
            (pixels,) = rows.values()
            columns = {"image": self._write_images(self.images, ids, pixels, staged.parent / f"{staged.name}.image")}
        else:
            columns = self.columns.encode(rows)
        ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
        return pa.RecordBatch.from_arrays([ids, *columns.values()], ["id", *columns])

    def _write_images(self, encoder: ImageEncoder, ids: pa.Array, images: np.ndarray, scratch: StoragePath) -> pa.Array:
        """Returns their paths. They are written before the part, so that no row names a missing file."""
        paths = [encoder.path(input_id) for input_id in ids.to_pylist()]
        for path, image in zip(paths, images, strict=True):
            (self.folder / path).replace_with(encoder.encode(image), scratch)
        return texts(paths).cast(pa.string())
