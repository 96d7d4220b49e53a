"""A tensor as lines along one axis, for the kernels that include lines.cl."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clserve.graph.tracer import resized
from clserve.kernels.builder import Builder
from clserve.kernels.convert import convert
from clserve.kernels.launch import Constant, Memory
from clserve.kernels.tensor import Tensor, row_major


class Lines(NamedTuple):
    """Two kernel arguments."""

    memory: Memory | Constant
    layout: tuple[int, ...]  # the offset, then the strides of the axes before the line, of the line, and of those after


def lines_of(builder: Builder, x: Tensor, axis: int, shape: Sequence[int] | None = None) -> Lines:
    """The other axes broadcast to `shape`. It is copied only if three strides cannot describe it."""
    x = x.expanded(resized(tuple(shape or x.shape), axis, x.shape[axis]))
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    view = x.reshaped(sizes) or convert(builder, x, row_major(len(x.shape))).reshaped(sizes)
    assert view is not None
    return Lines(view.memory, (view.offset, *view.strides))
