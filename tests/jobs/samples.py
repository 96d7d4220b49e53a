"""Small inputs and models for jobs, and a way to read what they wrote."""

import io
import json
import tarfile

import numpy as np
import onnx
import pyarrow.parquet as pq
from PIL import Image

from clserve import ops
from tests.support.text import parse

COPY = ops.Pad(pads=[(0, 0)] * 4)  # so that a result shows exactly what reached the device
CONV = ops.Conv(weight=np.random.default_rng(0).standard_normal((4, 3, 3, 3)), padding=1)


def classifier(shape="N, 3, H, W"):
    """`logits` and `features`, of which the first is the mean of the second."""
    body = "features = Conv <pads = [1, 1, 1, 1]> (x, w) mean = GlobalAveragePool(features) logits = Flatten(mean)"
    graph = f"(float[{shape}] x) => (float[N, 4] logits, float[N, 4, H, W] features) {{ {body} }}"
    return parse(graph, w=CONV.weight.astype(np.float32))


def saved(proto, path, **options):
    onnx.save(proto, path, **options)
    return path


def pixels(seed, height=8, width=10):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def write(folder, files):
    """Pixels become a PNG, whatever the name says, and other arrays a .npy file."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray) and name.endswith(".npy"):
            np.save(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else encoded(content))
    return folder


def shard(members, **options):
    """A tar file's bytes. `members` is a dict or pairs of names and pixels, text or bytes."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as archive:
        for name, value in members.items() if isinstance(members, dict) else members:
            content = (
                value if isinstance(value, bytes) else value.encode() if isinstance(value, str) else encoded(value)
            )
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def photos(count, start=0):
    return {f"{number:04}.png": pixels(number) for number in range(start, start + count)}


def chw(images):
    return {name: image.transpose(2, 0, 1) for name, image in images.items()}


def results(folder, column="output", **options):
    """By id, each of which must be there once."""
    table = pq.read_table(folder, **options)
    by_id = dict(zip(table["id"].to_pylist(), table[column].to_pylist(), strict=True))
    assert len(by_id) == len(table)
    return by_id


def assert_results(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for key, right in expected.items():
        assert np.shape(found[key]) == np.shape(right), key
        np.testing.assert_allclose(found[key], right, rtol=tolerance, atol=tolerance, err_msg=str(key))


def failures(folder):
    file = folder / "_failed.jsonl"
    lines = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line["error"] for line in lines}


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
