"""Analyses the indices of gathers and scatters, of which exporters make most from shapes alone.

`x[arange(batch), i]` is exported with the row numbers among its indices. Once they are recognised, the rows are an
ordinary axis again: no constant depends on the batch size, and the rows can be shown to be independent.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.graph import Node, Value, constant
from clserve.graph.tracer import Tracer, check_indices, without_repeats


def simplified(t: Tracer, indices: Value) -> Value:
    """A constant that broadcasts to the indices, if they are one or a view of one. Else the indices themselves."""
    data = _data_of(t, indices)
    return indices if data is None else constant(without_repeats(data), np.int64)


def _data_of(t: Tracer, x: Value) -> np.ndarray | None:
    if x.data is not None:
        return x.data
    match t.producer(x):
        case Node(p.Expand(), (source,)) if (data := _data_of(t, source)) is not None:
            return np.broadcast_to(data, x.shape)
        case Node(p.Reshape(), (source,)) if (data := _data_of(t, source)) is not None:
            return data.reshape(x.shape)
    return None


def coordinates_of(t: Tracer, indices: Value) -> list[Value]:
    """Splits the last axis of GatherND's or ScatterND's indices. Each part broadcasts to the other axes."""
    last, parts = indices.rank - 1, [indices]
    match t.producer(indices):
        case Node(p.Concat(axes=axes), inputs) if axes == (last,):
            parts = list(inputs)
    coordinates = []
    for part in parts:
        data = _data_of(t, part)
        for i in range(part.shape[-1]):
            if data is not None:
                coordinates.append(constant(without_repeats(data[..., i]), np.int64))
            else:
                column = t.slice(part, last, range(i, i + 1)) if part.shape[-1] > 1 else part
                coordinates.append(t.reshape(column, part.shape[:-1]))
    return coordinates


def counting(shape: Sequence[int], axis: int) -> Value:
    """Each position's coordinate on one axis, as a constant that broadcasts to `shape`."""
    return constant(np.arange(shape[axis]).reshape([-1 if other == axis else 1 for other in range(len(shape))]))


def long_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size > 1]


def flat_index(t: Tracer, coordinates: Sequence[Value], sizes: Sequence[int]) -> Value:
    """The row-major position among axes of these sizes. With several axes, each coordinate is checked here."""
    if 0 in sizes:
        raise InputError("an index is outside an axis of 0")
    if len(coordinates) == 1:
        return coordinates[0]
    known, terms = np.zeros((1,) * coordinates[0].rank, np.int64), []
    for axis, (coordinate, size) in enumerate(zip(coordinates, sizes, strict=True)):
        stride = math.prod(sizes[axis + 1 :])
        if coordinate.data is None:  # the lookup also wraps negative indices
            terms.append(t.gather(constant(np.arange(size) * stride), coordinate, 0, checked=True))
        else:
            check_indices(coordinate, size)
            known = known + coordinate.data % size * stride
    return functools.reduce(functools.partial(t.apply, "add"), terms, constant(known))
