"""Batches as users pass them, and whether they fit an op."""

import os
from collections.abc import Mapping
from itertools import product
from typing import Any, Protocol, TypeVar, get_args

import numpy as np

from clserve.errors import InputError
from clserve.ops.fields import to_numpy
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT32, Layout, Spec

Specs = Spec | dict[str, Spec]
Batch = np.ndarray | dict[str, np.ndarray]
Given = Spec | Mapping[str, Spec | np.ndarray]  # what a plan depends on: inputs' specs, and parameters' data
T = TypeVar("T")


def each(one_or_several: T | Mapping[str, T]) -> list[T]:
    return list(one_or_several.values()) if isinstance(one_or_several, Mapping) else [one_or_several]


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read-only zeros that take no memory, for where only the shape and dtype count."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def by_name(batch: Batch) -> dict[str | None, np.ndarray]:
    """A lone array has the name None."""
    return dict(batch.items()) if isinstance(batch, dict) else {None: batch}


def from_names(arrays: Mapping[str | None, np.ndarray]) -> Batch:
    """The inverse of `by_name`."""
    return arrays[None] if None in arrays else {str(name): array for name, array in arrays.items()}


class _Op(Protocol):
    """The part of `Op` that a batch is checked against."""

    @property
    def label(self) -> str: ...
    @property
    def _inputs(self) -> Mapping[str, bool]: ...
    @property
    def _takes_dict(self) -> bool: ...
    def _infer(self, x: Any) -> Specs: ...
    def _keeps_rows_apart(self, rank: int) -> bool: ...


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or layout not in get_args(Layout):
        raise InputError(f"layout must be 'NCHW' or 'NHWC', got {layout!r}")


def as_batch(op: _Op, batch: object) -> Batch:
    """An array, or for a model that takes several, a dict in the order of its inputs."""
    names = list(op._inputs)
    if names and isinstance(batch, Mapping) and set(batch) != set(names):
        raise InputError(f"{op.label} has the inputs {names}, but the batch is a dict with the keys {list(batch)}")
    if not op._takes_dict:
        if isinstance(batch, Mapping) and len(batch) != 1:
            raise InputError(f"this op has one input, but the batch is a dict with the keys {list(batch)}")
        return _numbers(each(batch)[0], fewest_axes=1)
    if not isinstance(batch, Mapping) and len(names) != 1:
        raise InputError(f"{op.label} has several inputs. Pass a dict with the keys {names}")
    return {name: _numbers(batch[name] if isinstance(batch, Mapping) else batch, fewest_axes=0) for name in names}


def as_files(op: _Op, batch: object) -> list[bytes]:
    """For an op that takes encoded images."""
    expected = f"{op.label} takes a list of encoded images, as bytes"
    if isinstance(batch, bytes | bytearray | memoryview):
        raise InputError(f"{expected}, but the batch is a single one. Pass [image]")
    # NumPy's own strings of bytes lose their trailing zeros.
    if not isinstance(batch, list | tuple) and not (
        isinstance(batch, np.ndarray) and batch.dtype == "O" and batch.ndim
    ):
        raise InputError(f"{expected}, got {type(batch).__name__}")
    for position, file in enumerate(batch):
        if not isinstance(file, bytes | bytearray | memoryview):
            advice = ". Read the file first" * isinstance(file, str | os.PathLike)
            raise InputError(f"{expected}, but has a {type(file).__name__} at position {position}{advice}")
    return list(map(bytes, batch))


def _numbers(given: object, fewest_axes: int) -> np.ndarray:
    """As a NumPy array, which may share the caller's memory and have any strides."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise InputError("expected a plain array, got one with masked elements. Pass batch.filled(value)")
    if isinstance(given, list | tuple) and given and isinstance(given[0], bytes):
        raise InputError("expected an array of numbers, got a list of bytes. For images, start with ops.DecodeImage")
    try:
        array = to_numpy(given)
    except ValueError as error:
        raise InputError(f"the batch is not usable: {error}") from error
    if not fewest_axes <= array.ndim <= MAX_RANK:
        raise InputError(f"expected a batch with {fewest_axes} to {MAX_RANK} axes, got {array.ndim}")
    return array


def row_count(batch: Batch) -> int:
    return next((len(array) for array in each(batch) if array.ndim), 1)


def describe(op: _Op, batch: Batch, layout: Layout) -> Given:
    if not isinstance(batch, dict):
        return Spec.of(batch, layout)
    return {
        name: array.astype(array.dtype.newbyteorder("="), copy=False) if op._inputs[name] else Spec.of(array, layout)
        for name, array in batch.items()
    }


def check_batch(op: _Op, batch: Batch, layout: Layout) -> Specs:
    """The shapes and dtypes of the results, or an `InputError` that names the likely mistake."""
    check_layout(layout)
    try:
        return op._infer(describe(op, batch, layout))
    except InputError as error:
        if isinstance(batch, dict):
            raise InputError(f"{op.label} cannot take this batch: {error}.") from error.__cause__
        given = f"{batch.dtype} batch of shape {batch.shape}" + f" ({layout})" * (batch.ndim == 4)
        hint = _likely_mistake(op, batch, layout)
        raise InputError(f"{op.label} cannot take this {given}: {error}.{hint}") from error.__cause__


def may_split_rows(op: _Op, rank: int) -> bool:
    """`op.rows_independent` for arrays of any rank: two pairs of `pads` reach the rows of a 2-D array."""
    return op._keeps_rows_apart(rank)


def _likely_mistake(op: _Op, array: np.ndarray, layout: Layout) -> str:
    other: Layout = "NHWC" if layout == "NCHW" else "NCHW"

    def fits(view: np.ndarray, as_layout: Layout, dtype: np.dtype = array.dtype) -> bool:
        try:
            op._infer(Spec(Spec.of(view, as_layout).shape, dtype.newbyteorder("=")))
        except InputError:
            return False
        return True

    if array.ndim == 3 and any(fits(array[None], *way) for way in product((layout, other), (array.dtype, FLOAT32))):
        return " If this is a lone image, add a batch axis: image[None]."
    if array.ndim != 4:
        return ""
    advice = f' It would fit as {other}: if that is its layout, pass layout="{other}".'
    if fits(array, other):
        return advice
    if array.dtype.kind in "iu" and fits(array, other, FLOAT32) and not fits(array, layout, FLOAT32):
        return f"{advice} Integers also need ops.Normalize in front."
    return ""
