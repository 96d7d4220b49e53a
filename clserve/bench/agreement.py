"""Checks that two libraries computed the same result, before their speeds are compared."""

import math

import numpy as np

from clserve import ops
from clserve.kernels.target import Precision

# Both results carry rounding errors, and at full precision cuDNN may choose Winograd's method or an FFT.
_LIMITS = {"fp32": 1e-4, "tf32": 4e-3, "fp16": 4e-3}
_EXACT_OPS = (ops.Pad, ops.MaxPool, ops.GlobalMaxPool)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """In the L2 norm. It avoids `linalg.norm`, which would leave the threads of BLAS spinning."""
    if result.shape != expected.shape:
        return math.inf
    wide = expected.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        difference = np.square(np.where(result == wide, 0, result - wide)).sum()
        return float(np.sqrt(difference / np.square(wide[np.isfinite(wide)]).sum())) if difference else 0.0


def disagreement(op: ops.Op, precision: Precision, result: np.ndarray, expected: np.ndarray) -> str | None:
    """How the results of one layer differ, or None if they agree."""
    if result.shape != expected.shape:
        return f"shape {result.shape} against {expected.shape}"
    error, limit = relative_error(result, expected), 0 if isinstance(op, _EXACT_OPS) else _LIMITS[precision]
    return None if error <= limit else f"relative error {error:.2g}, and the limit is {limit:g}"
