"""A first-use check of the tensor-core kernel. It compares with the reference, which needs no program built."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clserve.graph.target import FP32_LIMIT, REDUCED_LIMIT, Target
from clserve.ops import Conv, Op


def tensor_core_fault(target: Target, run: Callable[[Op, np.ndarray, Target], np.ndarray]) -> str | None:
    """What is wrong with the tensor-core kernel's result, or None. `run` takes an NHWC batch."""
    random = np.random.default_rng(0)
    op = Conv(weight=random.standard_normal((64, 64, 3, 3), np.float32), padding=1)
    x = random.standard_normal((2, 9, 11, 64), np.float32).astype(target.inner_float)
    found = run(op, x, replace(target, family="tensor_core"))
    right = np.asarray(op.reference(x.astype(np.float64), "NHWC"))
    error = np.linalg.norm(found - right) / np.linalg.norm(right)
    limit = FP32_LIMIT if target.precision == "fp32" else REDUCED_LIMIT
    return None if error < limit else f"its result differs from the reference by {error:.1e}"
