"""Rewrites the `Quantize` and `Dequantize` nodes. None is left afterwards."""

from clserve.graph.graph import Graph, Node
from clserve.graph.passes.quantization.expand import expand_quantization
from clserve.graph.passes.quantization.hoist_quantize import hoist_quantize
from clserve.graph.passes.quantization.use_integers import use_integers
from clserve.graph.primitives import Convolve, Dequantize, Quantize
from clserve.graph.target import Target


def fuse_quantization(graph: Graph, target: Target) -> Graph:
    if not any(map(_is_quantized, graph.nodes)):
        return graph
    return expand_quantization(use_integers(hoist_quantize(graph)))


def _is_quantized(node: Node) -> bool:
    primitive = node.primitive
    return isinstance(primitive, Quantize | Dequantize) or (isinstance(primitive, Convolve) and primitive.is_integer)
