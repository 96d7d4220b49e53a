"""Merges the dense layers that read one input into one GEMM, as for the Q, K and V of attention."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clserve.graph.expression import NO_EPILOGUE
from clserve.graph.graph import Graph, Node, Value, joined
from clserve.graph.primitives import Attention, Convolve, Slice
from clserve.graph.target import Target
from clserve.graph.tracer import resized
from clserve.ops.spec import Spec

_ALIGNMENT = 8  # channels, so that each result can be read in place


class _JoinedWeight(Value):
    """Its data is made only if the device does not hold the packed weights already."""

    def __init__(self, parts: Sequence[Value]) -> None:
        self.spec = parts[0].spec.with_rows(sum(part.shape[0] for part in parts))
        self._key = "joined", *(part.key for part in parts)
        self._parts = parts

    @functools.cached_property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([np.asarray(part.data) for part in self._parts])


def merge_projections(graph: Graph, target: Target) -> Graph:
    if not any(isinstance(node.primitive, Attention) for node in graph.nodes):
        return graph
    siblings = defaultdict[Value, list[Node]](list)
    for node in graph.nodes:
        conv = node.primitive
        is_plain = isinstance(conv, Convolve) and conv.epilogue == NO_EPILOGUE and not conv.weight_zeros
        is_dense = len(conv.axes) == 1 and node.output.shape[-1] % _ALIGNMENT == 0
        if is_plain and is_dense and node.output not in graph.outputs:
            siblings[node.inputs[0]].append(node)
    replacements = dict[Value, list[Node]]()
    for group in (group for group in siblings.values() if len(group) > 1):
        replacements |= {node.output: [] for node in group} | {group[0].output: _merged(group)}
    return graph._replace(nodes=tuple(new for node in graph.nodes for new in replacements.get(node.output, [node])))


def _merged(group: list[Node]) -> list[Node]:
    layers = [node.primitive for node in group if isinstance(node.primitive, Convolve)]
    dense = replace(
        layers[0],
        weight=_JoinedWeight([layer.weight for layer in layers]),
        scale=np.concatenate([layer.scale for layer in layers]),
        bias=np.concatenate([layer.bias for layer in layers]),
    )
    first, start = group[0].output, 0
    y = Value(Spec(resized(first.shape, first.rank - 1, dense.out_channels), first.dtype))
    nodes = [Node(dense, group[0].inputs, (y,), joined(*(node.layers for node in group)))]
    for node in group:
        nodes.append(node._replace(primitive=Slice(dense.axes, start=start, step=1), inputs=(y,)))
        start += node.output.shape[-1]
    return nodes
