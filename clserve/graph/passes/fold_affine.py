"""Folds a constant scale or shift of each channel, and so batch norm, into the convolution before it.

That happens in float64, and touches only the convolution's scale and bias: weights stay shared.
"""

import functools
from dataclasses import replace

import numpy as np

from clserve.graph.expression import NO_EPILOGUE
from clserve.graph.graph import Graph, Node, Value, joined
from clserve.graph.passes.matching import function_of
from clserve.graph.passes.merging import merge_with_readers
from clserve.graph.primitives import Convolve, Elementwise
from clserve.graph.target import Target
from clserve.ops.spec import is_float


def fold_affine(graph: Graph, target: Target) -> Graph:
    rounded = set[Value]()
    for node in reversed(graph.nodes):
        if _rounds(node) or (node.output in rounded and not isinstance(node.primitive, Convolve)):
            rounded.update(node.inputs)
    quantized = {node.inputs[0] for node in graph.nodes if function_of(node) == "quantize"}
    return merge_with_readers(graph, functools.partial(_folded, rounded, quantized))


def _rounds(node: Node) -> bool:
    """Whether its result can depend on an input's last bit, in which `x / 3` and `x * (1 / 3)` differ."""
    if not isinstance(node.primitive, Elementwise):
        return False
    return node.primitive.expression[-1].function in ("floor", "ceil", "round", "fmod", "quantize") or not is_float(
        node.output.dtype
    )


def _folded(rounded: set[Value], quantized: set[Value], source: Node, node: Node) -> Node | None:
    conv, y = source.primitive, source.output
    if not isinstance(conv, Convolve) or conv.epilogue != NO_EPILOGUE:
        return None
    if not isinstance(node.primitive, Elementwise) or len(node.inputs) != 2 or node.output.shape != y.shape:
        return None
    comes_first = node.inputs[0] is y
    other = node.inputs[comes_first]
    if other.data is None or other.spec.size != other.shape[conv.axes[0]]:
        return None
    values = other.data.reshape(-1).astype(np.float64)
    requantizes = conv.is_integer and node.output in quantized  # which may be off by a step
    with np.errstate(all="ignore"):
        match node.primitive.expression[-1].function:
            case "add":
                scale, bias = conv.scale, conv.bias + values
            case "subtract":
                scale, bias = (conv.scale, conv.bias - values) if comes_first else (-conv.scale, values - conv.bias)
            case "multiply":
                scale, bias = conv.scale * values, conv.bias * values
            case "divide" if comes_first and (node.output not in rounded or requantizes):
                scale, bias = conv.scale / values, conv.bias / values
            case _:
                return None
        if not np.isfinite(np.array([scale, bias], np.float32)).all():
            return None
    return Node(replace(conv, scale=scale, bias=bias), source.inputs, node.outputs, joined(source.layers, node.layers))
