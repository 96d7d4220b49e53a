"""Where a Concat takes all the parts of a Split in order, lets it take the whole tensor, as in YOLO's C2f blocks.

That tensor can then be computed straight into the Concat's result.
"""

from clserve.graph.graph import Graph, Node, Value
from clserve.graph.primitives import Concat, Slice
from clserve.graph.target import Target


def merge_slices(graph: Graph, target: Target) -> Graph:
    producers = {node.output: node for node in graph.nodes}
    nodes = (_merged(node, producers) if isinstance(node.primitive, Concat) else node for node in graph.nodes)
    return graph._replace(nodes=tuple(nodes))


def _merged(concat: Node, producers: dict[Value, Node]) -> Node:
    (axis,), parts = concat.primitive.axes, list[Value]()
    whole, first, end = None, 0, 0  # parts[first:] are whole[:end]
    for x in concat.inputs:
        parts.append(x)
        match producers.get(x):
            case Node(Slice(axes=axes, start=start, step=1), (source,)) if axes == (axis,):
                if start == 0:
                    whole, first, end = source, len(parts) - 1, 0
                whole, end = whole if (source, start) == (whole, end) else None, end + x.shape[axis]
            case _:
                whole = None
        if whole and end == whole.shape[axis]:
            parts[first:], whole = [whole], None
    return concat._replace(inputs=tuple(parts))
