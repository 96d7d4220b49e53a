"""Inlines a model's local functions. The `onnx` package's inliner ignores their defaults, and skips other opsets."""

from collections.abc import Iterable, Iterator

from onnx import FunctionProto, ModelProto, NodeProto, inliner

from clserve.errors import InputError
from clserve.graph.onnx.node import OPSET_KEY, standard_opset, version_of


def inline_functions(proto: ModelProto) -> ModelProto:
    _share_opsets(proto)
    while functions := {_name_of(function): function for function in proto.functions}:
        for node in every_node(proto.graph.node):
            if function := functions.get(_callee(node)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(default for default in function.attribute_proto if default.name not in given)
        # What a nested call leaves to the defaults only shows once its caller is inlined.
        nested = {_callee(node) for function in functions.values() for node in every_node(function.node)}
        later = [name[:2] for name in nested & functions.keys() if functions[name].attribute_proto]
        try:
            proto = inliner.inline_selected_functions(proto, later, exclude=True)
        except Exception as error:  # the inliner has no one kind of error
            raise InputError(f"its functions cannot be inlined: {error}") from error
        if len(proto.functions) >= len(functions):
            raise InputError(f"it is not valid ONNX: the function {proto.functions[0].name!r} calls itself")
    return proto


def every_node(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from every_node(graph.node)


def _share_opsets(proto: ModelProto) -> None:
    """Gives every function the model's opsets. A node whose meaning that would change is marked with its own."""
    for function in proto.functions:
        imported = {entry.domain for entry in proto.opset_import}
        proto.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
        own, shared = standard_opset(function.opset_import), standard_opset(proto.opset_import)
        for node in every_node(function.node):
            if version_of(node, own) != version_of(node, shared):
                node.metadata_props.add(key=OPSET_KEY, value=str(own))
        del function.opset_import[:]
        function.opset_import.extend(proto.opset_import)


def _name_of(function: FunctionProto) -> tuple[str, str, str]:
    return function.domain, function.name, function.overload


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
