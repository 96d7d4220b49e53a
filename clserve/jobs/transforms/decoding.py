"""Decodes a record that holds arrays into one row of a batch."""

import math
from typing import Any, NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.jobs.sources.npy import parse_npy

Row = np.ndarray | dict[str, np.ndarray]
RowShape = tuple[int | None, ...] | None  # None for a free axis, or for an unknown rank


class ArrayDecoder(NamedTuple):
    """Gives a row of the model's input, or of each of its inputs."""

    shapes: dict[str, RowShape]
    one_shape: bool
    keeps_doubles: bool = False  # otherwise float64 is narrowed here, as the device would do anyway

    def __call__(self, row: dict[str, Any]) -> Row:
        if len(self.shapes) > 1:
            return {name: self._as_row(row[name], shape) for name, shape in self.shapes.items()}
        if isinstance(data := row["data"], bytes) and not data:
            raise InputError("the file is empty")
        array = parse_npy(data) if isinstance(data, bytes) else data
        return self._as_row(array, next(iter(self.shapes.values())))

    def _as_row(self, array: np.ndarray, shape: RowShape) -> np.ndarray:
        if shape is not None:
            sizes = [size or 0 for size in shape]
            if array.ndim == len(shape) + 1 and len(array) == 1:  # saved as a batch of one
                array = array[0, ...]
            elif array.ndim <= 1 and array.size == math.prod(sizes) > 0:  # flattened, as is common in tables
                array = array.reshape(sizes)
        wide = array.dtype.kind == "f" and array.dtype.itemsize > 4 and not self.keeps_doubles
        return array.astype(np.float32 if wide else array.dtype.newbyteorder("="), copy=False)
