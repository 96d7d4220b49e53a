"""Removes the nodes that no output depends on."""

from clserve.graph.graph import Graph
from clserve.graph.target import Target


def drop_unused(graph: Graph, target: Target) -> Graph:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return graph._replace(nodes=tuple(reversed(kept)))
