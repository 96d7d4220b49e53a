"""Recognises `x[arange(rows), i]` as the TorchScript exporter writes it: `flatten(x)[arange(rows) * length + i]`.

CLIP's text tower picks each row's last token so, and YOLO its best boxes. The index stays within its row only if
`0 <= i < length`, which is known where `i` comes from an ArgMax or a TopK.
"""

import math
from collections.abc import Iterator

import numpy as np

from clserve.graph import primitives as p
from clserve.graph.expression import Expression, call
from clserve.graph.graph import Graph, Node, Value
from clserve.graph.tracer import INT64, Tracer

_ADD, _QUOTIENT = (call(function, [INT64, INT64], INT64) for function in ("add", "quotient"))

Producers = dict[Value, Node]


def unflatten_gathers(graph: Graph) -> Graph:
    """Replaces each such Gather by a GatherElements, which has the rows as an axis of their own."""
    producers = {y: node for node in graph.nodes for y in node.outputs}
    return graph._replace(nodes=tuple(new for node in graph.nodes for new in _unflattened(node, producers)))


def _unflattened(node: Node, producers: Producers) -> Iterator[Node]:
    is_candidate = isinstance(node.primitive, p.Gather) and node.primitive.axes == (0,)
    positions = _positions_within_rows(node, producers) if is_candidate else None
    if positions is None:
        yield node
        return
    tracer, x, rows = Tracer(), node.inputs[0], positions.shape[0]
    with tracer.naming(*node.layers):
        by_row = tracer.reshape(x, (rows, x.shape[0] // rows, math.prod(x.shape[1:])))
        indices = tracer.reshape(positions, (rows, -1, 1))
        picked = tracer.emit(p.GatherElements((1,)), [by_row, indices], (rows, indices.shape[1], by_row.shape[2]))
    yield from tracer.nodes
    yield node._replace(primitive=p.Reshape(), inputs=(picked,))


def _positions_within_rows(gather: Node, producers: Producers) -> Value | None:
    """`i`, whose first axis is the rows."""
    x, indices = gather.inputs
    addition = producers.get(_before_reshapes(indices, producers))
    if not (addition and _computes(addition, _ADD) and addition.output.rank and indices.spec.size):
        return None
    rows = addition.output.shape[0]
    length, remainder = divmod(x.shape[0], rows)
    for offsets, positions in (addition.inputs, addition.inputs[::-1]):
        if offsets.data is None or remainder or offsets.shape[0] != rows or positions.shape != addition.output.shape:
            continue
        if np.array_equal(offsets.data.reshape(-1), np.arange(rows) * length) and _end(positions, producers) <= length:
            return positions
    return None


def _end(x: Value, producers: Producers) -> float:
    """An `n` such that `0 <= x < n` for any batch, or infinity if none is known."""
    x = _before_reshapes(x, producers)
    if (node := producers.get(x)) is None:
        return math.inf
    if isinstance(node.primitive, p.ArgReduce | p.TopK) and x is node.outputs[-1]:
        return node.inputs[0].shape[node.primitive.axes[0]]
    if _computes(node, _QUOTIENT) and (divisor := node.inputs[1].data) is not None and divisor.min() > 0:
        end = _end(node.inputs[0], producers)
        return end if end == math.inf else (end - 1) // int(divisor.min()) + 1
    return math.inf


def _computes(node: Node, expression: Expression) -> bool:
    return isinstance(node.primitive, p.Elementwise) and node.primitive.expression == expression


def _before_reshapes(x: Value, producers: Producers) -> Value:
    while (node := producers.get(x)) and isinstance(node.primitive, p.Reshape):
        x = node.inputs[0]
    return x
