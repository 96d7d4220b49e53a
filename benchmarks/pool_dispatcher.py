"""How many workers one driver can feed: by the dispatcher alone, and with all else that a driver does.

python benchmarks/pool_dispatcher.py
"""

import heapq
import itertools
import random
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
from pool_timing import check, machine, random_conv

from clserve import Pool
from clserve.bench.timing import run_interleaved
from clserve.workers.scheduling import dynamic_batching
from clserve.workers.scheduling.dispatcher import Dispatcher, MergedBatch
from clserve.workers.scheduling.fair_queue import QueueEntry

BATCH_SECONDS = 0.05
BATCHES = 40_000
WORKERS = (1, 16, 256, 4096)
ROUNDS = 3
MAX_IN_FLIGHT = 3
REAL_BATCHES = 300


def simulate(workers: int) -> tuple[float, float]:
    """The CPU seconds for a batch, and how busy the workers were kept on a simulated clock."""
    rng, dispatcher = random.Random(0), Dispatcher[QueueEntry](max_retries=2)
    for worker_id in range(workers):
        dispatcher.add_worker(worker_id, MAX_IN_FLIGHT)
    entries = [QueueEntry(caller=number % 4) for number in range(BATCHES)]
    source, finished = iter(entries), []
    free_at, now, worked = [0.0] * workers, 0.0, 0.0
    replies: list[tuple[float, int, MergedBatch[QueueEntry]]] = []
    numbers, busy_share = itertools.count(), 0.0

    start = time.process_time()
    for entry in itertools.islice(source, 2 * MAX_IN_FLIGHT * workers):  # the read-ahead of a map
        dispatcher.add(entry)
    while len(finished) < BATCHES:
        while merged := dispatcher.assign():
            seconds = BATCH_SECONDS * rng.uniform(0.5, 1.5)
            free_at[merged.worker_id] = max(free_at[merged.worker_id], now) + seconds
            worked += seconds
            heapq.heappush(replies, (free_at[merged.worker_id], next(numbers), merged))
        now, _, merged = heapq.heappop(replies)
        dispatcher.finish(merged)
        finished += merged.entries
        if following := next(source, None):
            dispatcher.add(following)
        elif not busy_share:  # until now there was work for every worker
            busy_share = (worked - sum(max(0, end - now) for end in free_at)) / (workers * now)
    taken = time.process_time() - start
    if len(finished) != BATCHES or set(finished) != set(entries):
        raise SystemExit("A batch was lost, or ran twice.")
    return taken / BATCHES, busy_share


def real_driver_seconds() -> dict[str, float]:
    """The CPU time of all the driver's threads for one unmerged batch, through Ray to a real worker."""
    op = random_conv(0, 3, 16, stride=8)
    batches = {"768 bytes": np.ones((1, 3, 8, 8), np.float32), "4.8 MB": np.ones((8, 3, 224, 224), np.float32)}
    with Pool(1, "cpu", address="local") as pool, mock.patch.object(dynamic_batching, "SMALL_BATCH_BYTES", 0):

        def cpu_seconds(batch: np.ndarray) -> float:
            start = time.process_time()
            results = pool.map(op, [batch] * REAL_BATCHES)
            taken = time.process_time() - start
            check(results, [op.reference(batch)] * REAL_BATCHES)
            return taken / REAL_BATCHES

        sides = {name: partial(cpu_seconds, batch) for name, batch in batches.items()}
        return {name: statistics.median(taken) for name, taken in run_interleaved(sides, ROUNDS, warm_up=1).items()}


def main() -> None:
    print(machine())
    samples = run_interleaved({str(workers): partial(simulate, workers) for workers in WORKERS}, ROUNDS)
    costs = {workers: statistics.median(cost for cost, _ in samples[str(workers)]) for workers in WORKERS}
    feeds = f"workers that one core feeds with batches of {1000 * BATCH_SECONDS:g} ms"
    print(f"The dispatcher alone\n  workers  µs a batch  against one worker  kept busy  {feeds}")
    for workers, cost in costs.items():
        against, busy = cost / costs[1], samples[str(workers)][0][1]
        print(f"{workers:9}{1e6 * cost:12.1f}{against:19.2f}x{busy:11.1%}{BATCH_SECONDS / cost:9.0f}")
    print(f"The whole driver, with Ray\n      batch  µs a batch  {feeds}")
    for name, cost in real_driver_seconds().items():
        print(f"{name:>11}{1e6 * cost:12.0f}{BATCH_SECONDS / cost:9.0f}")


if __name__ == "__main__":
    main()
