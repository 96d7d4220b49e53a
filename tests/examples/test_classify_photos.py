import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.hub import model_file
from tests.support.photos import photo

EXAMPLE = Path(__file__).parents[2] / "examples" / "classify_photos.py"


def run_example(*arguments, cwd):
    """It finds the hub's files in the cache, where `model_file` has put them."""
    environment = os.environ | {"RAY_ADDRESS": "local", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.full
def test_each_photo_in_a_folder_gets_its_own_labels(tmp_path):
    model_file("timm/resnet18.a1_in1k", "model.safetensors")
    model_file("microsoft/resnet-50", "config.json")
    local = ["--models", Path(folder).resolve()] if (folder := os.environ.get("CLSERVE_TEST_MODELS")) else []
    Image.fromarray(photo("chelsea")).save(tmp_path / "a.jpg")
    Image.fromarray(photo("coffee")).save(tmp_path / "b.png")
    (tmp_path / "notes.txt").write_text("Not a photo.")

    done = run_example(tmp_path, "--model=resnet18", *local, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    labels = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert list(labels) == ["a.jpg", "b.png"]
    assert labels["a.jpg"].startswith(("tabby", "tiger cat", "Egyptian cat"))
    assert labels["b.png"].startswith(("espresso", "cup"))
    assert "notes.txt" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["missing"], "is not a folder"), (["."], "holds no readable photo"), (["--models=."], "safetensors is missing")],
)
def test_what_is_missing_is_explained(tmp_path, arguments, complaint):
    done = run_example(*arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
