"""Builds a graph through NumPy-like calls, each of which checks its shapes."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.expression import call
from clserve.graph.graph import Graph, Node, Primitive, Value, constant
from clserve.ops import Normalize, Pad
from clserve.ops.interface import fill_value, infer, pad_pairs, reduction_of, window_axes
from clserve.ops.pooling import Pooling, WindowPooling
from clserve.ops.spec import Spec, is_float, is_narrow_float

Operand = Value | float
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)


class Tracer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.conditions: list[Hashable] = []
        # The shape of each tensor of a model, and the data of each small result of its shape arithmetic.
        self.shape_numbers: dict[Hashable, np.ndarray | tuple[int, ...]] = {}
        self._layers: tuple[str, ...] = ()

    def graph(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        numbers = tuple(self.shape_numbers.items())
        return Graph(tuple(self.nodes), tuple(inputs), tuple(outputs), tuple(self.conditions), numbers)

    @contextlib.contextmanager
    def naming(self, *layers: str) -> Iterator[None]:
        """Nodes that are added meanwhile compute these layers."""
        outer, self._layers = self._layers, layers
        try:
            yield
        finally:
            self._layers = outer

    def add(self, primitive: Primitive, inputs: Sequence[Value], *specs: Spec) -> tuple[Value, ...]:
        self.nodes.append(Node(primitive, tuple(inputs), tuple(map(Value, specs)), self._layers))
        return self.nodes[-1].outputs

    def emit(
        self, primitive: Primitive, inputs: Sequence[Value], shape: Sequence[int], dtype: np.dtype | None = None
    ) -> Value:
        return self.add(primitive, inputs, Spec(tuple(shape), inputs[0].dtype if dtype is None else dtype))[0]

    def producer(self, x: Value) -> Node | None:
        return None if x.data is not None else next((node for node in reversed(self.nodes) if x in node.outputs), None)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """One size may be -1."""
        sizes = [int(size) for size in shape]
        if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = x.spec.size // others
        if min(sizes, default=0) < 0 or math.prod(sizes) != x.spec.size:
            raise InputError(f"the shape {x.shape} cannot become {tuple(map(int, shape))}")
        if tuple(sizes) == x.shape:
            return x
        if x.data is not None:
            return constant(x.data.reshape(sizes), x.dtype, (x.key, "reshape", *sizes))
        return self.emit(p.Reshape(), [x], sizes)

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = tuple(axis_of(x, axis) for axis in order)
        if sorted(order) != list(range(x.rank)):
            raise InputError(f"{order} is not an order of {x.rank} axes")
        if order == tuple(range(x.rank)):
            return x
        if x.data is not None:
            return constant(x.data.transpose(order), x.dtype, (x.key, "transpose", *order))
        return self.emit(p.Transpose(order), [x], [x.shape[axis] for axis in order])

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        shape = broadcast(x.shape, tuple(shape))
        x = self.with_rank(x, len(shape))
        return x if shape == x.shape else self.emit(p.Expand(), [x], shape)

    def slice(self, x: Value, axis: int, indices: range) -> Value:
        if x.data is not None:
            return constant(x.data.take(np.array(indices, int), axis), x.dtype, (x.key, "slice", axis, indices))
        primitive = p.Slice(
            (axis,), start=indices.start if indices else 0, step=indices.step if len(indices) > 1 else 1
        )
        return self.emit(primitive, [x], resized(x.shape, axis, len(indices)))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.spec.size] or parts
        if len({(part.rank, resized(part.shape, axis, 0)) for part in parts}) > 1:
            raise InputError(f"the shapes {[part.shape for part in parts]} cannot be joined along axis {axis}")
        return self.emit(p.Concat((axis,)), parts, resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts)))

    def gather(self, x: Value, indices: Value, axis: int, checked: bool = False) -> Value:
        """With `checked`, an index that is only known on the device is checked there."""
        size, count = x.shape[axis], indices.spec.size
        known = indices.data
        check_indices(indices, size)
        positions = _as_range(known.reshape(-1).astype(INT64) % size) if known is not None and count else None
        if positions is not None:
            taken = x if positions == range(size) else self.slice(x, axis, positions)
        else:
            primitive = p.Gather((axis,), checked=checked and known is None)
            taken = self.emit(primitive, [x, self.reshape(indices, [count])], resized(x.shape, axis, count))
        return self.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def apply(self, function: str, *operands: Operand, dtype: np.dtype | None = None) -> Value:
        """Operands broadcast. Numbers, and by default the result, have the dtype of the first tensor."""
        first = next(x.dtype for x in operands if isinstance(x, Value))
        values = [x if isinstance(x, Value) else constant(x, first) for x in operands]
        shape, dtype = broadcast(*(x.shape for x in values)), first if dtype is None else dtype
        primitive = p.Elementwise(expression=call(function, [x.dtype for x in values], dtype))
        return self.emit(primitive, [self.with_rank(x, len(shape)) for x in values], shape, dtype)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.apply("nonzero" if dtype.kind == "b" else "cast", x, dtype=dtype)

    def reduce(self, kind: p.ReduceKind, x: Value, axes: Sequence[int]) -> Value:
        """The axes stay, with a size of 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if not axes:
            return self.apply("abs", x) if kind == "root_mean_square" else x
        if x.spec.size == 0:
            lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
            nothing = {"sum": 0, "product": 1, "max": lowest, "min": math.inf}.get(kind, math.nan)
            return self.expand(constant(nothing, x.dtype), shape)
        return self.emit(p.Reduce(tuple(sorted(axes)), kind=kind), [x], shape)

    def arg_reduce(self, x: Value, axis: int, largest: bool, last: bool = False) -> Value:
        if x.shape[axis] == 0:
            raise InputError(f"axis {axis} is empty")
        return self.emit(p.ArgReduce((axis,), largest=largest, last=last), [x], resized(x.shape, axis, 1), INT64)

    def matmul(self, a: Value, b: Value) -> Value:
        """Multiplies matrices, or stacks of them. A constant `b` makes it a dense layer."""
        shape = self.product_shape(a, b)
        if b.data is not None and b.rank == 2 and b.spec.size and is_narrow_float(b.dtype):
            return self.emit(self.dense(a, b), [a], shape)
        rank = len(shape)
        return self.emit(p.MatMul((rank - 2, rank - 1)), [self.with_rank(a, rank), self.with_rank(b, rank)], shape)

    @staticmethod
    def product_shape(a: Value, b: Value) -> tuple[int, ...]:
        if a.shape[-1] != b.shape[-2]:
            raise InputError(f"the shapes {a.shape} and {b.shape} cannot be multiplied as matrices")
        return *broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]

    def dense(self, a: Value, b: Value) -> p.Convolve:
        """The primitive that multiplies `a` by a constant matrix."""
        weight, outputs = self.reshape(self.transpose(b, (1, 0)), (*b.shape[::-1], 1, 1)), b.shape[1]
        return p.Convolve((a.rank - 1,), weight=weight, scale=np.ones(outputs), bias=np.zeros(outputs))

    def layer(self, op: Pad | Pooling | Normalize, x: Value) -> Value:
        y = infer(op, x.spec)
        assert isinstance(y, Spec)
        return self.add(_primitive_of(op, x), [x], y)[0]


def _primitive_of(op: Pad | Pooling | Normalize, x: Value) -> Primitive:
    match op:
        case Pad():
            pairs = pad_pairs(op, x.rank)
            axes = tuple(axis for axis, pair in enumerate(pairs) if pair != (0, 0))
            return p.PadOrCrop(axes, pairs=pairs, mode=op.mode, fill=fill_value(op, x.dtype))
        case Normalize():
            mean, std = (np.broadcast_to(values, x.shape[1]) for values in (op.mean, op.std))
            with np.errstate(over="ignore"):
                affine = np.stack(np.broadcast_arrays(op.scale, mean, 1 / std, 0), axis=1).astype(np.float32)
            return p.ScaleChannels((1, 2, 3), affine=affine)
        case WindowPooling():
            return p.WindowReduce(
                (1, 2, 3),
                kind=reduction_of(op),
                window=window_axes(op, (x.shape[2], x.shape[3])),
                counts_padding=getattr(op, "count_include_pad", False),
                zero_point=op.zero_point,
            )
    return p.Reduce((2, 3), kind=reduction_of(op))


def check_indices(indices: Value, size: int) -> None:
    """Raises `InputError` if an index is known to be outside an axis of this size."""
    known = indices.data
    if indices.spec.size and (size == 0 or (known is not None and not -size <= known.min() <= known.max() < size)):
        raise InputError(f"an index is outside an axis of {size}")


def _as_range(positions: np.ndarray) -> range | None:
    """The positions as a range, or None unless they are evenly spaced."""
    first = int(positions[0])
    step = int(positions[1]) - first if len(positions) > 1 else 1
    return range(first, first + step * len(positions), step) if step and (np.diff(positions) == step).all() else None


def without_repeats(array: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to this one."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array


def axis_of(x: Value, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise InputError(f"a tensor of shape {x.shape} has no axis {axis}")
    return int(axis) % x.rank


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None
