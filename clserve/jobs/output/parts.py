"""Writes and reads the output's parts. Each footer has a ledger: the stat hash and checksum of each row's input."""

import base64
import io
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import numbers
from clserve.jobs.storage.footers import column_chunks

LEDGER = np.dtype([("stat_hash", "<u8"), ("checksum", "<u4")])
_JOB_KEY, _LEDGER_KEY, _FOOTER_KEY = b"clserve.job", b"clserve.ledger", b"clserve.footer"
_BLANK_CHECKSUM = b"crc32:--------"  # stands in the footer while its checksum is computed
_TAIL = 8  # bytes after the footer: its length, and "PAR1"


class PartIndex(NamedTuple):
    job: str | None  # None for a file that no job wrote
    ids: pa.ChunkedArray
    ledger: np.ndarray
    schema: pa.Schema | None = None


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
        return PartIndex(notes[_JOB_KEY].decode(), ids, ledger, parquet.schema_arrow)


def read_part(part: StoragePath) -> tuple[pa.Table, str, np.ndarray]:
    """The arguments from which `encode_part` would make it again."""
    job, _, ledger, _ = read_index(part)
    assert job is not None
    with part.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
        return parquet.read().replace_schema_metadata(None), job, ledger


def encode_rows_of(part: StoragePath, keep: np.ndarray) -> memoryview:
    """The part with only the rows for which `keep` is true."""
    table, job, ledger = read_part(part)
    return encode_part(table.filter(numbers(keep)), job, ledger[keep])
