"""Makes Arrow arrays from NumPy and text. `pyarrow.array` would import pandas, which takes half a second."""

import math
from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa


def numbers(values: np.ndarray, is_valid: np.ndarray | None = None) -> pa.Array:
    """All of the values, in C order. They are null outside the mask `is_valid`."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [validity, pa.py_buffer(data)])


def texts(values: Iterable[str]) -> pa.Array:
    data, ends = bytearray(), array("q", [0])
    for value in values:
        data += value.encode(errors="backslashreplace")
        ends.append(len(data))
    return pa.Array.from_buffers(pa.large_string(), len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(data)])


def one_row(values: Sequence[str | bytes | None], schema: pa.Schema) -> pa.RecordBatch:
    """For columns of strings and bytes."""

    def column(value: str | bytes | None, dtype: pa.DataType) -> pa.Array:
        if value is None:
            return pa.nulls(1, dtype)
        data = value.encode() if isinstance(value, str) else value
        return pa.Array.from_buffers(dtype, 1, [None, pa.py_buffer(array("i", [0, len(data)])), pa.py_buffer(data)])

    return pa.RecordBatch.from_arrays(list(map(column, values, schema.types)), schema=schema)


def nested(values: pa.Array, shape: tuple[int, ...], fixed: Sequence[int | None] = ()) -> pa.Array:
    """A list for each row, nested once for each further axis. Its type has only the sizes that `fixed` gives."""
    for axis in reversed(range(1, len(shape))):
        if fixed and fixed[axis - 1]:
            values = pa.FixedSizeListArray.from_arrays(values, shape[axis])
        else:
            offsets = np.arange(math.prod(shape[:axis]) + 1, dtype=np.int32) * shape[axis]
            values = pa.ListArray.from_arrays(numbers(offsets), values)
    return values
