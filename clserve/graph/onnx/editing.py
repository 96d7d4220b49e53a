"""Changes that a job makes to a model's graph."""

from collections.abc import Sequence

from onnx import ModelProto, helper

from clserve.graph.onnx.functions import every_node
from clserve.graph.onnx.node import OPSET_KEY

_AXES_ARE_AN_ATTRIBUTE = 11


def with_first_axis(structure: bytes, outputs: Sequence[str]) -> bytes:
    """These outputs gain a first axis of size 1. Their names stay, so the tensors that had them get others."""
    proto = ModelProto.FromString(structure)
    given = {name for node in proto.graph.node for name in node.output}
    inner = {name: f"{name}/row" for name in outputs if name in given}
    for node in every_node(proto.graph.node):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for name, source in inner.items():
        proto.graph.node.append(helper.make_node("Unsqueeze", [source], [name], axes=[0]))
        proto.graph.node[-1].metadata_props.add(key=OPSET_KEY, value=str(_AXES_ARE_AN_ATTRIBUTE))
    return bytes(proto.SerializeToString())
