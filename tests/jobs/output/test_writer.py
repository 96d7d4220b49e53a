"""Kept columns and fixed-size lists."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clserve
from clserve import InputError
from tests.jobs.samples import COPY, classifier, encoded, photos, pixels, results, write
from tests.jobs.texts import table

FLOAT = pa.float32()
KEPT = {
    "small": pa.array([1, None, 3], pa.int8()),
    "large": pa.array(["007", "", None], pa.large_string()),
    "when": pa.array([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], pa.timestamp("ns", "Europe/Oslo")),
    "price": pa.array([decimal.Decimal("1.50")] * 3),
    "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
    "tags": pa.array([[{"k": 1}], [], None]),
}


def images(count=3):
    return [encoded(pixels(n, 4 + n % 2, 6 + n % 2)) for n in range(count)]


@pytest.mark.parametrize("postprocess", [None, lambda outputs, row: {"output": row["small"]}])
def test_kept_columns_keep_their_types_and_their_rows(run, tmp_path, out, postprocess):
    source = table(tmp_path / "t.parquet", image=images(), **KEPT)
    run(COPY, source, input_column="image", keep_columns=[*KEPT, "height", "width"], postprocess=postprocess)
    found = pq.read_table(out).sort_by("id")
    assert found.column_names == ["id", *KEPT, "height", "width", "output"]
    for name, column in KEPT.items():
        assert (found[name].type, found[name].to_pylist()) == (column.type, column.to_pylist())
    assert (found["height"].to_pylist(), found["width"].to_pylist()) == ([4, 5, 4], [6, 7, 6])
    assert not postprocess or found["output"].to_pylist() == [1, None, 3]


def test_the_kept_size_is_the_one_before_resizing(run, tmp_path, out):
    run(COPY, write(tmp_path / "in", photos(1)), resize=4, keep_columns="width,height", images="png")
    assert pq.read_table(out).to_pylist() == [
        {"id": "0000.png", "width": 10, "height": 8, "image": "_images/0000.png.png"}
    ]


def test_a_tables_own_width_is_kept_but_a_postprocessor_gets_the_images(run, tmp_path, out):
    source = table(tmp_path / "t.parquet", image=images(1), width=["wide"])
    run(COPY, source, keep_columns="width", postprocess=lambda outputs, row: {"seen": row["width"]})
    assert pq.read_table(out).to_pylist() == [{"id": 0, "width": "wide", "seen": 6}]


def test_a_changed_kept_value_is_a_changed_input(run, tmp_path, out):
    run(COPY, table(tmp_path / "t.parquet", image=images(2), n=[1, 2]), keep_columns="n")
    source = table(tmp_path / "t.parquet", image=images(2), n=[1, 30])
    with pytest.raises(InputError, match="1 of the inputs changed"):
        run(COPY, source, keep_columns="n")
    run(COPY, source, keep_columns="n", redo_changed=True)
    assert results(out, "n") == {0: 1, 1: 30}


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ("output", "two columns named 'output'"),
        ("id", "--id-column id"),
        ("width", "is not images"),
        ("y", "column 'y'"),
    ],
)
def test_a_column_that_cannot_be_kept(run, tmp_path, kept, message):
    source = table(tmp_path / "t.parquet", x=np.ones((1, 1, 1, 1)).tolist(), output=[1], id=[5])
    with pytest.raises(InputError, match=message):
        run(COPY, source, input_column="x", keep_columns=kept)


@pytest.mark.parametrize(
    ("shape", "features"),
    [
        ("N, 3, H, W", pa.list_(pa.list_(pa.list_(FLOAT)), 4)),
        ("N, 3, 8, W", pa.list_(pa.list_(pa.list_(FLOAT), 8), 4)),
        ("N, 3, 8, 10", pa.list_(pa.list_(pa.list_(FLOAT, 10), 8), 4)),
    ],
)
def test_only_the_axes_that_the_model_fixes_get_a_fixed_size(run, tmp_path, out, shape, features):
    model, folder = clserve.load(classifier(shape)), write(tmp_path / "in", photos(3))
    run(model, folder, fixed_size=True)
    run(model, folder, output=tmp_path / "plain")
    assert pq.read_table(out).schema.types[1:] == [pa.list_(FLOAT, 4), features]
    assert results(out, "features") == results(tmp_path / "plain", "features")
    with pytest.raises(InputError, match="fixed_size was"):
        run(model, folder)


def test_the_top_classes_have_a_fixed_size_too(run, tmp_path, out):
    run(clserve.load(classifier()), write(tmp_path / "in", photos(3)), outputs="logits", top_k=2, fixed_size=True)
    assert pq.read_table(out).schema.types[1:] == [pa.list_(pa.int32(), 2), pa.list_(FLOAT, 2)]
