"""A tensor as it lies on the device, and the macros with which `storage.cl` reads and writes it."""

from typing import NamedTuple

import numpy as np

from clserve.kernels.launch import Constant, Memory
from clserve.ops.spec import FLOAT16, Layout, Spec, is_plain

_C_TYPES = {
    "b1": "uchar",
    "u1": "uchar",
    "i1": "char",
    "u2": "ushort",
    "i2": "short",
    "u4": "uint",
    "i4": "int",
    "u8": "ulong",
    "i8": "long",
    "f2": "ushort",  # the bits of a half, which need no extension
    "f4": "float",
    "f8": "double",
}


class Tensor(NamedTuple):
    memory: Memory | Constant
    spec: Spec  # with the dtype as stored
    layout: Layout
    spare_channels: int = 0  # zeros after each pixel's channels, so that pixels are aligned
    # Each channel's (scale, mean, 1 / std, 0) that is still to be applied: it rides on the next conversion.
    pending: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def pitch(self) -> int:
        """Elements from one NHWC pixel to the next."""
        return self.shape[1] + self.spare_channels


def new_tensor(spec: Spec, layout: Layout, spare_channels: int = 0) -> Tensor:
    elements = spec.size + (spec.size // spec.shape[1] * spare_channels if spare_channels else 0)
    return Tensor(Memory(elements, spec.dtype.itemsize), spec, layout, spare_channels)


def c_type(dtype: np.dtype) -> str:
    """Formats that NumPy lacks are stored as their codes."""
    return _C_TYPES[f"{dtype.kind if is_plain(dtype) else 'u'}{dtype.itemsize}"]


def storage(source: np.dtype, result: np.dtype, width: int, value: str = "float") -> dict[str, int | str]:
    return {
        "IN_TYPE": c_type(source),
        "IN_IS_HALF": source == FLOAT16,
        "OUT_TYPE": c_type(result),
        "OUT_IS_HALF": result == FLOAT16,
        "VALUE": value,
        "WIDTH": width,
    }
