"""Joins element-wise nodes into one, wherever nothing else reads the value between them."""

from collections import Counter

from clserve.graph.expression import OPERAND, Step, append
from clserve.graph.graph import Graph, Node, Value, joined
from clserve.graph.primitives import Convolve, Elementwise
from clserve.graph.target import Target
from clserve.ops.quantization import QUANTIZED_DTYPES

_OPERAND_BYTES = 80  # of a kernel's arguments, with a share of those that it has anyway
_MOST_OPERANDS = 16
_MOST_STEPS = 64


def fuse_elementwise(graph: Graph, target: Target) -> Graph:
    readers, nodes = graph.readers(), dict[Value, Node]()
    most_operands = min(target.parameter_bytes // _OPERAND_BYTES, _MOST_OPERANDS)
    sums = {node.output for node in graph.nodes if isinstance(node.primitive, Convolve) and node.primitive.is_integer}

    def can_fuse(source: Node, node: Node) -> bool:
        # The codes of an integer layer stay apart, so that it stores them if its epilogue cannot take what follows.
        requantizes = source.output.dtype in QUANTIZED_DTYPES and not sums.isdisjoint(source.inputs)
        return not requantizes and _fusable(source, node, readers, most_operands)

    for node in graph.nodes:
        while source := next((nodes[x] for x in node.inputs if x in nodes and can_fuse(nodes[x], node)), None):
            readers.subtract(set(source.inputs) & set(node.inputs))
            del nodes[source.output]
            node = _fused(source, node)
        nodes[node.output] = node
    return graph._replace(nodes=tuple(nodes.values()))


def _fusable(source: Node, node: Node, readers: Counter[Value], most_operands: int) -> bool:
    return (
        isinstance(source.primitive, Elementwise)
        and isinstance(node.primitive, Elementwise)
        and readers[source.output] == 1
        and source.output.shape == node.output.shape  # what is broadcast would be computed many times
        and len({*source.inputs, *node.inputs}) - 1 <= most_operands
        and len(source.primitive.expression) + len(node.primitive.expression) <= _MOST_STEPS
    )


def _fused(source: Node, node: Node) -> Node:
    assert isinstance(source.primitive, Elementwise)
    assert isinstance(node.primitive, Elementwise)
    inputs = tuple(dict.fromkeys(x for x in (*source.inputs, *node.inputs) if x is not source.output))
    steps = [Step(OPERAND, (index,), x.dtype) for index, x in enumerate(inputs)]
    places = {x: index for index, x in enumerate(inputs)}
    places[source.output] = append(steps, source.primitive.expression, [places[x] for x in source.inputs])
    append(steps, node.primitive.expression, [places[x] for x in node.inputs])
    return Node(Elementwise(expression=tuple(steps)), inputs, node.outputs, joined(source.layers, node.layers))
