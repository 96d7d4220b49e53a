"""A device tensor of any rank, as strides into memory, so that transposing, slicing and broadcasting move nothing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clserve.kernels.launch import Constant, Memory
from clserve.ops.spec import Layout, Spec

Order = tuple[int, ...]  # the axes from the slowest in memory to the fastest
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


class Tensor(NamedTuple):
    memory: Memory | Constant
    spec: Spec  # with the dtype as stored
    strides: tuple[int, ...]  # in elements
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def order(self) -> Order:
        """An axis of size 1 fits anywhere, so the usual orders are tried first."""
        rank = len(self.shape)
        steps = [abs(stride) * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        for order in (channels_last(rank), row_major(rank))[:: -1 if rank < 4 else 1]:
            known = [steps[axis] for axis in order if steps[axis]]
            if known == sorted(known, reverse=True):
                return order
        return tuple(sorted(range(rank), key=lambda axis: -(steps[axis] or math.inf)))

    @property
    def nearest_layout(self) -> Order:
        """NHWC or row-major, for kernels that take only these."""
        return NHWC if len(self.shape) == 4 and self.order[-1] == 1 else row_major(len(self.shape))

    def is_dense(self, order: Order) -> bool:
        wanted = dense_strides(self.shape, order)
        fits = (size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))
        return self.offset == 0 and all(fits)

    def pitch(self, order: Order) -> int:
        """The distance between rows along the fastest axis, if they are contiguous and evenly spaced. Else 0."""
        ordered = self.transposed(order)
        length, rows = ordered.shape[-1], merged_axes(ordered.shape[:-1], [ordered.strides[:-1]])
        pitch = rows[0][1][0] if rows else length
        return pitch if len(rows) <= 1 and pitch >= length and (length == 1 or ordered.strides[-1] == 1) else 0

    def transposed(self, order: Sequence[int]) -> "Tensor":
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self._with(shape, strides)._replace(offset=self.offset + start * self.strides[axis])

    def expanded(self, shape: Sequence[int]) -> "Tensor":
        return self._with(shape, [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)])

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """None where the elements would have to move."""
        if self.spec.size == 0:
            return self._with(shape, [0] * len(shape))
        runs = [(size, strides[0]) for size, strides in merged_axes(self.shape, [self.strides])]
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._with(shape, strides[::-1])

    def _with(self, shape: Sequence[int], strides: Sequence[int]) -> "Tensor":
        return Tensor(self.memory, Spec(tuple(shape), self.dtype), tuple(strides), self.offset)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


def order_of(layout: Layout, rank: int) -> Order:
    return NHWC if layout == "NHWC" and rank == 4 else row_major(rank)


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def dense_tensor(memory: Memory | Constant, spec: Spec, order: Order) -> Tensor:
    return Tensor(memory, spec, dense_strides(spec.shape, order))


def new_tensor(spec: Spec, order: Order) -> Tensor:
    return dense_tensor(Memory(spec.size, spec.dtype.itemsize), spec, order)


def around(shape: Sequence[int], order: Order, first: int, last: int) -> tuple[int, int]:
    """The elements of a dense tensor outside, and those inside, a run of axes that are adjacent in memory."""
    sizes = [shape[axis] for axis in order]
    return math.prod(sizes[: order.index(first)]), math.prod(sizes[order.index(last) + 1 :])


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The size and every tensor's stride for each axis, with neighbours merged where all the tensors allow it."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes
