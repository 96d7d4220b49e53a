"""`clserve run` as a process of its own, with a private Ray."""

import contextlib
import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import clserve
from examples.resnet import MEAN, STD, resnet
from tests.jobs.samples import CONV, assert_results, chw, failures, photos, results, saved, write
from tests.support.hub import model_file
from tests.support.photos import NAMES, photo
from tests.support.text import expected
from tests.support.workload import wait_until

pytestmark = pytest.mark.full

# With a part for every few batches, a kill is likely to land on one that is being written or committed.
SMALL_PARTS = Path(__file__).parent / "scenarios/small_parts.py"


def start(folder, output, reads=10**6):
    arguments = ["conv.yaml", "in", output, "--batch-size", "2", "--device", "cpu", "--address", "local", "--json"]
    command = [sys.executable, SMALL_PARTS, str(reads), "run", *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=-1, stderr=-1)


def parts(folder):
    return set(folder.glob("*.parquet"))


def test_a_job_killed_at_random_moments_ends_as_an_uninterrupted_one_does(tmp_path, out):
    images, chance = photos(600), random.Random(6)
    write(tmp_path / "in", images | {"0003.bad.png": b"", "0400.bad.png": b"junk"})
    clserve.save(CONV, tmp_path / "conv.yaml")
    with start(tmp_path, "whole") as job:
        assert (json.loads(job.communicate()[0])["done"], job.returncode) == (600, 3)
    whole = results(tmp_path / "whole")
    assert_results(whole, {name: CONV.reference(x[None] / 255)[0] for name, x in chw(images).items()}, 1e-5)

    for moment in ("starting", "driver alone", "whole machine", "warned"):
        with start(tmp_path, "out", reads=70) as job:
            goal = 0 if moment == "starting" else len(parts(out)) + chance.randint(1, 8)
            wait_until(lambda job=job, goal=goal: job.poll() is not None or (out.exists() and len(parts(out)) >= goal))
            others = psutil.Process(job.pid).children(recursive=True) if moment == "whole machine" else []
            time.sleep(chance.uniform(0, 0.02))  # only varies where the signal lands
            job.send_signal(signal.SIGTERM if moment == "warned" else signal.SIGKILL)
            for process in others[1:]:  # the first is spared, to clear away Ray's folder
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            said = job.communicate()[1].decode()
        assert job.returncode == (1 if moment == "warned" else -signal.SIGKILL), said
        if parts(out):
            assert results(out).items() <= whole.items()
    assert "interrupted" in said
    assert "Traceback" not in said

    kept, before = len(results(out)), parts(out)
    with start(tmp_path, "out") as job:
        summary = json.loads(job.communicate()[0])
    assert (job.returncode, summary["already_done"], summary["done"]) == (3, kept, 600 - kept)
    assert before <= parts(out)
    assert results(out) == whole
    assert failures(out) == failures(tmp_path / "whole") != {}
    assert not list(out.glob("_runs/*"))


def prepared(file):
    """As a plain script would do it."""
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    width, height = (int(256 * side / min(image.size)) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_resnet_18_gives_the_labels_of_pillow_and_onnx_runtime(tmp_path, out, device):
    model = resnet(load_file(model_file("timm/resnet18.a1_in1k", "model.safetensors")))
    labels = model_file("microsoft/resnet-50", "config.json")
    files = [tmp_path / "in" / f"{name}.jpg" for name in NAMES]
    files[0].parent.mkdir()
    for name, file in zip(NAMES, files, strict=True):
        Image.fromarray(photo(name)).save(file)
    flags = {"resize": 256, "crop": 224, "top-k": 5, "labels": labels, "device": device, "address": "local"}
    flags |= {"mean": ",".join(map(str, MEAN)), "std": ",".join(map(str, STD))}
    command = [sys.executable, "-m", "clserve", "run", saved(model, tmp_path / "resnet18.onnx"), tmp_path / "in", out]
    subprocess.run([*command, *(f"--{flag}={value}" for flag, value in flags.items())], check=True)

    (logits,), names = expected(model, np.stack(list(map(prepared, files)))), json.loads(labels.read_text())["id2label"]
    table = pd.read_parquet(out).set_index("id")
    assert len(table) == len(files)
    for file, row in zip(files, logits, strict=True):
        best = np.argsort(-row)[:5]
        assert list(table.loc[file.name, "top_labels"]) == [names[str(number)] for number in best]
        np.testing.assert_allclose(table.loc[file.name, "top_scores"], row[best], atol=1e-4)
    assert "cat" in table.loc["chelsea.jpg", "top_labels"][0]
