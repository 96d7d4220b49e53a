"""How much of a bare Session's throughput a pool keeps, for batches of 50 ms or more. The target is 0.90x.

python benchmarks/pool_overhead.py [--device cpu] [--milliseconds 50]
"""

import argparse
import math
import statistics

import numpy as np
from pool_timing import check, interleave, machine, random_conv

from clserve import Pool, Session, ops
from clserve.bench.timing import speed_ratio, time_calls

BATCHES = 24
ROUNDS = 21

# Photos in, features out.
NETWORK = ops.Sequential(
    ops.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    random_conv(0, 3, 64, stride=2),
    random_conv(1, 64, 64, stride=2),
    random_conv(2, 64, 64),
    random_conv(3, 64, 64),
    random_conv(4, 64, 64, stride=2),
)


def photos(seed: int, rows: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (rows, 224, 224, 3), np.uint8)


def rows_that_take(session: Session, seconds: float) -> int:
    """Estimated from the fastest of several runs, so that a batch takes at least this long."""
    batch = photos(0, 8)
    taken = time_calls(lambda: session.run(NETWORK, batch, "NHWC"), 8)
    return math.ceil(len(batch) * seconds / min(taken))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--milliseconds", type=float, default=50, help="the least time for a batch")
    arguments = parser.parse_args()
    print(machine())
    session = Session(arguments.device)
    rows = rows_that_take(session, arguments.milliseconds / 1000)
    batches = [photos(seed, rows) for seed in range(BATCHES)]

    def in_session() -> list[np.ndarray]:
        return [session.run(NETWORK, batch, "NHWC") for batch in batches]

    expected = in_session()
    check([expected[0][:1]], [NETWORK.reference(batches[0][:1], "NHWC")])
    with Pool(1, arguments.device, address="local") as pool:
        sides = {"Session": in_session, "Pool": lambda: pool.map(NETWORK, batches, "NHWC")}
        seconds = interleave(sides, expected, ROUNDS)
    megabytes = f"{batches[0].nbytes / 1e6:.1f} MB in and {expected[0].nbytes / 1e6:.1f} MB out"
    print(f"{session.device}: {BATCHES} batches of {rows} photos, each {megabytes}")
    for name, taken in seconds.items():
        print(f"{name:8}{1000 * statistics.median(taken) / BATCHES:7.1f} ms a batch")
    print(f"Pool against Session: {speed_ratio(seconds['Pool'], seconds['Session'])}")


if __name__ == "__main__":
    main()
