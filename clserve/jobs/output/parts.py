"""The Parquet files of the output. Each says in its footer what its rows were computed from."""

import base64
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clserve.jobs.arrow import numbers
from clserve.jobs.places import Place

LEDGER = np.dtype([("stamp", "<u8"), ("checksum", "<u4")])  # an entry for each row
_JOB_KEY, _LEDGER_KEY = b"clserve.job", b"clserve.ledger"


class Contents(NamedTuple):
    job: str | None  # None for a file that no job wrote
    ids: pa.ChunkedArray
    ledger: np.ndarray


def encode_part(table: pa.Table, job: str, ledger: np.ndarray) -> memoryview:
    sink = pa.BufferOutputStream()
    # Dictionaries and statistics of a model's numbers cost time, and save nothing.
    options = {"use_dictionary": False, "write_statistics": ["id"], "write_page_checksum": True}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_JOB_KEY: job, _LEDGER_KEY: base64.b64encode(zlib.compress(ledger.tobytes()))})
    return memoryview(sink.getvalue())


def read_contents(part: Place) -> Contents:
    """Reads the ids and the footer, and none of the results."""
    with part.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
        notes = parquet.metadata.metadata or {}
        if _JOB_KEY not in notes:
            return Contents(None, None, np.empty(0, LEDGER))
        ledger = np.frombuffer(zlib.decompress(base64.b64decode(notes[_LEDGER_KEY])), LEDGER)
        return Contents(notes[_JOB_KEY].decode(), parquet.read(["id"], use_threads=False).column(0), ledger)


def encode_rows_of(part: Place, keep: np.ndarray) -> memoryview:
    """The part with only the rows for which `keep` is true."""
    job, _, ledger = read_contents(part)
    assert job is not None
    with part.open() as opened, pq.ParquetFile(opened, page_checksum_verification=True) as parquet:
        table = parquet.read().filter(numbers(keep))
    return encode_part(table.replace_schema_metadata(None), job, ledger[keep])
