"""The same engine on the CPU, in a pool and in Ray Data's `map_batches`. It needs `pip install ".[data]"`.

Both sides run a ResNet stem over uint8 photos on one Ray, and bring every result to this process, in any order. Ray
Data is tried with each of its settings, and the best is interleaved with the pool. It is also spared two costs:
its input is already in the object store, one block for each batch, and the clock starts only once results flow,
after its actors have started. The pool is given plain arrays, and its copies are timed. It runs with its default
of one worker, and with one for each core. The target is a pool at least as fast as Ray Data.
"""

import argparse
import logging
import os
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from clserve import Pool, Predictor, ops
from clserve.bench.timing import run_interleaved, speed_ratio

DISTINCT_BATCHES = 4
MIN_BATCHES, MAX_BATCHES = 24, 200


class Setting(NamedTuple):
    actors: int
    cpus: int
    calls: int  # at once in each actor, which overlaps Ray Data's own work with the engine's

    def __str__(self) -> str:
        return f"actors={self.actors}, num_cpus={self.cpus}, concurrent calls={self.calls}"


class Timing(NamedTuple):
    rate: float  # images a second, once results flow
    seconds: float  # for the whole call


def stem() -> ops.Op:
    weight = np.random.default_rng(0).standard_normal((64, 3, 7, 7), np.float32) / 12
    return ops.Sequential(
        ops.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
        ops.Conv(weight=weight, stride=2, padding=3, activation="relu"),
        ops.MaxPool(kernel_size=3, stride=2, padding=1),
        ops.GlobalAvgPool(),
    )


def through_ray_data(op: ops.Op, dataset: Any, rows: int, setting: Setting) -> Iterator[tuple[int, np.ndarray]]:
    actors = ray.data.ActorPoolStrategy(
        size=setting.actors,
        max_tasks_in_flight_per_actor=4,
        max_concurrent_calls_per_actor=setting.calls,
        enable_true_multi_threading=setting.calls > 1,
    )
    mapped = dataset.map_batches(
        Predictor,
        fn_constructor_args=(op,),
        fn_constructor_kwargs={"device": "cpu", "layout": "NHWC"},
        batch_size=rows,
        compute=actors,
        num_cpus=setting.cpus,
    )
    for batch in mapped.iter_batches(batch_size=None):
        # A block holds several batches if Ray Data has joined them.
        for start in range(0, len(batch["index"]), rows):
            yield int(batch["index"][start]), batch["output"][start : start + rows]


def measure(results: Iterable[tuple[int, np.ndarray]], expected: list[np.ndarray]) -> Timing:
    began, arrivals = time.perf_counter(), []
    for index, result in results:
        arrivals.append((time.perf_counter(), index, result))
    if sorted(index for _, index, _ in arrivals) != list(range(len(expected))):
        raise SystemExit("A batch is missing, or came twice.")
    for _, index, result in arrivals:
        np.testing.assert_allclose(result, expected[index], rtol=1e-5, atol=1e-6)
    steady = arrivals[len(arrivals) // 4 :]
    images = sum(len(result) for _, _, result in steady[1:])
    return Timing(images / (steady[-1][0] - steady[0][0]), arrivals[-1][0] - began)


def silence_ray_data() -> None:
    warnings.filterwarnings("ignore", module="ray")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.wait_for_min_actors_s = 120  # so that no actor is still starting while it is timed
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16, help="images in a batch")
    parser.add_argument("--seconds", type=float, default=1.5, help="the rough length of a run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    options = parser.parse_args()

    op, random = stem(), np.random.default_rng(1)
    # A brightness for each image, so that no image's result could pass for another's.
    brightness = random.integers(32, 256, (DISTINCT_BATCHES, options.rows, 1, 1, 1))
    distinct = list(random.integers(0, brightness, (DISTINCT_BATCHES, options.rows, 224, 224, 3), np.uint8))
    load_before = os.getloadavg()[0]

    # The pool comes first, so that Ray Data runs on its private Ray. An idle pool reserves and uses no CPU.
    with Pool(device="cpu", address="local") as pool:
        silence_ray_data()
        answers = pool.map(op, distinct, layout="NHWC")
        reference = np.asarray(op.reference(distinct[0][:1], "NHWC"))
        np.testing.assert_allclose(answers[0][:1], reference, rtol=1e-4, atol=1e-5)
        batch_rate = measure(pool.imap_unordered(op, distinct * 2, layout="NHWC"), answers * 2).rate / options.rows
        repeats = int(np.clip(batch_rate * options.seconds, MIN_BATCHES, MAX_BATCHES)) // DISTINCT_BATCHES
        batches, expected = distinct * repeats, answers * repeats
        blocks = [
            ray.data.block.BlockAccessor.batch_to_block({"index": np.full(options.rows, index), "image": batch})
            for index, batch in enumerate(batches)
        ]
        in_ray_data = partial(through_ray_data, op, ray.data.from_blocks(blocks), options.rows)

        cores = int(ray.cluster_resources()["CPU"])
        print(f"{pool.workers[0].device.name}, {cores} cores; {len(batches)} batches of {options.rows} images")
        # Ray Data's first run starts its own services, which would slow whichever setting came first.
        list(through_ray_data(op, ray.data.from_blocks(blocks[:1]), options.rows, Setting(1, 1, 1)))
        trials = {}
        for setting in dict.fromkeys([Setting(1, cores, 2), Setting(cores, 1, 1), Setting(cores, 1, 2)]):
            trials[setting] = measure(in_ray_data(setting), expected).rate
            print(f"  Ray Data, {setting}: {trials[setting]:,.0f} images/s", flush=True)
        best = max(trials, key=trials.__getitem__)

        with Pool(cores, "cpu") as divided:
            divided.map(op, distinct * cores, layout="NHWC")

            def time_ray_data() -> Timing:
                timing = measure(in_ray_data(best), expected)
                time.sleep(0.3)  # for its actors to end
                return timing

            sides = {
                "Ray Data": time_ray_data,
                "Pool()": lambda: measure(pool.imap_unordered(op, batches, layout="NHWC"), expected),
                f"Pool({cores})": lambda: measure(divided.imap_unordered(op, batches, layout="NHWC"), expected),
            }
            timings = run_interleaved(sides, options.rounds)

    print(f"Medians of {options.rounds} rounds, with Ray Data at {best}. Every result was checked.")
    print(f"  {'':<9} {'images/s':>8} {'x Ray Data':>11} {'whole call':>11}  each round")
    for side, runs in timings.items():
        rate, seconds = map(statistics.median, zip(*runs, strict=True))
        lead = speed_ratio([1 / run.rate for run in runs], [1 / run.rate for run in timings["Ray Data"]]).median
        print(f"  {side:<9} {rate:8,.0f} {lead:11.2f} {seconds:9.1f} s ", *(f"{own.rate:,.0f}" for own in runs))
    print(f"Load average: {load_before:.1f} before, {os.getloadavg()[0]:.1f} after.")


if __name__ == "__main__":
    main()
