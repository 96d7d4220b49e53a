import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import clserve
from clserve.specs.reader import read_document
from tests.specs.samples import SCHEMA

MANUAL = (Path(__file__).parents[2] / "docs" / "specs.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    norm = {f"bn1.{name}": np.ones(64, np.float32) for name in ("weight", "bias", "running_mean", "running_var")}
    save_file({"conv1.weight": np.ones((64, 3, 7, 7), np.float32), **norm}, "model.safetensors")
    for path, [text] in {Path("stem.yaml"): blocks("yaml"), Path("edges.json"): blocks("json")}.items():
        path.write_text(text)
        SCHEMA.validate(read_document(path))
    exec("\n".join(blocks("python")), {})
    assert clserve.load("stem.yaml").layers[1].weight.shape == (64, 3, 7, 7)
    assert clserve.load("edges.json").reference(np.ones((1, 1, 3, 3))).max() == 0

    layers = "[{op: GlobalAvgPool}, {layers: [{op: Conv, name: conv1, weight: conv1.weight, bias: bn1.biass}]}]"
    Path("net.yaml").write_text(f"version: 1\nweights: model.safetensors\nlayers: {layers}")
    with pytest.raises(clserve.SpecError) as caught:
        clserve.load("net.yaml")
    assert [f"{caught.value}\n"] == blocks("text")


def test_load_and_save_are_imported_on_first_use():
    script = "import clserve, sys; print(*sys.modules); clserve.load, clserve.save; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    before, after = (set(line.split()) for line in output.splitlines())
    assert not {"yaml", "safetensors", "numpy"} & before
    assert not {"ray", "pyopencl"} & after
