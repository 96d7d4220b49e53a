"""Reshapes a reshaped tensor in one step, since the shape in between might need a copy."""

from clserve.graph.graph import Graph, Value
from clserve.graph.primitives import Reshape
from clserve.graph.target import Target


def merge_reshapes(graph: Graph, target: Target) -> Graph:
    sources, nodes = dict[Value, Value](), []
    for node in graph.nodes:
        if isinstance(node.primitive, Reshape):
            sources[node.output] = sources.get(node.inputs[0], node.inputs[0])
            node = node._replace(inputs=(sources[node.output],))
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes))
