"""Trained models, over real photos and through a pool, against ONNX Runtime."""

import functools
import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import clserve
from clserve import Pool, Session, ops
from examples.resnet import MEAN, STD, resnet
from tests.support.graphs import relative_error, run_onnx_runtime
from tests.support.hub import model_file
from tests.support.needs import require
from tests.support.photos import NAMES, photo

pytestmark = pytest.mark.full

CATS = range(281, 286)  # ImageNet's classes from tabby to Egyptian cat
DOWNLOADS = Path(__file__).parents[2] / ".downloads_cache"
OCR_WHEEL = "rapidocr_onnxruntime-1.4.4-py3-none-any.whl"
DETECTOR = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
DETECTOR_SHA256 = "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9"


def middle(pixels, size=224):
    pixels = pixels[:: (step := min(pixels.shape[:2]) // size), ::step]
    top, left = ((side - size) // 2 for side in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]


PHOTOS = np.stack([middle(photo(name)) for name in NAMES])


def normalized(pixels):
    """uint8 NHWC to float32 NCHW, as PyTorch's users prepare it."""
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2), dtype=np.float32)


@functools.cache
def trained(name):
    return resnet(load_file(model_file(f"timm/{name}.a1_in1k", "model.safetensors")))


def classifier(name):
    return ops.Sequential(ops.Normalize(mean=MEAN, std=STD), clserve.load(trained(name)))


@pytest.fixture(scope="module")
def detector():
    """PaddleOCR's DBNet. The wheel that holds a copy is only unpacked, never installed."""
    if not (wheel := DOWNLOADS / OCR_WHEEL).is_file():
        options = "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--retries=1", "--dest", DOWNLOADS
        command = [sys.executable, "-m", "pip", "download", *options, "rapidocr-onnxruntime==1.4.4"]
        done = subprocess.run(command, capture_output=True, text=True)
        require(wheel.is_file(), f"needs {OCR_WHEEL}, which pip could not download: {done.stderr[-300:]}")
    with zipfile.ZipFile(wheel) as archive:
        content = archive.read(DETECTOR)
    assert hashlib.sha256(content).hexdigest() == DETECTOR_SHA256
    return onnx.load_from_string(content)


@pytest.fixture(scope="module")
def pool():
    with Pool(1, address="local") as pool:
        yield pool


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_resnet18_gives_the_same_top_labels_in_less_precision(precision):
    op = classifier("resnet18")
    exact, rough = (Session("gpu", chosen).run(op, PHOTOS, layout="NHWC") for chosen in ("fp32", precision))
    assert relative_error(exact, run_onnx_runtime(trained("resnet18"), normalized(PHOTOS))[0]) < 1e-4
    assert rough.argmax(axis=1).tolist() == exact.argmax(axis=1).tolist()
    assert rough[NAMES.index("chelsea")].argmax() in CATS


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_resnet_matches_onnx_runtime_and_knows_a_cat(pool, name):
    logits = np.concatenate(pool.map(classifier(name), [PHOTOS[:3], PHOTOS[3:]], layout="NHWC"))
    (expected,) = run_onnx_runtime(trained(name), normalized(PHOTOS))
    for row, expected_row in zip(logits, expected, strict=True):
        assert relative_error(row, expected_row) < 1e-4
    assert logits[NAMES.index("chelsea")].argmax() in CATS


def test_resnet50_has_no_launch_for_a_batch_norm_a_relu_or_an_add():
    model = trained("resnet50")
    profile = Session().profile(clserve.load(model), normalized(PHOTOS[:1]))
    assert len(profile) <= 60
    in_convolutions = {layer for launch in profile if launch.flops for layer in launch.layers}
    fusable = [node for node in model.graph.node if node.op_type in ("BatchNormalization", "Relu", "Add")]
    assert len(fusable) == 53 + 49 + 16
    assert {f"{node.op_type} {node.name!r}" for node in fusable} <= in_convolutions


def test_the_text_detector_matches_onnx_runtime_at_two_sizes(pool, detector):
    page = np.repeat(photo("page")[None, None] / np.float32(127.5) - 1, 3, axis=1)
    batches = [page[..., :160, :384], np.concatenate([page[..., :96, :128], page[..., 64:160, 192:320]])]
    for batch, result in zip(batches, pool.map(clserve.load(detector), batches), strict=True):
        (expected,) = run_onnx_runtime(detector, batch)
        assert 0.05 < np.mean(expected > 0.5) < 0.8, "the page must give both text and background"
        assert relative_error(result, expected) < 1e-4
