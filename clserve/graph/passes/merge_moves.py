"""Turns views and Concats that only rearrange one tensor's rows into one Gather, as for Swin's shifted windows."""

import math

import numpy as np

from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Node, Value, constant
from clserve.graph.target import Target
from clserve.graph.tracer import Tracer


def merge_moves(graph: Graph, target: Target) -> Graph:
    sources, moves, joined = dict[Value, Value](), dict[Value, Node](), set[Value]()
    for node in graph.nodes:
        y = node.output
        if isinstance(node.primitive, p.LayerNorm | p.Convolve) and node.primitive.axes == (y.rank - 1,):
            sources[y] = y  # its rows are contiguous
        elif len(found := {sources.get(x) for x in node.inputs}) == 1 and (source := found.pop()) and _moves_rows(node):
            sources[y], moves[y] = source, node
            if isinstance(node.primitive, p.Concat) or not joined.isdisjoint(node.inputs):
                joined.add(y)
    ends = joined & {*graph.outputs, *(x for node in graph.nodes if node.output not in moves for x in node.inputs)}

    tracer, known = Tracer(), dict[Value, np.ndarray]()
    for node in graph.nodes:
        if (y := node.output) in ends:
            with tracer.naming(*node.layers):
                indices = constant(_source_rows(y, moves, known).reshape(-1))
                rows = tracer.gather(tracer.reshape(sources[y], (-1, y.shape[-1])), indices, 0)
            node = node._replace(primitive=p.Reshape(), inputs=(rows,))
        tracer.nodes.append(node)
    return graph._replace(nodes=tuple(tracer.nodes))


def _moves_rows(node: Node) -> bool:
    (x, *others), y = node.inputs, node.output
    match node.primitive:
        case p.Reshape():
            return y.shape[-1:] == x.shape[-1:] and y.spec.size > 0
        case p.Transpose(axes=axes):
            return axes[-1] == y.rank - 1
        case p.Slice(axes=(axis,)) | p.Concat(axes=(axis,)):
            broadcasts = any(part.spec.size * x.shape[axis] != x.spec.size * part.shape[axis] for part in others)
            return axis != y.rank - 1 and y.spec.size > 0 and not broadcasts
    return False


def _source_rows(y: Value, moves: dict[Value, Node], known: dict[Value, np.ndarray]) -> np.ndarray:
    """For each row of `y`, the index of the row that it repeats."""
    if y not in moves:
        return np.arange(math.prod(y.shape[:-1]), dtype=np.int32).reshape(y.shape[:-1])
    if y not in known:
        parts = [_source_rows(x, moves, known) for x in moves[y].inputs]
        match moves[y].primitive:
            case p.Transpose(axes=axes):
                known[y] = parts[0].transpose(axes[:-1])
            case p.Slice(axes=(axis,), start=start, step=step):
                known[y] = parts[0].take(start + step * np.arange(y.shape[axis]), axis)
            case p.Concat(axes=(axis,)):
                known[y] = np.concatenate(parts, axis)
            case _:
                known[y] = parts[0].reshape(y.shape[:-1])
    return known[y]
