"""Encodes a model's outputs as Arrow columns."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.storage.arrow import nested, numbers, texts

# For each column that holds an output: its dtype, and its number of axes after the batch.
OutputSchema = dict[str, tuple[str, int]]


class ColumnEncoder(NamedTuple):
    outputs: tuple[str, ...]
    order: tuple[int, int, int, int]  # transposes 4-D results to the layout in which they are stored
    top_k: int | None
    labels: tuple[str, ...] | None

    def schema(self, shapes: Mapping[str, tuple[tuple[int, ...], np.dtype]], rows: int) -> OutputSchema:
        """Raises `InputError` for results that cannot be written."""
        for name in self.outputs:
            shape, dtype = shapes[name]
            if shape[:1] != (rows,):
                raise InputError(
                    f"the output {name!r} has the shape {shape} for a batch of {rows}, and so no row for each input. "
                    "Choose others with --outputs"
                )
            if _stored_dtype(dtype).kind not in "biuf":
                raise InputError(f"the output {name!r} is {dtype}, which Parquet cannot hold")
            if self.top_k:
                self._check_scores(name, shape[1:], self.top_k)
        return {name: (_stored_dtype(shapes[name][1]).name, len(shapes[name][0]) - 1) for name in self.outputs}

    def _check_scores(self, name: str, shape: tuple[int, ...], top_k: int) -> None:
        classes = math.prod(shape)
        if classes != max(shape, default=0):
            raise InputError(f"--top-k needs a score for each class, but a row of {name!r} has the shape {shape}")
        if top_k > classes:
            raise InputError(f"--top-k is {top_k}, but {name!r} has {classes} classes")
        if self.labels is not None and len(self.labels) != classes:
            raise InputError(f"there are {len(self.labels)} labels, but {name!r} has {classes} classes")

    def encode(self, results: Mapping[str, np.ndarray]) -> dict[str, pa.Array]:
        arrays = {name: results[name].astype(_stored_dtype(results[name].dtype), copy=False) for name in self.outputs}
        if self.top_k:
            (scores,) = arrays.values()
            return self._top_k(scores.reshape(len(scores), -1))
        stored = {name: array.transpose(self.order) if array.ndim == 4 else array for name, array in arrays.items()}
        return {self._column_name(name): nested(numbers(array), array.shape) for name, array in stored.items()}

    def _column_name(self, name: str) -> str:
        if name == "id":
            while name in self.outputs:
                name += "_"
        return name

    def _top_k(self, scores: np.ndarray) -> dict[str, pa.Array]:
        # A stable sort of the reversed scores, reversed again: ties keep their order, and NaN comes first.
        ascending = np.argsort(scores[:, ::-1], axis=1, kind="stable")
        classes = (scores.shape[1] - 1 - ascending[:, ::-1][:, : self.top_k]).astype(np.int32)
        flat = {"top_classes": numbers(classes), "top_scores": numbers(np.take_along_axis(scores, classes, 1))}
        if self.labels is not None:
            flat["top_labels"] = texts(self.labels[number] for number in classes.flat).cast(pa.string())
        return {name: nested(values, classes.shape) for name, values in flat.items()}


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """Many readers of Parquet know no float narrower than 32 bits."""
    return np.dtype(np.float32) if dtype.kind in "fV" and dtype.itemsize < 4 else dtype
