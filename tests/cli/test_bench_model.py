import json

import onnx
import pytest

from clserve import Session
from tests.support.text import parse

TINY = ["--device", "cpu", "--quick", "--size", "9", "--batch-size", "2"]


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "[bold]net.onnx"
    onnx.save(parse("(float[N,4,H,W] x) => (float[] y) {c = Conv(x, w) y = Relu(c)}", w=(16, 4, 3, 3)), path)
    return str(path)


def test_json_has_the_profile_the_error_and_the_ratio(clserve_command, model):
    done = clserve_command("bench", model, *TINY, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["inputs"], report["agrees"]) == (0, {"x": [2, 4, 9, 9]}, True)
    assert report["errors"]["y"] < 1e-5
    assert report["speed_ratio"] == report["seconds"]["ONNX Runtime"] / report["seconds"]["clserve"]
    last = report["profile"][-1]
    assert (last["layers"], last["family"], last["flops"]) == (["Conv 'c'", "Relu 'y'"], "simd", 2 * 2 * 49 * 576)


def test_without_the_peer_it_still_profiles(clserve_command, model, uninstall):
    uninstall("onnxruntime", "onnx_runtime")
    done = clserve_command("bench", model, *TINY)
    assert done.exit_code == 0
    assert all(text in done.stdout for text in ("[bold]net", "Conv 'c' + Relu", "GFLOP/s", "not installed"))


def test_a_wrong_result_gets_no_ratio(clserve_command, model, monkeypatch):
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: run(*arguments) * 1.01)
    done = clserve_command("bench", model, *TINY, "--json")
    assert (done.exit_code, json.loads(done.stdout)["speed_ratio"]) == (1, None)


def test_mistakes_are_named(clserve_command, model):
    assert clserve_command("bench", model, "--suite", "pad").exit_code == 2
    missing = clserve_command("bench", model + "x")
    assert (missing.exit_code, "cannot be read" in missing.stderr) == (1, True)


def test_an_embedding_table_of_one_row_gets_indices_that_fit(clserve_command, tmp_path):
    onnx.save(parse("(int64[N,L] i) => (float[] y) {y = Gather(table, i)}", table=(1, 4)), tmp_path / "m.onnx")
    assert clserve_command("bench", str(tmp_path / "m.onnx"), *TINY).exit_code == 0
