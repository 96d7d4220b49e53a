"""Inlines the branches of each If, so that they are checked and folded like any others."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from clserve.errors import InputError
from clserve.graph.onnx.node import Guard, OnnxNode

_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_BRANCHES = {"then_branch": True, "else_branch": False}


def flatten(graph: GraphProto, opset: int, weights: dict[str, np.ndarray]) -> list[OnnxNode]:
    """An If then reads its condition and the results of both branches. Their initializers are added to `weights`."""
    return list(_nodes(graph, opset, weights, {}, ()))


def deciding_comparisons(nodes: Sequence[OnnxNode]) -> set[OnnxNode]:
    """The comparisons that the condition of an If is computed from."""
    needed, found = set[str](), set[OnnxNode]()
    for node in reversed(nodes):
        if node.kind == "If":
            needed.add(node.inputs[0])
        if not needed.isdisjoint(node.outputs) and node.kind not in ("Shape", "Size"):
            needed.update(filter(None, node.inputs))
            found.update([node] * (node.kind in _COMPARISONS))
    return found


def _nodes(
    graph: GraphProto, opset: int, weights: dict[str, np.ndarray], names: Mapping[str, str], guards: tuple[Guard, ...]
) -> Iterator[OnnxNode]:
    for proto in graph.node:
        node = OnnxNode(_renamed(proto, names) if names else proto, opset, guards)
        if node.kind != "If":
            yield node
            continue
        inputs = node.inputs[:]
        for attribute, taken in _BRANCHES.items():
            branch = node.get(attribute)
            if len(node.inputs) != 1 or not isinstance(branch, GraphProto) or len(branch.output) != len(node.outputs):
                raise InputError(f"it is not valid ONNX: {node} needs a condition, and two branches with its outputs")
            # Two branches may use the same name for different tensors.
            defined = [
                *(tensor.name for tensor in branch.initializer),
                *(y for each in branch.node for y in each.output),
            ]
            inner = {**names, **{name: f"{''.join(node.outputs[:1])}/{attribute}/{name}" for name in defined if name}}
            weights.update((inner[tensor.name], numpy_helper.to_array(tensor)) for tensor in branch.initializer)
            yield from _nodes(branch, opset, weights, inner, (*guards, Guard(node.inputs[0], taken)))
            inputs += [inner.get(output.name, output.name) for output in branch.output]
        yield OnnxNode(helper.make_node("If", inputs, node.outputs, proto.name), opset, guards)


def _renamed(proto: NodeProto, names: Mapping[str, str]) -> NodeProto:
    renamed = NodeProto()
    renamed.CopyFrom(proto)
    renamed.input[:] = [names.get(name, name) for name in proto.input]
    renamed.output[:] = [names.get(name, name) for name in proto.output]
    return renamed
