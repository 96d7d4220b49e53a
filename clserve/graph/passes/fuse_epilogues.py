"""Moves the arithmetic after a convolution into its epilogue: any activation, and one residual."""

from dataclasses import replace
from typing import Literal

from clserve.graph.expression import MAX_EPILOGUE_NUMBERS, NO_EPILOGUE, Epilogue
from clserve.graph.graph import Graph, Node, joined
from clserve.graph.passes.absorbing import absorb_readers
from clserve.graph.primitives import Convolve, Elementwise
from clserve.ops.spec import is_narrow_float


def fuse_epilogues(graph: Graph) -> Graph:
    return absorb_readers(graph, _fused)


def _fused(source: Node, node: Node) -> Node | None:
    conv, arithmetic, y = source.primitive, node.primitive, source.output
    if not isinstance(conv, Convolve) or conv.epilogue != NO_EPILOGUE or conv.quantization:
        return None
    if not isinstance(arithmetic, Elementwise) or not all(
        is_narrow_float(step.dtype) for step in arithmetic.expression
    ):
        return None
    operands: list[Literal["sum", "residual"] | float] = []
    residuals = set()
    for x in node.inputs:
        if x is y:
            operands.append("sum")
        elif x.data is not None and x.spec.size == 1:
            operands.append(float(x.data.item()))
        elif x.shape == y.shape:
            operands.append("residual")
            residuals.add(x)
        else:
            return None
    if len(residuals) > 1 or sum(isinstance(operand, float) for operand in operands) > MAX_EPILOGUE_NUMBERS:
        return None
    fused = replace(conv, epilogue=Epilogue(arithmetic.expression, tuple(operands)))
    return Node(fused, (*source.inputs, *residuals), node.outputs, joined(source.layers, node.layers))
