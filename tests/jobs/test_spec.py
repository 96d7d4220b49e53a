"""`JobSpec`, from Python, a file and the command's flags."""

import inspect
import json

import pytest
from pydantic import ValidationError

from clserve import InputError, JobSpec, Pool
from clserve.cli.run import run
from clserve.jobs.spec import pool_arguments
from tests.jobs.samples import classifier, photos, saved, write


def test_every_field_is_a_flag():
    flags = inspect.signature(run).parameters.keys() - {"paths", "config", "as_json"}
    assert flags == JobSpec.model_fields.keys() - {"version", "model", "input", "output"}


def test_a_spec_file_is_relative_to_its_folder_and_gives_way_to_changes(tmp_path):
    text = "model: m.onnx\ninput: s3://b/in\noutput: ../out\nresize: 20x30\nmean: 0.5\nstd: [1, 2, 3]\ntop-k: 2\n"
    write(tmp_path, {"jobs/a.yaml": text.replace("\n", "\r\n").encode("utf-8-sig")})
    spec = JobSpec.from_file(tmp_path / "jobs/a.yaml", top_k=3)
    paths = {"model": tmp_path / "jobs/m.onnx", "input": "s3://b/in", "output": tmp_path / "jobs/../out"}
    assert spec == JobSpec(**paths, resize=(20, 30), mean=[0.5], std="1,2,3", top_k=3)
    (tmp_path / "b.json").write_text(spec.model_dump_json())
    assert JobSpec.from_file(tmp_path / "b.json") == spec
    assert json.loads(spec.model_dump_json())["version"] == 1


@pytest.mark.parametrize(
    "fields", [{"topk": 1}, {"crop": True}, {"input": []}, {"workers": 0}, {"image_range": (1, 0)}]
)
def test_an_impossible_spec_is_a_validation_error(fields):
    with pytest.raises(ValidationError):
        JobSpec(**{"model": "m.onnx", "input": "in", "output": "out"} | fields)


def test_every_argument_of_a_pool_is_passed_on():
    arguments = pool_arguments(JobSpec(model="m", input="i", output="o", timeout=5))
    assert arguments.keys() == inspect.signature(Pool).parameters.keys()
    assert arguments["timeout"] == 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"postprocess": "a:b", "top_k": 1}, "postprocess and top_k do not go together"),
        ({"postprocess": "a:b", "images": "png"}, "postprocess and images"),
        ({"postprocess": "a:b", "fixed_size": True}, "fixed_size and postprocess"),
        ({"pooling": "cls", "images": "png"}, "pooling and images"),
        ({"letterbox": 8, "crop": 4}, "letterbox and crop"),
        ({"labels": ["a"]}, "top_k, which is not given"),
        ({"max_length": 8}, "--max-length is for --tokenizer"),
        ({"crop_offset": "floor"}, "--crop-offset is for --crop"),
        ({"preprocess": "hooks.py"}, "expected module:function or file.py:function"),
        ({"preprocess": "my-hooks:f"}, "expected module:function"),
        ({"postprocess": 3}, "expected module:function"),
        ({"postprocess": "s3://b/hooks.py:f"}, "must be on this machine"),
    ],
)
def test_options_that_mean_nothing_together(fields, message):
    with pytest.raises(ValidationError, match=message):
        JobSpec(**{"model": "m.onnx", "input": "in", "output": "out"} | fields)


def test_an_option_may_wait_for_a_repository_to_give_what_it_needs(run, tmp_path):
    saved(classifier(), write(tmp_path / "repository", {"config.json": b"{}"}) / "model.onnx")
    assert JobSpec(model="hf://a/b", input="in", output="out", threshold=0.9, max_length=8).max_length == 8
    with pytest.raises(InputError, match="--max-length is for --tokenizer"):
        run(tmp_path / "repository", write(tmp_path / "in", photos(1)), max_length=8)


@pytest.mark.parametrize(
    ("field", "given", "meant"),
    [
        ("tokenizer", "t/tokenizer.json", "HOME/t/tokenizer.json"),
        ("tokenizer", "hf://a/b", "hf://a/b"),
        ("preprocess", "sub/hooks.py:f", "HOME/sub/hooks.py:f"),
        ("preprocess", "/hooks.py:f", "/hooks.py:f"),
        ("postprocess", "beside:f", "HOME/beside.py:f"),
        ("postprocess", "installed.module:f", "installed.module:f"),
    ],
)
def test_a_spec_files_hooks_and_tokenizer_start_at_its_folder(tmp_path, field, given, meant):
    fields = {"model": "m.onnx", "input": "in", "output": "out", field: given}
    write(tmp_path, {"job.json": json.dumps(fields).encode(), "beside.py": b""})
    assert getattr(JobSpec.from_file(tmp_path / "job.json"), field) == meant.replace("HOME", str(tmp_path))
