import json
from importlib.metadata import version

import numpy as np
import pytest

import clserve
from tests.jobs.samples import CONV, classifier, saved, write
from tests.models.repositories import VIT, for_images
from tests.support.text import parse


@pytest.fixture
def report(clserve_command):
    def inspect(model):
        done = clserve_command("inspect", str(model), "--json")
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    return inspect


def test_the_version_is_the_packages(clserve_command):
    done = clserve_command("--version")
    assert (done.exit_code, done.stdout) == (0, f"clserve {version('clserve')}\n")


def test_a_model_has_its_inputs_and_outputs():
    model = clserve.load(classifier("N, 3, ?, 8").SerializeToString())
    assert (model.inputs["x"].dtype, model.inputs["x"].shape) == (np.float32, ("N", 3, None, 8))
    assert {name: y.shape for name, y in model.outputs.items()} == {"logits": ("N", 4), "features": ("N", 4, "H", "W")}


def test_it_describes_an_onnx_file(report, tmp_path):
    found = report(saved(classifier(), tmp_path / "model.onnx"))
    assert found["inputs"] == {"x": {"dtype": "float32", "shape": ["N", 3, "H", "W"]}}
    assert found["outputs"]["logits"] == {"dtype": "float32", "shape": ["N", 4]}
    assert (found["parameters"], found["preprocessing"], found["unsupported"]) == (CONV.weight.size, {}, {})


def test_it_counts_the_operators_of_a_model_that_cannot_run(report, clserve_command, tmp_path):
    body = "a = NonZero(x) b = NonZero(a) c = Unique(b) y = Neg(c)"
    file = saved(parse(f"(float[N, 3] x) => (int64[M] y) {{ {body} }}"), tmp_path / "model.onnx")
    assert report(file)["unsupported"] == {"NonZero": 2, "Unique": 1}
    assert report(file)["outputs"] == {"y": {"dtype": "int64", "shape": ["M"]}}
    assert "Use torch.where" in clserve_command("inspect", str(file)).stdout


def test_it_shows_a_repositorys_defaults_and_what_is_refused(report, clserve_command, tmp_path):
    folder = write(tmp_path / "[bold]", for_images(VIT | {"resample": 1}))
    found = report(folder)
    assert found["preprocessing"] == {"resize": [6, 6], "mean": [0.5], "std": [0.5], "fixed_size": True}
    assert found["refused"] == {"interpolation": "it resizes with Pillow's filter 1"}
    lines = [" ".join(line.split()) for line in clserve_command("inspect", str(folder)).stdout.splitlines()]
    assert {"input pixel_values float32 (N, 3, H, W)", "--resize 6x6", f"File: {folder}/model.onnx"} <= set(lines)


def test_it_counts_the_weights_of_a_layer_spec(report, tmp_path):
    clserve.save(CONV, tmp_path / "conv.yaml")
    assert report(tmp_path / "conv.yaml")["parameters"] == CONV.weight.size


def test_a_file_that_is_no_model_is_one_line(clserve_command, tmp_path):
    done = clserve_command("inspect", str(write(tmp_path, {"model.onnx": b"<html>"}) / "model.onnx"))
    assert (done.exit_code, done.stdout) == (1, "")
    assert "is a web page" in done.stderr
