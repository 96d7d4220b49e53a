"""Whether a device can build and run a kernel at all, so that "auto" can pass over one that cannot."""

from collections.abc import Callable

import numpy as np

from clserve.errors import DeviceError, UnusableDeviceError
from clserve.graph.target import FP32_LIMIT
from clserve.ops import Conv, Op


def check_convolution(run: Callable[[Op, np.ndarray], object]) -> None:
    """`run` takes NCHW. The layer is grouped so that every precision computes it with a portable kernel, in fp32."""
    random = np.random.default_rng(0)
    op = Conv(weight=random.standard_normal((16, 3, 3, 3), np.float32), groups=2, activation="tanh")
    x = random.standard_normal((1, 6, 6, 6), np.float32) / 8
    expected = np.asarray(op.reference(x))
    try:
        error = np.linalg.norm(np.asarray(run(op, x)) - expected) / np.linalg.norm(expected)
    except DeviceError as failure:
        raise UnusableDeviceError(str(failure)) from failure
    if not error < FP32_LIMIT:
        raise UnusableDeviceError(f"a convolution gave a wrong result (relative error {error:.1e})")
