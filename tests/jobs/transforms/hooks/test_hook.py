"""What `--preprocess` and `--postprocess` are given, and what becomes of what they return or raise."""

import io
import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import clserve
from clserve import Error, InputError
from tests.jobs.samples import COPY, assert_results, chw, encoded, failures, photos, pixels, results, write
from tests.jobs.texts import table
from tests.support.text import parse

ADD = "(float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", photos(5))


def opened(row):
    return Image.open(io.BytesIO(row["data"]))


def as_array(row):
    return np.asarray(opened(row)).transpose(2, 0, 1)


def test_an_array_goes_to_the_model_as_it_is(run, folder, out):
    run(COPY, folder, preprocess=lambda row: as_array(row)[:, : 1 + int(row["id"][:4])])
    assert_results(results(out), {name: x[:, : 1 + int(name[:4])] for name, x in chw(photos(5)).items()})


def test_a_pillow_image_goes_on_through_the_other_steps(run, folder, out):
    run(COPY, folder, preprocess=lambda row: opened(row).transpose(Image.Transpose.FLIP_LEFT_RIGHT), crop=4)
    assert_results(results(out), chw({name: x[2:6, ::-1][:, 3:7] for name, x in photos(5).items()}))


def test_a_tables_columns_become_a_dict_of_inputs(run, tmp_path, out):
    def inputs(row):
        return {"b": [row["id"], row["n"]], "a": np.array(row["pair"].split(), float)}

    source = table(tmp_path / "t.parquet", pair=["1 2", "3 4", "5"], n=[10.0, 20.0, 30.0])
    run(clserve.load(parse(ADD)), source, preprocess=inputs)
    assert results(out, "y") == {0: [1, 12], 1: [4, 24]}
    assert "cannot take a row of" in failures(out)[2]


def test_a_hook_may_use_its_array_again(run, folder, out):
    buffer = np.zeros((3, 8, 10), np.uint8)

    def fill(row):
        buffer[:] = as_array(row)
        return buffer

    run(COPY, folder, preprocess=fill)
    assert_results(results(out), chw(photos(5)))


@pytest.mark.parametrize("preprocess", [None, as_array])
def test_postprocess_gets_a_rows_arrays_and_its_upright_size(run, tmp_path, out, preprocess):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    folder = write(tmp_path / "in", {"a.png": pixels(0), "b.jpg": encoded(pixels(1), "JPEG", exif=exif)})

    def columns(outputs, row):
        return {"keys": [*outputs, *row], "size": [row["width"], row["height"]], "corner": outputs["output"][:, 0, 0]}

    run(COPY, folder, preprocess=preprocess, postprocess=columns)
    assert pq.read_table(out).column_names == ["id", "keys", "size", "corner"]
    assert results(out, "keys")["a.png"] == ["output", "id", "width", "height"]
    assert results(out, "size") == {"a.png": [10, 8], "b.jpg": [8, 10]}
    assert results(out, "corner")["a.png"] == pixels(0)[0, 0].tolist()


def test_a_file_that_only_the_hook_can_read_has_no_size(run, tmp_path, out):
    def preprocess(row):
        return np.frombuffer(row["data"], np.uint8).reshape(1, 1, -1)

    folder = write(tmp_path / "in", {"raw.png": b"abc"})
    run(COPY, folder, preprocess=preprocess, postprocess=lambda y, row: {"h": row["height"], **y}, keep_columns="width")
    assert pq.read_table(out).to_pylist() == [{"id": "raw.png", "width": None, "h": None, "output": [[[97, 98, 99]]]}]


def test_a_row_for_which_a_hook_raises_fails_alone_and_is_tried_again(run, folder, tmp_path, out):
    fixed = tmp_path / "fixed"

    def preprocess(row):
        if row["id"] == "0000.png" and not fixed.exists():
            raise KeyError("caption")
        return as_array(row)

    def postprocess(outputs, row):
        if row["id"] == "0003.png" and not fixed.exists():
            sys.exit("no")
        return outputs

    summary = run(COPY, folder, preprocess=preprocess, postprocess=postprocess)
    assert (summary.done, summary.failed) == (3, 2)
    assert failures(out)["0000.png"].startswith("--preprocess raised KeyError: 'caption' (test_hook.py, line ")
    assert failures(out)["0003.png"].startswith("--postprocess raised SystemExit: no")
    fixed.touch()
    assert run(COPY, folder, preprocess=preprocess, postprocess=postprocess).done == 2
    assert_results(results(out), chw(photos(5)))
    assert failures(out) == {}


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "must return an array of numbers"), ("a", "gave text, but arrays"), ({"a": 1, "b": 2}, "has one input")],
)
def test_a_row_for_which_preprocess_returns_something_else_fails_alone(run, folder, out, value, message):
    assert run(COPY, folder, preprocess=lambda row: value if row["id"] == "0002.png" else as_array(row)).done == 4
    assert message in failures(out)["0002.png"]


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"preprocess": lambda row: 1 / 0}, Error, "none of the 5 inputs.*ZeroDivisionError"),
        ({"postprocess": lambda outputs, row: 1 / 0}, Error, "all of them.*ZeroDivisionError"),
        ({"preprocess": lambda a, b: a}, InputError, r"takes a function of \(row\)"),
        ({"postprocess": lambda a: a}, InputError, r"takes a function of \(outputs, row\)"),
        ({"preprocess": as_array, "resize": 4}, InputError, "are for images, but --preprocess gives arrays"),
        ({"preprocess": lambda row: "a"}, InputError, "Give --tokenizer"),
    ],
)
def test_a_hook_that_can_never_work_stops_the_job(run, folder, fields, kind, message):
    with pytest.raises(kind, match=message):
        run(COPY, folder, **fields)


def test_what_a_hook_prints_stays_out_of_the_commands_json(backend, command, folder, tmp_path):
    clserve.save(COPY, tmp_path / "copy.yaml")
    write(tmp_path, {"loud.py": b"print('loading')\ndef f(outputs, row):\n    return outputs"})
    ended = command("copy.yaml", "in", "out", "--postprocess", "loud.py:f", "--json")
    assert json.loads(ended.stdout)["done"] == 5
    assert "loading" in ended.stderr
