"""Removes the nodes that no output depends on."""

from clserve.graph.graph import Graph
from clserve.graph.target import Target


def drop_unused(graph: Graph, target: Target) -> Graph:
    return graph.without_unused_nodes()
