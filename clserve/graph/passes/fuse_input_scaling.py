"""Lets a convolution apply a `Normalize` while it converts its input, which saves a pass over the images."""

from dataclasses import replace

from clserve.graph.expression import is_float_cast
from clserve.graph.graph import Graph, Node
from clserve.graph.passes.merging import merge_with_readers
from clserve.graph.primitives import Convolve, Elementwise, ScaleChannels
from clserve.graph.target import Target


def fuse_input_scaling(graph: Graph, target: Target) -> Graph:
    return merge_with_readers(graph, _fused)


def _fused(source: Node, node: Node) -> Node | None:
    if isinstance(scaling := source.primitive, ScaleChannels):
        match node.primitive:
            case Elementwise(expression=expression) if is_float_cast(expression):
                return source._replace(outputs=node.outputs)
            case Convolve(axes=(1, 2, 3)) as conv if source.output not in node.inputs[1:]:
                return node._replace(
                    primitive=replace(conv, input_affine=scaling.affine), inputs=(*source.inputs, *node.inputs[1:])
                )
    return None
