from pathlib import Path

import numpy as np
import pytest
import ray
from PIL import Image

from clserve import Predictor
from examples import ray_data as example
from tests.support.workload import CONV, assert_right, batch

# Without the shared Ray, Ray Data would start a default one.
pytestmark = [pytest.mark.full, pytest.mark.usefixtures("shared_ray")]


def predict(images, **resources):
    """Each row's result, and the device of its actor."""

    class ReportingPredictor(Predictor):
        def __call__(self, columns):
            seen = {"threads": self.device.compute_units, "kind": self.device.kind}
            return super().__call__(columns) | {name: np.full(len(columns["id"]), seen[name]) for name in seen}

    items = [{"id": number, "image": image[0]} for number, image in enumerate(images)]
    dataset = ray.data.from_items(items, override_num_blocks=3).map_batches(
        ReportingPredictor,
        fn_constructor_args=(CONV,),
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=1),
        **resources,
    )
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(images)))
    assert_right([row["output"][None] for row in rows], images)
    return rows


def test_even_and_ragged_batches_run_on_the_actors_one_cpu():
    sizes = [8, 8, 8, 8, 5, 8, 6, 5, 6, 6, 6, 6]
    rows = predict([batch(seed, 1, size) for seed, size in enumerate(sizes)])
    assert {(row["kind"], row["threads"]) for row in rows} == {("cpu", 1)}


@pytest.mark.gpu
def test_an_actor_with_a_gpu_uses_it():
    if not ray.cluster_resources().get("GPU"):
        pytest.skip("needs a GPU that Ray detects")
    assert {row["kind"] for row in predict([batch(seed, 1) for seed in range(12)], num_gpus=1)} == {"gpu"}


def test_the_example(capsys):
    example.main(example.SAMPLES)
    printed = capsys.readouterr().out
    for path in example.SAMPLES:
        expected = example.EDGES.reference(np.asarray(Image.open(path).convert("RGB"))[None], "NHWC").ravel()
        (line,) = (line for line in printed.splitlines() if line.startswith(Path(path).name))
        assert [float(word.strip(",")) for word in line.split()[2::2]] == pytest.approx(expected, abs=1e-3)
