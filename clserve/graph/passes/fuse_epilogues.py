"""Moves the element-wise arithmetic after a convolution or layer norm into its epilogue."""

from dataclasses import replace
from typing import Literal

from clserve.graph.expression import NO_EPILOGUE, Epilogue
from clserve.graph.graph import Graph, Node, joined
from clserve.graph.passes.merging import merge_with_readers
from clserve.graph.primitives import Convolve, Elementwise, LayerNorm
from clserve.graph.target import Target
from clserve.ops.spec import is_narrow_float


def fuse_epilogues(graph: Graph, target: Target) -> Graph:
    return merge_with_readers(graph, _fused)


def _fused(source: Node, node: Node) -> Node | None:
    layer, arithmetic, y = source.primitive, node.primitive, source.output
    if (
        not (isinstance(layer, Convolve | LayerNorm) and isinstance(arithmetic, Elementwise))
        or layer.epilogue != NO_EPILOGUE
    ):
        return None
    if node.output.shape != y.shape or not all(is_narrow_float(step.dtype) for step in arithmetic.expression):
        return None
    operands: list[Literal["accumulator", "tensor"] | float] = []
    inputs = list(source.inputs)
    for x in node.inputs:
        if x is y:
            operands.append("accumulator")
        elif x.data is not None and x.spec.size == 1:
            operands.append(float(x.data.item()))
        else:
            operands.append("tensor")
            inputs.append(x)
    fused = replace(layer, epilogue=Epilogue(arithmetic.expression, tuple(operands)))
    return Node(fused, tuple(inputs), node.outputs, joined(source.layers, node.layers))
