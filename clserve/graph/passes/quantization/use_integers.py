"""Lets a convolution with 8-bit weights read the codes of its dequantized input."""

from dataclasses import replace

import numpy as np

from clserve.graph.expression import INTEGER_SUMS, NO_EPILOGUE
from clserve.graph.graph import Graph, Node, Value, constant, joined
from clserve.graph.passes.matching import function_of, number
from clserve.graph.passes.merging import merge_with_readers
from clserve.graph.primitives import Convolve, Dequantize
from clserve.graph.tracer import Tracer
from clserve.ops.quantization import QUANTIZED_DTYPES
from clserve.ops.spec import FLOAT32

_MOST_PRODUCTS = 2**31 // 255**2  # of one sum, so that it cannot overflow


def use_integers(graph: Graph) -> Graph:
    tracer, producers = Tracer(), {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        conv, source = node.primitive, producers.get(node.inputs[0])
        if isinstance(conv, Convolve) and source and _applies(conv, source):
            with tracer.naming(*node.layers):
                node = _on_codes(tracer, node, conv, *source.inputs)
        tracer.nodes.append(node)
    return merge_with_readers(graph._replace(nodes=tuple(tracer.nodes)).without_unused_nodes(), _with_cast)


def _applies(conv: Convolve, source: Node) -> bool:
    if not (conv.weight_zeros and isinstance(source.primitive, Dequantize)):
        return False
    codes, scale, zero = source.inputs
    is_short = conv.weight.spec.size // conv.out_channels <= _MOST_PRODUCTS
    return is_short and codes.dtype in QUANTIZED_DTYPES and scale.spec.size == zero.spec.size == 1


def _on_codes(tracer: Tracer, node: Node, conv: Convolve, codes: Value, scale: Value, zero: Value) -> Node:
    """Gives the last of the nodes that replace `node`, and adds the others."""
    known_zero = number(zero)
    conv = replace(conv, input_zero="dynamic" if known_zero is None else int(known_zero))
    inputs = (codes, zero) if known_zero is None else (codes,)
    if (known_scale := number(scale)) is not None:
        return node._replace(primitive=replace(conv, scale=conv.scale * known_scale), inputs=inputs)
    shape = [size if axis == conv.axes[0] else 1 for axis, size in enumerate(node.output.shape)]
    y = tracer.emit(replace(conv, bias=np.zeros_like(conv.bias)), inputs, node.output.shape, node.output.dtype)
    tracer.apply("add", tracer.apply("multiply", y, scale), constant(conv.bias.reshape(shape), y.dtype))
    return tracer.nodes.pop()._replace(outputs=node.outputs)


def _with_cast(source: Node, node: Node) -> Node | None:
    """Integer sums that are only cast to floats are never stored."""
    conv = source.primitive
    is_cast = function_of(node) == "cast" and node.output.dtype == FLOAT32
    if not (is_cast and isinstance(conv, Convolve) and conv.epilogue == INTEGER_SUMS):
        return None
    return Node(replace(conv, epilogue=NO_EPILOGUE), source.inputs, node.outputs, joined(source.layers, node.layers))
