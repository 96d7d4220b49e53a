"""One op for all the cluster tests, since each new kernel takes a while to compile."""

import time

import numpy as np

from clserve import ops

_random = np.random.default_rng(0)
WEIGHT = _random.standard_normal((16, 3, 3, 3), dtype=np.float32)
CONV = ops.Conv(weight=WEIGHT, padding=1)


def batch(seed, rows=2, size=8):
    return np.random.default_rng(seed).standard_normal((rows, 3, size, size), dtype=np.float32)


def batches(count, **shape):
    return [batch(seed, **shape) for seed in range(count)]


def assert_right(results, inputs, tolerance=1e-5):
    for result, given in zip(results, inputs, strict=True):
        expected = CONV.reference(given)
        assert result.shape == expected.shape
        assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
