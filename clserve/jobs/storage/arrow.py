"""Makes Arrow arrays from NumPy and text. `pyarrow.array` would import pandas, which takes half a second."""

from array import array
from collections.abc import Iterable

import numpy as np
import pyarrow as pa


def numbers(values: np.ndarray) -> pa.Array:
    """All of the values, in C order."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(data)])


def texts(values: Iterable[str]) -> pa.Array:
    data, ends = bytearray(), array("q", [0])
    for value in values:
        data += value.encode(errors="backslashreplace")
        ends.append(len(data))
    return pa.Array.from_buffers(pa.large_string(), len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(data)])


def nested(values: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """A list for each row, nested once for each further axis. Its type does not depend on the sizes."""
    for axis in reversed(range(1, len(shape))):
        lists = int(np.prod(shape[:axis]))
        values = pa.ListArray.from_arrays(numbers(np.arange(lists + 1, dtype=np.int32) * shape[axis]), values)
    return values
