"""Finds the edges in photos of any size, as a stage of a Ray Data pipeline.

    pip install ".[data,demo]"
    python examples/ray_data.py [FOLDER]

It joins the Ray cluster that is running, else Ray starts one with its stock settings.
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import ray

from clserve import Predictor, ops

SAMPLES = [str(files("skimage.data") / name) for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")]
SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.float32)

# How strong a photo's vertical and horizontal edges are. A model's path, for `clserve.load`, would do as well.
EDGES = ops.Sequential(
    ops.Normalize(mean=[0, 0, 0], std=[1, 1, 1]),
    ops.Conv(weight=np.stack([[SOBEL / 3] * 3, [SOBEL.T / 3] * 3])),
    ops.GlobalL2Pool(),
)


def main(photos: list[str]) -> None:
    dataset = ray.data.read_images(photos, mode="RGB", include_paths=True).map_batches(
        Predictor,
        fn_constructor_args=(EDGES,),
        fn_constructor_kwargs={"layout": "NHWC", "output_column": "edges"},
        batch_size=16,
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=1,  # the actor's threads; for a GPU, pass num_gpus=1 instead
    )
    for row in sorted(dataset.take_all(), key=lambda row: row["path"]):
        vertical, horizontal = row["edges"].ravel()
        print(f"{Path(row['path']).name}: vertical {vertical:.3f}, horizontal {horizontal:.3f}")


if __name__ == "__main__":
    main(sys.argv[1:] or SAMPLES)
