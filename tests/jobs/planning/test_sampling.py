"""Models that do not take every batch size, and rows that a model refuses."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve import InputError
from tests.jobs.samples import assert_results, chw, failures, photos, results, saved, write
from tests.support.text import parse

X = np.arange(10, dtype=np.float32).reshape(5, 2)
NUMBERS = {"two": [2], "one_row": [1, -1], "pair": [1, 2], "flat": [2], "zero": [0]}


@pytest.fixture
def job(run, tmp_path):
    def start(rows, body, **fields):
        model = saved(parse(f"(float[{rows},2] x) => (float[] y) {{{body}}}", **NUMBERS), tmp_path / "m.onnx")
        return run(model, write(tmp_path, {"x.npy": X}) / "x.npy", **fields)

    return start


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("last", ["Identity", "Flatten"])
def test_a_squeeze_without_axes_meets_a_batch_of_one(job, out, last, batch_size):
    assert job("N", f"u = Unsqueeze(x, two) s = Squeeze(u) y = {last}(s)", batch_size=batch_size).failed == 0
    assert_results(results(out, "y"), dict(enumerate(X)))


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("rows", "body"),
    [
        ("N", "y = Reshape(x, one_row)"),
        ("N", "y = Reshape(x, pair)"),
        ("N", "y = Reshape(x, flat)"),
        ("N", "y = ReduceSum(x, zero)"),
        (1, "y = Squeeze(x)"),
    ],
)
def test_a_model_that_works_one_row_at_a_time(job, out, rows, body, batch_size):
    assert job(rows, body, batch_size=batch_size).failed == 0
    assert_results(results(out, "y"), dict(enumerate(X)))


def test_an_image_without_a_batch_axis_keeps_its_order_of_axes(run, out, tmp_path):
    model = saved(parse("(uint8[1,3,H,W] x) => (uint8[] y) {y = Squeeze(x)}"), tmp_path / "m.onnx")
    run(model, write(tmp_path / "in", photos(3)))
    assert_results(results(out, "y"), chw(photos(3)))


def test_larger_batches_are_refused_for_such_a_model(job):
    with pytest.raises(InputError, match="batches of exactly 1"):
        job("N", "y = Reshape(x, one_row)", batch_size=4)


def test_an_axis_that_is_as_long_as_the_batch_is_not_taken_for_it(job):
    with pytest.raises(InputError, match=r"shape \(2, 3\) for a batch of 3"):
        job("N", "y = Transpose(x)")


def test_a_token_id_past_the_table_fails_its_row_alone(run, out, tmp_path):
    model = saved(parse("(int64[N,2] ids) => (float[] y) {y = Gather(table, ids)}", table=X[:, 0]), tmp_path / "m.onnx")
    ids = [[row % 5, 5 if row in (3, 17) else 0] for row in range(20)]
    pq.write_table(pa.table({"ids": ids}), tmp_path / "in.parquet")
    assert run(model, tmp_path / "in.parquet").failed == 2
    assert_results(results(out, "y"), {row: X[ids[row], 0] for row in range(20) if row not in (3, 17)})
    assert all("index 5 for an axis of 5" in why for why in failures(out).values())


def test_doubles_that_an_integer_depends_on_are_read_whole(run, out, tmp_path):
    model = saved(parse("(double[N,1] x) => (int64[] y) {y = Cast<to=7>(x)}"), tmp_path / "m.onnx")
    run(model, write(tmp_path, {"x.npy": np.float64([[2**40 + 1]])}) / "x.npy")
    assert results(out, "y") == {0: [2**40 + 1]}
