"""Names on the hub: what is downloaded, what a job stays on, and what each failure says."""

import json
import re

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import clserve
from clserve import Error, InputError, SpecError
from tests.jobs.samples import photos, results, snapshot, write
from tests.models.fake_hub import FakeHub
from tests.models.repositories import as_files, for_images, for_sentences, scaling, tokens

NAME = "hf://owner/name"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    yield hub
    hub.stop()


def factor_of(name):
    return dict(clserve.load(name).weights)["factor"]


def test_only_the_needed_files_are_downloaded_and_only_once(hub, capsys):
    others = {"onnx/model.onnx": scaling(2).SerializeToString(), "model.safetensors": b"?", "modeling.py": b"?"}
    hub.push("owner/name", for_images(**others))
    assert factor_of(NAME) == 2
    assert f"Downloading onnx/model.onnx of {NAME}" in capsys.readouterr().err
    assert factor_of(NAME) == 2
    assert capsys.readouterr() == ("", "")
    assert sorted(hub.downloads) == ["config.json", "onnx/model.onnx", "preprocessor_config.json"]
    assert not huggingface_hub.scan_cache_dir().warnings


def test_a_name_may_have_a_revision_and_a_file(hub):
    first = hub.push("owner/name", for_images(factor=2, **{"onnx/other.onnx": scaling(5).SerializeToString()}))
    hub.push("owner/name", for_images(factor=3))
    hub.push("owner/name", for_images(factor=4), "refs/pr/1")
    ends = "", "/", "@main", f"@{first}", "@refs/pr/1", f"@{first}/onnx/other.onnx"
    assert [factor_of(NAME + end) for end in ends] == [3, 3, 3, 2, 4, 5]


def test_external_weights_are_downloaded_too(hub, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    onnx.save(scaling(7), folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    hub.push("owner/name", {f"onnx/{file.name}": file.read_bytes() for file in folder.iterdir()})
    assert factor_of(NAME) == 7
    assert sorted(hub.downloads) == ["onnx/model.onnx", "onnx/weights"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://owner/absent", "not found on the hub.*Check the name.*hf auth login"),
        ("hf://owner/gated", "is gated. Ask for access at .*/owner/gated, then log in"),
        ("hf://owner/name@v9", "no such branch, tag or commit"),
        ("hf://owner/name/other.onnx", "has no ONNX file other.onnx. Name one of model.onnx"),
        ("hf://owner/pickled", "Pickled weights are never loaded"),
        ("hf://name", re.escape("expected hf://OWNER/NAME[@REVISION][/PATH.onnx]")),
        ("owner/name", "its name is hf://owner/name"),
    ],
)
def test_a_name_that_gives_no_model_says_what_to_do(hub, name, message):
    hub.push("owner/name", for_images())
    hub.push("owner/gated", for_images())
    hub.push("owner/pickled", as_files({"config.json": {"model_type": "vit"}, "pytorch_model.bin": b"?"}))
    hub.gated.add("owner/gated")
    with pytest.raises(SpecError, match=message):
        clserve.load(name)
    assert not hub.downloads


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_a_missing_extra_is_named_before_the_weights_are_downloaded(hub, monkeypatch, package):
    hub.push("owner/name", for_images(**{"model.onnx": None, "model.safetensors": b"?"}))
    monkeypatch.setattr("clserve.models.export.cache.find_spec", lambda name: None if name == package else name)
    with pytest.raises(SpecError, match=rf"needs {package}\..*clserve\[torch\]"):
        clserve.load(NAME)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("is_declared", [False, True])
def test_offline_a_downloaded_model_runs_and_another_says_why_not(hub, run, tmp_path, out, monkeypatch, is_declared):
    hub.push("owner/name", for_sentences())
    clserve.load(NAME)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_declared)
    run(NAME, write(tmp_path, {"in.csv": b"text\na b\n"}) / "in.csv", normalize=False)
    np.testing.assert_allclose(results(out, "embedding")[0], tokens("a b").mean(0), atol=1e-6)
    cause = "HF_HUB_OFFLINE is set" if is_declared else "the hub cannot be reached.*Check the network"
    with pytest.raises(Error, match=f"hf://owner/other has not been downloaded, and {cause}"):
        clserve.load("hf://owner/other")


def test_offline_a_model_that_another_program_downloaded_is_found(hub):
    hub.push("owner/name", for_images(factor=2))
    huggingface_hub.hf_hub_download("owner/name", "model.onnx")
    hub.stop()
    assert factor_of(NAME) == 2


def test_a_resumed_job_stays_on_its_commit_and_refuses_another_model(hub, run, tmp_path, out, monkeypatch):
    first = hub.push("owner/name", for_images())
    folder = write(tmp_path / "in", photos(2))
    run(NAME, folder)
    assert json.loads((out / "_job.json").read_text())["commit"] == first

    second = hub.push("owner/name", for_images(factor=2))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    summary = run(NAME, write(folder, photos(2, start=2)))
    assert (summary.already_done, summary.done) == (2, 2)
    assert json.loads((out / "_job.json").read_text())["commit"] == first
    run(NAME, folder, output=tmp_path / "new")
    for key, row in results(out).items():
        np.testing.assert_array_equal(results(tmp_path / "new")[key], np.multiply(row, 2))

    before = snapshot(out)
    with pytest.raises(InputError, match="the model is not the same"):
        run(f"{NAME}@{second}", folder)
    assert snapshot(out) == before


def test_a_tokenizer_by_name_comes_with_its_configuration(hub, run, tmp_path, out):
    files = for_sentences(**{"tokenizer_config.json": {"model_max_length": 2}})
    hub.push("owner/name", files)
    folder = write(tmp_path, {"model.onnx": files["onnx/model.onnx"], "in.csv": b"text\na b c\n"})
    run(folder / "model.onnx", folder / "in.csv", tokenizer=NAME)
    np.testing.assert_array_equal(results(out, "last_hidden_state")[0], tokens("a b"))
