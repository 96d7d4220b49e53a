"""Moves a transpose that follows a convolution behind the arithmetic that reads it, so that the two can be fused.

ConvNeXt's blocks end that way. The other operands are transposed the opposite way, which is only a view.
"""

import numpy as np

from clserve.graph.graph import Graph, Node, Value
from clserve.graph.primitives import Convolve, Elementwise, Transpose
from clserve.graph.target import Target
from clserve.graph.tracer import Tracer


def delay_transposes(graph: Graph, target: Target) -> Graph:
    readers, tracer = graph.readers(), Tracer()
    fusable = set[Value]()  # results of a convolution and of the arithmetic after it, with one reader each
    transposes = dict[Value, Node]()  # of those, again with one reader each
    for node in graph.nodes:
        source = next((transposes[x] for x in node.inputs if x in transposes and x.shape == node.output.shape), None)
        if source and isinstance(node.primitive, Elementwise):
            node = _delayed(tracer, source, node)
            fusable.add(node.inputs[0])
        tracer.nodes.append(node)
        if readers[node.output] != 1:
            continue
        follows = not fusable.isdisjoint(node.inputs)
        if isinstance(node.primitive, Convolve) or (follows and isinstance(node.primitive, Elementwise)):
            fusable.add(node.output)
        elif follows and isinstance(node.primitive, Transpose):
            transposes[node.output] = node
    return graph._replace(nodes=tuple(tracer.nodes))


def _delayed(tracer: Tracer, transpose: Node, arithmetic: Node) -> Node:
    """Adds the arithmetic, and gives the transpose of its result. The first transpose is left unused."""
    (source,), back = transpose.inputs, np.argsort(transpose.primitive.axes).tolist()
    with tracer.naming(*arithmetic.layers):
        transposed = {x: source if x is transpose.output else tracer.transpose(x, back) for x in arithmetic.inputs}
        inputs = [transposed[x] for x in arithmetic.inputs]
        y = tracer.emit(arithmetic.primitive, inputs, source.shape, arithmetic.output.dtype)
    return transpose._replace(inputs=(y,), outputs=arithmetic.outputs)
