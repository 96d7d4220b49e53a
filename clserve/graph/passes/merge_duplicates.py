"""Common subexpression elimination for arithmetic and views. Exporters repeat those of a mask in every layer."""

from collections.abc import Hashable

from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Value
from clserve.graph.target import Target

_COMPARABLE = (
    p.Elementwise,
    p.Expand,
    p.Reshape,
    p.Slice,
    p.Transpose,
    p.Quantize,
    p.Dequantize,
)  # their fields are hashable


def merge_duplicates(graph: Graph, target: Target) -> Graph:
    first, merged, nodes = dict[Hashable, Value](), dict[Value, Value](), []
    for node in graph.nodes:
        if not merged.keys().isdisjoint(node.inputs):
            node = node._replace(inputs=tuple(merged.get(x, x) for x in node.inputs))
        if isinstance(node.primitive, _COMPARABLE):
            inputs = tuple(x if x.data is None else (x.key, x.dtype) for x in node.inputs)
            key = type(node.primitive).__name__, *vars(node.primitive).values(), inputs, node.output.spec
            if (y := first.setdefault(key, node.output)) is not node.output:
                merged[node.output] = y
                continue
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes), outputs=tuple(merged.get(y, y) for y in graph.outputs))
