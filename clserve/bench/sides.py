"""The sides of a comparison: each runs the same workload in one library, and is checked and then timed."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from clserve.bench.timing import run_interleaved, time_calls
from clserve.graph.target import Precision
from clserve.ops import GlobalMaxPool, MaxPool, Op, Pad
from clserve.ops.spec import Layout

_IDLE_SECONDS = 0.015  # longer than a tick of the clock that counts the threads' CPU time
_IDLE_CHECKS = 30
_MIN_CALLS = 3
# Both results carry rounding errors, and at full precision cuDNN may choose Winograd's method or an FFT.
_LIMITS = {"fp32": 1e-4, "tf32": 4e-3, "fp16": 4e-3}
_EXACT_OPS = (Pad, MaxPool, GlobalMaxPool)


class Workload(NamedTuple):
    op: Op
    batch: np.ndarray
    layout: Layout

    @property
    def checked_rows(self) -> list[int]:
        """The rows on which results are compared. Comparing a whole GPU batch would take seconds."""
        return sorted({0, len(self.batch) // 2, len(self.batch) - 1})


class Side(NamedTuple):
    """One library, ready to run the workload."""

    result: np.ndarray  # its checked rows, in the workload's layout
    time_block: Callable[[], list[float]]  # warms up, and gives seconds for each call of a short block


class Effort(NamedTuple):
    rounds: int
    block_seconds: float  # of calls timed from the host
    block_calls: int  # timed on a device


THOROUGH = Effort(rounds=4, block_seconds=0.04, block_calls=25)
QUICK = Effort(rounds=1, block_seconds=0.02, block_calls=10)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """In the L2 norm. It avoids `linalg.norm`, which would leave the threads of BLAS spinning."""
    if result.shape != expected.shape:
        return math.inf
    wide = expected.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        difference = np.square(np.where(result == wide, 0, result - wide)).sum()
        return float(np.sqrt(difference / np.square(wide[np.isfinite(wide)]).sum())) if difference else 0.0


def disagreement(op: Op, precision: Precision, result: np.ndarray, expected: np.ndarray) -> str | None:
    """How the results of one layer differ, or None if they agree."""
    if result.shape != expected.shape:
        return f"shape {result.shape} against {expected.shape}"
    error, limit = relative_error(result, expected), 0 if isinstance(op, _EXACT_OPS) else _LIMITS[precision]
    return None if error <= limit else f"relative error {error:.2g}, and the limit is {limit:g}"


def interleaved_medians(sides: Mapping[str, Side], rounds: int) -> dict[str, float]:
    blocks = run_interleaved({name: side.time_block for name, side in sides.items()}, rounds)
    return {name: statistics.median(itertools.chain(*seconds)) for name, seconds in blocks.items()}


def host_side(call: Callable[[], np.ndarray], workload: Workload, effort: Effort) -> Side:
    return Side(call()[workload.checked_rows], lambda: time_on_host(call, effort))


def time_on_host(call: Callable[[], object], effort: Effort) -> list[float]:
    _wait_until_idle()
    call()
    return time_calls(call, _MIN_CALLS, effort.block_seconds)


def _wait_until_idle() -> None:
    """ONNX Runtime's and PyTorch's threads spin after a call, and would take cores from the next side."""
    for _ in range(_IDLE_CHECKS):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return
