"""What a node can be. Every layer and ONNX operator is traced into these, and each has a kernel or is a view.

Shapes are in a node's values, not here. All inputs have the rank of the output, except `Reshape`'s and a
`Gather`'s indices.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from clserve.graph.expression import NO_EPILOGUE, Epilogue, Expression
from clserve.graph.graph import Value
from clserve.ops import ConvBN, Op, Quantization
from clserve.ops.fields import Pair


@dataclass(frozen=True, eq=False)
class Primitive:
    axes: tuple[int, ...] = ()  # those that it works along

    def carries(self, position: int, axis: int) -> int | None:
        """The output axis that follows this axis of an input cell for cell, or None if its cells get mixed."""
        return None if axis in self.axes else axis


@dataclass(frozen=True, eq=False)
class Reshape(Primitive):
    pass


@dataclass(frozen=True, eq=False)
class Expand(Primitive):
    pass


@dataclass(frozen=True, eq=False)
class Transpose(Primitive):
    """`axes` is the new order."""

    def carries(self, position: int, axis: int) -> int | None:
        return self.axes.index(axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Primitive):
    start: int
    step: int


@dataclass(frozen=True, eq=False)
class Concat(Primitive):
    """Inputs broadcast along the other axes."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Primitive):
    """The second input lists the indices."""

    checked: bool = False  # they come from the batch, and one outside the axis is an error

    def carries(self, position: int, axis: int) -> int | None:
        return self.axes[0] if position else super().carries(position, axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Primitive):
    expression: Expression


ReduceKind = Literal["sum", "product", "mean", "root_mean_square", "max"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Primitive):
    kind: ReduceKind


@dataclass(frozen=True, eq=False, kw_only=True)
class Locate(Primitive):
    """The index of the largest or smallest value."""

    largest: bool
    last: bool


RescaleKind = Literal["softmax", "log_softmax", "standardize"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescale(Primitive):
    """Shifts and scales each line by its own statistics."""

    kind: RescaleKind
    epsilon: float = 0.0


class Taps(NamedTuple):
    """For each output position on one axis, the inputs that it blends and their weights: both (positions, taps)."""

    indices: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Primitive):
    """Along one axis, or two adjacent ones."""

    taps: tuple[Taps, ...]


@dataclass(frozen=True, eq=False)
class MatMul(Primitive):
    """`axes` are the last two. The others broadcast."""

    def carries(self, position: int, axis: int) -> int | None:
        return None if axis == self.axes[1 - position] else axis


class Window(NamedTuple):
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)  # cells of padding, or those that a transposed convolution crops
    transposed: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolve(Primitive):
    """`epilogue(scale * sum + bias)`, where a second input is the epilogue's residual.

    `axes` starts with the channels. With no other it is a dense layer, and with one other the height is 1.
    """

    weight: Value  # OIHW, or IOHW if transposed
    scale: np.ndarray  # float64, for each output channel
    bias: np.ndarray
    window: Window = field(default_factory=Window)
    groups: int = 1
    epilogue: Epilogue = NO_EPILOGUE
    quantization: Quantization | None = None

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0] if self.window.transposed else self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return len(self.bias)

    @property
    def filters_key(self) -> Hashable:
        return self.weight.key, self.groups, self.window.transposed, self.quantization and self.quantization.weight[1]

    def filters(self) -> np.ndarray:
        """The weight as OIHW, less its zero point."""
        weight = self.weight.data
        assert weight is not None
        if self.window.transposed:
            grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
            weight = grouped.swapaxes(1, 2).reshape(self.out_channels, -1, *self.window.size)
        if self.quantization:
            return np.asarray(weight - np.array(self.quantization.weight[1], np.int32)[:, None, None, None])
        return weight.astype(np.float32) if weight.dtype == np.float16 else weight


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchNorm(Primitive):
    """The second half of a `ConvBN` that cannot be folded. With training outputs it has four."""

    op: ConvBN


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(Primitive):
    """A `Pad`, a pooling or a `Normalize`, which kernels take as it is."""

    op: Op
