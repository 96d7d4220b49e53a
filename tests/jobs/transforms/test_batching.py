"""The body of a read task."""

import zlib

import numpy as np
import pytest

from clserve.jobs.sources.source import Record, checksum
from clserve.jobs.transforms.batching import BatchReader, ReadRequest, ShapeBatcher
from clserve.jobs.transforms.decoding import ArrayDecoder

ROWS = np.arange(64, dtype=np.float32).reshape(-1, 1, 1, 1)


@pytest.mark.parametrize(("rows", "padded"), [(1, [0, 0]), (3, [0, 1, 2])])
def test_a_batch_is_padded_to_the_fewest_rows_that_the_model_takes(rows, padded):
    reader = BatchReader(ArrayDecoder({"": None}, one_shape=True), ShapeBatcher(True, 1 << 20, min_rows=2), [])
    report, (batch,) = reader(ReadRequest(lambda: (Record({"data": row}) for row in ROWS[:rows]), 1))
    assert (report.count, batch.ravel().tolist()) == (rows, padded)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">f8"])
@pytest.mark.parametrize("index", [..., (0, 0, ...), np.s_[:0], np.s_[0, ::2], np.s_[::-1]])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_arrays_checksum_covers_its_dtype_shape_and_bytes_in_c_order(dtype, index, order):
    row = np.arange(12).reshape(3, 4).astype(dtype, order)[index]
    assert checksum(Record({"data": row})) == zlib.crc32(f"{row.dtype.str}{row.shape}".encode() + row.tobytes())
