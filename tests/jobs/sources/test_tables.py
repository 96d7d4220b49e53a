"""Inputs that are the rows of a large file: which columns are read, how often, and what may happen to the file."""

import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve import InputError
from clserve.jobs.storage import LocalPath
from tests.jobs.samples import COPY, assert_results, encoded, failures, pixels, results, saved
from tests.jobs.sources.records import next_change_time, opened, read
from tests.support.text import parse

ROWS = np.arange(24, dtype=np.float32).reshape(6, 1, 2, 2)


def save(file, rows):
    if file.suffix == ".npy":
        np.save(file, rows)
    else:
        table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(rows)})
        pq.write_table(table, file, compression="none", use_dictionary=False, write_statistics=False)
    return file


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.chmod(0o444),
        lambda file: os.chown(file, os.getuid(), -1),
        lambda file: os.link(file, f"{file}2"),
    ],
    ids=["chmod", "chown", "link"],
)
def test_new_permissions_owners_and_links_do_not_fail_a_tables_rows(tmp_path, name, change):
    source = opened(file := save(tmp_path / name, ROWS))
    next_change_time(file)
    change(file)
    np.testing.assert_array_equal(read(source), ROWS)


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
def test_a_rewrite_in_place_is_caught_though_it_keeps_the_size_and_time(tmp_path, name):
    source = opened(file := save(tmp_path / name, ROWS))
    before = file.stat()
    next_change_time(file)
    os.utime(save(file, -ROWS), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_ino, file.stat().st_size) == (before.st_ino, before.st_size)
    assert ["changed or went away" in str(row) for row in read(source)] == [True] * len(ROWS)


@pytest.mark.parametrize(
    ("given", "columns"),
    [
        ("a,c,b", "abc"),
        ("c,x,y", "xyc"),
        ("x,a,y", "axy"),
        ("x,y,z", "xyz"),
        ("c,x,c", "cxc"),
        ("b,b,x", "bbx"),
        ("c,c,x", "cxc"),
    ],
)
def test_a_column_that_is_named_as_an_input_goes_to_it(tmp_path, given, columns):
    pq.write_table(pa.table({name: [[ord(name)]] for name in "abcxyz"}), tmp_path / "t.parquet")
    (row,) = read(opened(tmp_path / "t.parquet", "abc", input_column=given))
    assert {name: chr(value[0]) for name, value in row.items()} == dict(zip("abc", columns, strict=True))


def test_an_output_whose_columns_went_to_the_wrong_inputs_is_not_added_to(run, tmp_path, out):
    model = saved(parse("(float[N, 1] a, float[N, 1] b) => (float[N, 1] y) { y = Sub(a, b) }"), tmp_path / "m.onnx")
    pq.write_table(pa.table({"a": [[5.0]], "b": [[1.0]]}), tmp_path / "t.parquet")
    run(model, tmp_path / "t.parquet", input_column="b,a")
    assert results(out, "y") == {0: [4]}
    assert run(model, tmp_path / "t.parquet", input_column="a,b").already_done == 1
    manifest = json.loads((out / "_job.json").read_text())
    manifest["settings"]["input_column"] = ["b", "a"]  # as the first release wrote it, with b - a for results
    (out / "_job.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"input_column was \['b', 'a'\], and is \['a', 'b'\]"):
        run(model, tmp_path / "t.parquet", input_column="b,a")


@pytest.fixture
def bytes_read(tmp_path, monkeypatch):
    """From t.parquet, by all processes."""
    log = tmp_path / "reads"

    class CountingFile(io.FileIO):
        def read(self, size=-1):
            content = super().read(size)
            with log.open("a") as lines:
                lines.write(f"{len(content)}\n")
            return content

    class CountingPath(LocalPath):  # defined here, so that it is sent to the tasks whole
        def open(self):
            return CountingFile(self.path) if self.name == "t.parquet" else super().open()

    monkeypatch.setattr("clserve.jobs.storage.LocalPath", CountingPath)
    return lambda: sum(map(int, log.read_text().split()))


@pytest.mark.parametrize("damaged", [False, True])
def test_one_large_row_group_is_read_about_once(run, tmp_path, out, bytes_read, monkeypatch, damaged):
    monkeypatch.setattr("clserve.jobs.transforms.batching._MAX_SHAPES", 2)  # so that each read leaves some of its rows
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    images, padding = (
        [pixels(n, 2, 2 + n % 4 // 3 + n % 8 // 7) for n in range(160)],
        np.random.default_rng(0).bytes(300_000),
    )
    file, table = tmp_path / "t.parquet", pa.table({"image": [encoded(image) + padding for image in images]})
    pq.write_table(table, file, write_batch_size=1, use_dictionary=False, write_page_checksum=True)
    size = file.stat().st_size
    if damaged:
        with file.open("r+b") as content:
            content.seek(size * 6 // 10)
            content.write(bytes(100))
    run(COPY, file, batch_size=16, readers=4)
    found = results(out)
    assert_results(found, {n: images[n].transpose(2, 0, 1) for n in range(len(found))})
    assert sorted(failures(out)) == list(range(len(found), 160))
    assert 80 <= len(found) <= 96 if damaged else len(found) == 160
    assert bytes_read() < 1.5 * size
