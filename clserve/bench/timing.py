"""How `clserve bench` and every script in benchmarks/ time one implementation against another."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class SpeedRatio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


def timed(call: Callable[[], T]) -> tuple[float, T]:
    """The call's wall-clock seconds, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def time_calls(call: Callable[[], object], min_calls: int, min_seconds: float = 0) -> list[float]:
    """The seconds of each call, repeated until both minimums are reached."""
    seconds: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(seconds) < min_calls or time.perf_counter() < deadline:
        seconds.append(timed(call)[0])
    return seconds


def run_interleaved(sides: Mapping[str, Callable[[], T]], rounds: int, warm_up: int = 0) -> dict[str, list[T]]:
    """What each side measures in each round, after `warm_up` rounds that are discarded.

    The order rotates, so that a drift in the machine's speed affects all sides alike.
    """
    names = list(sides)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for number in range(warm_up + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(sides[name]())
    return {name: measured[warm_up:] for name, measured in samples.items()}


def speed_ratio(seconds: Sequence[float], baseline: Sequence[float]) -> SpeedRatio:
    """Above 1 is faster than the baseline. Ratios are taken within each round, which cancels slow drift."""
    ratios = [theirs / ours for ours, theirs in zip(seconds, baseline, strict=True)]
    return SpeedRatio(statistics.median(ratios), min(ratios), max(ratios))
