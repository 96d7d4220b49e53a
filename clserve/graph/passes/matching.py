"""Looks backwards through a graph, for passes that match a pattern before element-wise nodes are fused."""

from clserve.graph.graph import Graph, Node, Value
from clserve.graph.primitives import Elementwise
from clserve.ops.spec import is_narrow_float


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.producers = {y: node for node in graph.nodes for y in node.outputs}

    def call(self, x: Value) -> tuple[str, tuple[Value, ...]]:
        """The element-wise function that gives `x`, casts between floats aside, and its arguments."""
        node = self.producers.get(self.uncast(x))
        return (function_of(node), node.inputs) if node else ("", ())

    def uncast(self, x: Value) -> Value:
        while (node := self.producers.get(x)) and is_cast(node):
            (x,) = node.inputs
        return x


def function_of(node: Node) -> str:
    return node.primitive.expression[-1].function if isinstance(node.primitive, Elementwise) else ""


def is_cast(node: Node) -> bool:
    """Between float16 and float32. A model's own rounding to float16 is another function, and is kept."""
    return function_of(node) == "cast" and is_narrow_float(node.inputs[0].dtype) and is_narrow_float(node.output.dtype)


def number(x: Value) -> float | None:
    return float(x.data.item()) if x.data is not None and x.spec.size == 1 else None
