"""50,000 batches and 500 ops with distinct weights: memory in the driver and the workers must stay level.

python benchmarks/pool_soak.py [--device cpu] [--workers 2]
"""

import argparse
import time

import numpy as np
import psutil
from pool_timing import check, machine, random_conv

from clserve import Pool

OPS = 500
BATCHES_PER_OP = 100
READINGS = 10
# The caches of ops and plans are full after this many readings, so any later growth is a leak.
WARM_READINGS = 3
TOLERANCE = 1.05


def private_megabytes(pid: int) -> float:
    """Without shared pages, since a process touches more of the object store's as they are handed out."""
    memory = psutil.Process(pid).memory_info()
    return float(memory.rss - memory.shared) / 1e6


def run_one_op(pool: Pool, seed: int) -> None:
    """Half by `imap` and half by `submit`. One batch in ten is too large to merge, and goes by the object store."""
    op = random_conv(seed, 64, 64, stride=4)  # 147 KB of weights, 74 MB for all
    random = np.random.default_rng(seed)
    image, small = (random.standard_normal((1, 64, size, size), np.float32) for size in (32, 8))
    inputs = [np.repeat(image, 5, axis=0), *[small] * 9] * (BATCHES_PER_OP // 20)
    expected = [np.repeat(op.reference(image), 5, axis=0), *[op.reference(small)] * 9] * (BATCHES_PER_OP // 20)
    check(list(pool.imap(op, inputs, timeout=60)), expected)
    check([future.result() for future in [pool.submit(op, batch) for batch in inputs]], expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    print(machine())
    with Pool(arguments.workers, arguments.device, address="local", metrics_port=0) as pool:
        workers, readings, start = pool.workers, [], time.monotonic()
        pids = {"driver": psutil.Process().pid} | {f"worker {slot}": w.pid for slot, w in enumerate(workers)}
        print(f"{'batches':>8}{'ops':>6}{'seconds':>9}" + "".join(f"{name + ' MB':>14}" for name in pids))
        for count in range(1, OPS + 1):
            run_one_op(pool, seed=count)
            if count % (OPS // READINGS) == 0:
                readings.append([private_megabytes(pid) for pid in pids.values()])
                progress = f"{count * BATCHES_PER_OP:8}{count:6}{time.monotonic() - start:9.0f}"
                print(progress + "".join(f"{megabytes:14.1f}" for megabytes in readings[-1]), flush=True)
        if pool.workers != workers:
            raise SystemExit("A worker was replaced.")
    ratios = np.median(readings[-3:], axis=0) / np.median(readings[WARM_READINGS : WARM_READINGS + 3], axis=0)
    print("The last three readings against the three after the caches filled:")
    print(", ".join(f"{name} {ratio:.3f}x" for name, ratio in zip(pids, ratios, strict=True)))
    if max(ratios) > TOLERANCE:
        raise SystemExit("Memory has grown.")


if __name__ == "__main__":
    main()
