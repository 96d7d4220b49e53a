"""The intermediate representation of every op: primitives over values of known shape."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clserve.ops.batches import Given, Specs, each
from clserve.ops.spec import Spec


class Value:
    """A tensor. It has `data` if that is known when a plan is made."""

    def __init__(self, spec: Spec, data: np.ndarray | None = None, key: Hashable = None) -> None:
        self.spec = spec
        self.data = data
        self._key = key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return len(self.spec.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def key(self) -> Hashable:
        """What identifies a constant's data. It is hashed once."""
        if self._key is None:
            assert self.data is not None
            distinct = unbroadcast(self.data)
            content = np.ascontiguousarray(distinct).reshape(-1).view(np.uint8)
            self._key = distinct.dtype, self.shape, distinct.shape, hashlib.sha256(content.data).digest()
        return self._key


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """The view that `array` was broadcast from, with the same rank. Any other array is returned as it is."""
    if array.size < 2 or 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def constant(data: object, dtype: np.dtype | type | None = None, key: Hashable = None) -> Value:
    """The value has `dtype`. Floats keep their own precision until a kernel needs them."""
    array = np.asarray(data)
    declared = array.dtype if dtype is None else np.dtype(dtype)
    if not (array.dtype.kind == declared.kind == "f"):
        array = array.astype(np.float64 if declared.kind == "f" else declared, copy=False)
    return Value(Spec(array.shape, declared), array, key)


Values = Value | dict[str, Value]


def values_of(given: Given) -> Values:
    if isinstance(given, Spec):
        return Value(given)
    return {name: Value(x) if isinstance(x, Spec) else constant(x) for name, x in given.items()}


def identity(given: Given) -> Hashable:
    """What a plan depends on: each input's shape and dtype, and each parameter's data."""
    return tuple(x.spec if x.data is None else x.key for x in each(values_of(given)))


@dataclass(frozen=True, eq=False)
class Primitive:
    """What a node computes. The kinds are in primitives.py."""

    axes: tuple[int, ...] = ()  # the axes that it works along

    def output_axis(self, position: int, axis: int) -> int | None:
        """The output axis that maps one to one to this axis of an input, or None if its elements are mixed."""
        return None if axis in self.axes else axis

    def flops(self, inputs: Sequence[Value], output: Value) -> int:
        """Only convolutions and matrix products count."""
        return 0


class Node(NamedTuple):
    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layers: tuple[str, ...]  # the user's layers that it computes

    @property
    def output(self) -> Value:
        """The first one, which is the only one for most primitives."""
        return self.outputs[0]


class Graph(NamedTuple):
    """Nodes in the order that they run."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    conditions: tuple[Hashable, ...] = ()  # what a model's branches were chosen by, for these shapes
    shape_numbers: tuple[tuple[Hashable, np.ndarray | tuple[int, ...]], ...] = ()  # see `Tracer.shape_numbers`
    output_names: tuple[str, ...] = ()  # if the op returns a dict

    @property
    def result_specs(self) -> Specs:
        specs = [y.spec for y in self.outputs]
        return dict(zip(self.output_names, specs, strict=True)) if self.output_names else specs[0]

    def without_unused_nodes(self) -> "Graph":
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return self._replace(nodes=tuple(reversed(kept)))

    def readers(self) -> Counter[Value]:
        """How many nodes read each value. Being an output counts as one more."""
        return Counter([*(value for node in self.nodes for value in set(node.inputs)), *self.outputs])


def joined(*layers: Iterable[str]) -> tuple[str, ...]:
    """The layers of several nodes, in order and without duplicates."""
    return tuple(dict.fromkeys(name for names in layers for name in names))
