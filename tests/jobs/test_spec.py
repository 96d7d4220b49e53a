"""`JobSpec`, from Python, a file and the command's flags."""

import inspect
import json

import pytest
from pydantic import ValidationError

from clserve import JobSpec, Pool
from clserve.cli.run import run
from clserve.jobs.spec import pool_arguments
from tests.jobs.samples import write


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
