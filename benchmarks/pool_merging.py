"""2,000 single-image submits, with dynamic batching and without. The target is 3x.

python benchmarks/pool_merging.py [--device cpu] [--size 32]
"""

import argparse
import statistics
from unittest import mock

import numpy as np
from pool_timing import check, interleave, machine, random_conv

from clserve import Pool, Session, ops
from clserve.bench.timing import speed_ratio
from clserve.workers.scheduling import dynamic_batching

SUBMITS = 2000
ROUNDS = 3
NETWORK = ops.Sequential(random_conv(0, 3, 16), ops.MaxPool(kernel_size=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=32, help="the height and width of an image")
    arguments = parser.parse_args()
    print(machine())
    images = np.random.default_rng(0).standard_normal((SUBMITS, 1, 3, arguments.size, arguments.size), np.float32)
    session = Session(arguments.device)
    expected = [session.run(NETWORK, image) for image in images]
    check(expected[:4], [NETWORK.reference(image) for image in images[:4]])

    with Pool(1, arguments.device, address="local") as pool:

        def merged() -> list[np.ndarray]:
            futures = [pool.submit(NETWORK, image) for image in images]
            return [future.result() for future in futures]

        def unmerged() -> list[np.ndarray]:
            with mock.patch.object(dynamic_batching, "SMALL_BATCH_BYTES", 0):
                return merged()

        seconds = interleave({"with": merged, "without": unmerged}, expected, ROUNDS)
    print(f"{session.device}: {SUBMITS} submits of shape {images[0].shape}")
    for name, taken in seconds.items():
        print(f"{name:8}{SUBMITS / statistics.median(taken):8.0f} images/s")
    print(f"With dynamic batching against without: {speed_ratio(seconds['with'], seconds['without'])}")


if __name__ == "__main__":
    main()
