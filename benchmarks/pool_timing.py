"""What the pool's benchmarks share: an op, and timed runs whose results are checked."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from clserve import ops
from clserve.bench.timing import run_interleaved, timed


def random_conv(seed: int, inputs: int, outputs: int, stride: int = 1) -> ops.Conv:
    weight = np.random.default_rng(seed).standard_normal((outputs, inputs, 3, 3), dtype=np.float32)
    return ops.Conv(weight=weight / (3 * inputs**0.5), stride=stride, padding=1, activation="relu")


def check(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    for index, (result, right) in enumerate(zip(results, expected, strict=True)):
        if result.shape != right.shape or not np.linalg.norm(result - right) <= 1e-5 * np.linalg.norm(right):
            raise SystemExit(f"Result {index} is wrong.")


def interleave(
    sides: Mapping[str, Callable[[], list[np.ndarray]]], expected: Sequence[np.ndarray], rounds: int
) -> dict[str, list[float]]:
    """Each side's seconds in each round, after one to warm up. Every result is checked."""

    def checked_seconds(side: Callable[[], list[np.ndarray]]) -> float:
        seconds, results = timed(side)
        check(results, expected)
        return seconds

    return run_interleaved({name: partial(checked_seconds, side) for name, side in sides.items()}, rounds, warm_up=1)


def machine() -> str:
    return f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start"
