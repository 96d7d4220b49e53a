"""Recognises `x[arange(rows), i]` as the TorchScript exporter writes it: `flatten(x)[arange(rows) * length + i]`.

CLIP's text tower picks each row's last token so. It stays within a row only if `0 <= i < length`, as for an argmax.
"""

import math
from collections.abc import Iterator

import numpy as np

from clserve.graph import primitives as p
from clserve.graph.expression import call
from clserve.graph.graph import Graph, Node, Value
from clserve.graph.tracer import INT64, Tracer

_ADD = call("add", [INT64, INT64], INT64)


def unflatten_gathers(graph: Graph) -> Graph:
    """Replaces each such Gather by a GatherElements, which has the rows as an axis of their own."""
    producers = {y: node for node in graph.nodes for y in node.outputs}
    return graph._replace(nodes=tuple(new for node in graph.nodes for new in _unflattened(node, producers)))


def _unflattened(node: Node, producers: dict[Value, Node]) -> Iterator[Node]:
    is_candidate = isinstance(node.primitive, p.Gather) and node.primitive.axes == (0,)
    positions = _positions_within_rows(node, producers) if is_candidate else None
    if positions is None:
        yield node
        return
    tracer, x, rows = Tracer(), node.inputs[0], positions.spec.size
    with tracer.naming(*node.layers):
        by_row = tracer.reshape(x, (rows, x.shape[0] // rows, math.prod(x.shape[1:])))
        indices = tracer.reshape(positions, (rows, 1, 1))
        picked = tracer.emit(p.GatherElements((1,)), [by_row, indices], (rows, 1, by_row.shape[2]))
    yield from tracer.nodes
    yield node._replace(primitive=p.Reshape(), inputs=(picked,))


def _positions_within_rows(gather: Node, producers: dict[Value, Node]) -> Value | None:
    x, indices = gather.inputs
    rows, addition = indices.spec.size, _source(indices, producers)
    if not (addition and isinstance(addition.primitive, p.Elementwise) and addition.primitive.expression == _ADD):
        return None
    if rows == 0 or x.shape[0] % rows or any(operand.spec.size != rows for operand in addition.inputs):
        return None
    length = x.shape[0] // rows
    for offsets, positions in (addition.inputs, addition.inputs[::-1]):
        argmax = _source(positions, producers)
        if (
            offsets.data is not None
            and np.array_equal(offsets.data.reshape(-1), np.arange(rows) * length)
            and argmax
            and isinstance(argmax.primitive, p.ArgReduce)
            and argmax.inputs[0].shape[argmax.primitive.axes[0]] <= length
        ):
            return positions
    return None


def _source(x: Value, producers: dict[Value, Node]) -> Node | None:
    """The node that computes `x`, apart from any reshapes."""
    while (node := producers.get(x)) and isinstance(node.primitive, p.Reshape):
        x = node.inputs[0]
    return node
