"""`_verified`: the checksums of inputs that got a new stamp after their results were written, and were read again."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clserve.jobs.arrow import numbers
from clserve.jobs.footers import PARQUET_ERRORS
from clserve.jobs.output import VERIFIED
from clserve.jobs.output.lease import Lease
from clserve.jobs.places import Place
from clserve.jobs.sources.source import Source


def find_verified(folder: Place, source: Source, inputs: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """For each input, whether it is known to have that checksum under its present stamp."""
    file, known = folder / VERIFIED, np.zeros(len(inputs), bool)
    if not len(inputs) or file.kind() != "file":
        return known
    content = pa.BufferReader(file.read())
    try:
        table = pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
        found = pc.index_in(source.ids_of(inputs), value_set=table["id"].cast(source.ids.type).combine_chunks())
        stamps, sums = (table[name].take(found).fill_null(0).to_numpy() for name in ("stamp", "checksum"))
        return np.asarray((stamps != 0) & (stamps == source.stamps[inputs]) & (sums == checksums))
    except (*PARQUET_ERRORS, KeyError):  # it only saves time
        return known


def save_verified(folder: Place, lease: Lease, source: Source, inputs: np.ndarray, checksums: np.ndarray) -> None:
    columns = [source.ids_of(inputs), numbers(source.stamps[inputs]), numbers(checksums)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_arrays(columns, ["id", "stamp", "checksum"]), sink, write_page_checksum=True)
    lease.publish(folder / VERIFIED, memoryview(sink.getvalue()))
