"""One flipped bit in a Parquet footer never ends the process, and never gives a wrong row."""

import base64
import io
import random
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clserve
from clserve import InputError, JobSpec
from clserve.jobs.output.parts import LEDGER, encode_part
from clserve.jobs.planning.resuming import _index_or_error
from clserve.jobs.sources.listing import open_source
from clserve.jobs.storage import locate
from tests.jobs.samples import COPY

ROWS = np.random.default_rng(0).standard_normal((20, 3))
TABLE = pa.table({"id": range(100, 120), "x": ROWS.tolist()})


def encode(**options):
    pq.write_table(TABLE, file := io.BytesIO(), **options)
    return file.getvalue()


def flipped(content, at, mask):
    return content[:at] + bytes([content[at] ^ mask]) + content[at + 1 :]


def flips(content, count=400):
    footer = range(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), len(content))
    for bit in random.Random(0).sample(range(8 * len(footer)), count):
        yield flipped(content, footer[bit // 8], 1 << bit % 8)


@pytest.mark.parametrize("options", [{}, {"row_group_size": 10, "use_dictionary": False, "store_schema": False}])
@pytest.mark.parametrize("id_column", [None, "id"])
def test_an_input_is_refused_by_name_or_read_rightly(tmp_path, options, id_column):
    refused = 0
    for number, content in enumerate(flips(encode(**options))):
        (file := tmp_path / f"{number}.parquet").write_bytes(content)
        try:
            source = open_source(JobSpec(model="m", input=file, output="o", id_column=id_column), ["x"])
        except InputError as error:
            assert file.name in str(error)  # noqa: PT017  (it need not be raised)
            refused += 1
            continue
        assert source.ids.to_pylist() == (TABLE["id"].to_pylist() if id_column else list(range(20)))
        for found, right in zip(source.read_task(np.arange(20))(), ROWS, strict=True):
            assert file.name in str(found) if isinstance(found, Exception) else np.array_equal(found[0]["data"], right)
    assert 0 < refused < number


@pytest.mark.parametrize(
    ("before", "mask"),
    [(b"\x25\x02\x18\x07element", 2), (b"element\x15\x02", 2)],
    ids=["optional becomes required", "Snappy becomes uncompressed"],
)
def test_the_command_names_the_file_with_status_2(command, tmp_path, before, mask):
    content = encode()
    (tmp_path / "t.parquet").write_bytes(flipped(content, content.index(before) + before.index(b"\x02"), mask))
    clserve.save(COPY, tmp_path / "m.json")
    ended = command("m.json", "t.parquet", "out")
    assert ended.exit_code == 2
    assert "t.parquet cannot be read as Parquet" in ended.stderr


def test_a_part_is_found_damaged_unless_it_reads_as_it_did(tmp_path):
    ledger, file = np.arange(20).astype(LEDGER), tmp_path / "part-0.parquet"
    for content in flips(bytes(encode_part(TABLE, "job", ledger))):
        file.write_bytes(content)
        if not isinstance(found := _index_or_error(locate(str(file))), Exception) and found.job:
            assert (found.job, found.ledger.tolist()) == ("job", ledger.tolist())
            assert pq.ParquetFile(file).read().equals(TABLE)


def test_a_part_without_a_footer_checksum_never_gives_wrong_ids(tmp_path):
    ledger, file = np.arange(20).astype(LEDGER), tmp_path / "part-0.parquet"
    with pq.ParquetWriter(file, TABLE.schema, use_dictionary=False, write_page_checksum=True) as writer:
        writer.write_table(TABLE)
        writer.add_key_value_metadata({"clserve.job": "job", "clserve.ledger": base64.b64encode(zlib.compress(ledger))})
    assert _index_or_error(locate(str(file))).job == "job"
    for content in flips(file.read_bytes()):
        file.write_bytes(content)
        if not isinstance(found := _index_or_error(locate(str(file))), Exception) and found.job == "job":
            assert (found.ids.to_pylist(), found.ledger.tolist()) == (TABLE["id"].to_pylist(), ledger.tolist())
