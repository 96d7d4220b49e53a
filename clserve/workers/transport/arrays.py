"""Measures, copies, joins and splits a batch or a result, which is one array or a dict of them."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from clserve.graph.graph import identity
from clserve.ops.base import Op
from clserve.ops.batches import Batch, by_name, check_batch, describe, each, from_names, may_split_rows, row_count
from clserve.ops.spec import Layout


class BatchInfo(NamedTuple):
    batch_bytes: int
    result_bytes: int
    row_signature: Hashable | None  # equal for batches that can be joined, run as one and split again; else None


def signature(op: Op, batch: Batch) -> Hashable:
    """Everything about a batch that `inspect_batch` depends on."""
    return identity(describe(op, batch, "NCHW"))


def inspect_batch(op: Op, batch: Batch, layout: Layout) -> BatchInfo:
    """Raises `InputError` if the op cannot take the batch."""
    results = each(check_batch(op, batch, layout))
    arrays, rows = each(batch), row_count(batch)
    shapes = [*(array.shape for array in arrays), *(result.shape for result in results)]
    by_rows = rows > 0 and all(shape[:1] == (rows,) for shape in shapes)
    mergeable = by_rows and all(may_split_rows(op, array.ndim) for array in arrays)
    result_bytes = sum(result.size * result.dtype.itemsize for result in results)
    row_signature = frozenset((name, x.shape[1:], x.dtype) for name, x in by_name(batch).items())
    return BatchInfo(sum(array.nbytes for array in arrays), result_bytes, row_signature if mergeable else None)


def copy(batch: Batch) -> Batch:
    """Writable, and in memory of its own."""
    return _map(batch, lambda array: np.array(array, order="C"))


def contiguous(batch: Batch) -> Batch:
    return _map(batch, lambda array: np.asarray(array, order="C"))


def join(batches: Sequence[Batch]) -> Batch:
    parts = [by_name(batch) for batch in batches]
    return from_names({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def split(result: Batch, rows: Sequence[int]) -> list[Batch]:
    """Returns copies, so that no caller can reach another's rows or keep them in memory."""
    edges = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [copy(_map(result, operator.itemgetter(slice(start, stop)))) for start, stop in edges]


def _map(batch: Batch, change: Callable[[np.ndarray], np.ndarray]) -> Batch:
    return from_names({name: change(array) for name, array in by_name(batch).items()})
