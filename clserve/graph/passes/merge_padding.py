"""Lets a convolution do the zero padding in front of it. A pooling's padding is not zeros, so it never does."""

from dataclasses import replace

from clserve.graph.graph import Graph, Node, joined
from clserve.graph.primitives import Convolve, PadOrCrop
from clserve.graph.target import Target


def merge_padding(graph: Graph, target: Target) -> Graph:
    producers = {node.output: node for node in graph.nodes}
    return graph._replace(nodes=tuple(_merged(producers.get(node.inputs[0]), node) for node in graph.nodes))


def _merged(source: Node | None, node: Node) -> Node:
    conv = node.primitive
    if not (source and isinstance(pad := source.primitive, PadOrCrop)):
        return node
    if not isinstance(conv, Convolve) or len(conv.axes) != 3 or conv.window.transposed or conv.is_integer:
        return node
    pairs, x = pad.pairs, source.inputs[0]
    adds_zeros = pad.mode == "constant" and pad.fill == 0 and min(map(min, pairs)) >= 0
    if not adds_zeros or pairs[:2] != ((0, 0), (0, 0)) or x.spec.size == 0:
        return node
    before = conv.window.before[0] + pairs[2][0], conv.window.before[1] + pairs[3][0]
    merged = replace(conv, window=conv.window._replace(before=before))
    return Node(merged, (x,), node.outputs, joined(source.layers, node.layers))
