"""The traversal for passes that merge a node with the only reader of its result."""

from collections.abc import Callable

from clserve.graph.graph import Graph, Node, Value


def merge_with_readers(graph: Graph, merge: Callable[[Node, Node], Node | None]) -> Graph:
    """`merge` takes a node and its reader. What it gives takes the reader's place, where all inputs are ready."""
    readers, nodes = graph.readers(), dict[Value, Node]()
    for node in graph.nodes:
        for x in node.inputs:
            if readers[x] == 1 and x in nodes and (merged := merge(nodes[x], node)):
                del nodes[x]
                node = merged
                break
        nodes[node.output] = node
    return graph._replace(nodes=tuple(nodes.values()))
