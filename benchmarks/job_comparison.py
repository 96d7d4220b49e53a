"""Times `clserve run` against other programs that do the same job, and checks that their results agree."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from clserve.bench.timing import run_interleaved, speed_ratio

Timings = dict[str, list[tuple[float, float]]]


class Run(NamedTuple):
    seconds: float  # of the whole command
    rate: float  # the inputs a second that it reports for its loop alone
    results: np.ndarray  # a vector for each input


def compare(sides: dict[str, Callable[[], Run]], rounds: int, limit: float) -> Timings:
    """`limit` is on each vector's relative error."""
    first = None

    def checked_run(side: str) -> tuple[float, float]:
        nonlocal first
        seconds, rate, results = sides[side]()
        first = results if first is None else first
        if not (np.linalg.norm(results - first, axis=1) <= limit * np.linalg.norm(first, axis=1)).all():
            raise SystemExit(f"The results of {side} differ.")
        return seconds, rate

    return run_interleaved({side: partial(checked_run, side) for side in sides}, rounds)


def report(title: str, timings: Timings) -> None:
    print(f"{title}, {os.cpu_count()} cores. Medians, and clserve's speed over each side's.")
    print(f"  {'':<21} {'whole command':>21} {'once started, inputs/s':>24}   each round's seconds")
    own_seconds, own_rates = zip(*timings["clserve run"], strict=True)
    for side, runs in timings.items():
        seconds, rates = zip(*runs, strict=True)
        whole = f"{statistics.median(seconds):12.1f} s {speed_ratio(own_seconds, seconds).median:5.2f}x"
        loop_ratio = speed_ratio([1 / rate for rate in own_rates], [1 / rate for rate in rates]).median
        loop = f"{statistics.median(rates):17,.0f} {loop_ratio:5.2f}x"
        print(f"  {side:<21} {whole} {loop}  ", *(f"{each:.1f}" for each in seconds), flush=True)
