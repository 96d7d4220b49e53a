"""The columns that a postprocessor's values become, which are the same in every part."""

import datetime
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clserve.errors import WriteError
from clserve.jobs.transforms.postprocessing import postprocess
from tests.jobs.samples import COPY, failures, photos, results, write


def columns_of(*returned, schema=None):
    def function(outputs, row):
        return returned[row["id"]]

    function.schema = schema
    return postprocess(function, [({}, {"id": n}) for n in range(len(returned))], ["id"], None)


def in_turn(*values):
    return lambda outputs, row: {"x": values[int(row["id"][:4])]}


def types(out):
    return [pq.read_schema(part).field("x").type for part in out.glob("part-*")]


@pytest.fixture
def a_part_for_each_batch(monkeypatch):
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._PART_ROWS", 1)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([np.float16(1), np.float32(2)], pa.float32()),
        ([1, None, 2.5], pa.float64()),
        ([np.str_("a"), "b"], pa.string()),
        ([[], ["a"]], pa.list_(pa.string())),
        ([np.zeros((0, 4), np.float32), np.ones((2, 4), np.float32)], pa.list_(pa.list_(pa.float32()))),
        ([np.array([True, False])], pa.list_(pa.bool_())),
        ([[{"b": 1, "a": None}], [{"a": "x", "b": 2}]], pa.list_(pa.struct({"a": pa.string(), "b": pa.int64()}))),
        ([datetime.date(2020, 1, 2)], pa.date32()),
    ],
)
def test_values_give_a_type_that_holds_them_all(values, dtype):
    columns, failed = columns_of(*({"x": value} for value in values))
    assert (columns["x"].type, failed) == (dtype, {})
    assert columns["x"].to_pylist() == [value.tolist() if hasattr(value, "tolist") else value for value in values]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (None, "must return a dict of columns"),
        ({"x": "a"}, "gave string for 'x', but that column of the output is int64"),
        ({"y": 1}, "gave the columns ['y'], but the output has ['x']"),
        ({"x": 1, "id": 2}, "'id', which the output has already"),
        ({"x": object()}, "cannot be stored"),
        ({"x": {}}, "cannot hold an empty dict"),
    ],
)
def test_an_odd_row_fails_alone_even_if_it_is_the_first(odd, message):
    columns, failed = columns_of(odd, {"x": 1}, {"x": 2})
    assert columns["x"].to_pylist() == [1, 2]
    assert message in failed[0]


def test_a_declared_schema_gives_the_types_and_cuts_nothing_off():
    schema = pa.schema({"n": pa.int8(), "v": pa.list_(pa.float32(), 2)})
    columns, failed = columns_of(*({"v": np.ones(2), "n": n} for n in (1, 1.5, 300)), schema=schema)
    assert (columns.schema, columns.to_pylist(), list(failed)) == (schema, [{"n": 1, "v": [1, 1]}], [1, 2])


def test_earlier_parts_are_widened_within_a_run_and_by_a_later_one(run, tmp_path, out, a_part_for_each_batch):
    hook = in_turn(None, [], [1], [2.5], "a")
    for count, dtype in ((3, pa.int64()), (5, pa.float64())):
        run(COPY, write(tmp_path / "in", photos(count)), postprocess=hook, batch_size=1, readers=1)
        assert types(out) == [pa.list_(dtype)] * min(count, 4)
    assert results(out, "x") == {"0000.png": None, "0001.png": [], "0002.png": [1], "0003.png": [2.5]}
    assert failures(out).keys() == {"0004.png"}


def test_a_widening_that_was_cut_short_is_finished(run, tmp_path, out, a_part_for_each_batch, monkeypatch):
    def fail(*_):
        raise PermissionError("no")

    fields = {"postprocess": in_turn(1, 2.5), "batch_size": 1, "readers": 1}
    with monkeypatch.context() as patch:
        patch.setattr("clserve.jobs.execution.write_stage.widen_part", fail)
        with pytest.raises(WriteError):
            run(COPY, write(tmp_path / "in", photos(2)), **fields)
    assert set(types(out)) == {pa.int64(), pa.float64()}
    assert run(COPY, tmp_path / "in", **fields).already_done == 2
    assert types(out) == [pa.float64()] * 2


def test_a_slow_hook_gets_small_parts(run, tmp_path, out, monkeypatch):
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._FIRST_HOOKED_ROWS", 2)
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._HOOK_SECONDS", 0.02)
    run(COPY, write(tmp_path / "in", photos(8)), postprocess=lambda *_: {"x": time.sleep(0.01)}, batch_size=1)
    assert len(results(out, "x")) == 8
    assert max(pq.read_metadata(part).num_rows for part in out.glob("part-*")) <= 2
