"""Reads a spec file as an op."""

from pathlib import Path

from clserve.errors import SpecError
from clserve.ops import Op, Sequential
from clserve.ops.limits import MAX_LAYERS, MAX_NESTING
from clserve.specs.arguments import ArgumentReader, validated
from clserve.specs.problems import TOO_DEEP, Entries, at, brief, layer_location, suggestion
from clserve.specs.schema import HEADER_KEYS, OPS, VERSION
from clserve.specs.syntax import parse_file
from clserve.specs.tensors import TensorFiles


def read_spec(path: Path) -> Op:
    with at(path), TensorFiles(path) as files:
        document = read_document(path)
        weights = document.get("weights")
        if not isinstance(weights, str | None):
            raise SpecError(f"weights: expected the path of a file, got {brief(weights)}")
        if (count := _count_layers(document, depth=1)) > MAX_LAYERS:
            raise SpecError(f"it has {count} layers; the limit is {MAX_LAYERS}")
        return _LayerBuilder(ArgumentReader(files, weights)).build(document, ())


def read_document(path: Path) -> Entries:
    """The plain data of a spec whose version this release reads."""
    document = parse_file(path)
    if not isinstance(document, Entries):
        raise SpecError(f"expected a mapping with `version` and either `op` or `layers`, got {brief(document)}")
    if "version" not in document:
        raise SpecError(f"the key 'version' is missing. If this is a layer spec, add `version: {VERSION}` at the top")
    version = document["version"]
    if type(version) in (int, float) and version >= VERSION + 1:
        raise SpecError(f"it has format version {version}, and this clserve reads up to {VERSION}. Upgrade clserve")
    if isinstance(version, bool) or version != VERSION:
        raise SpecError(f"version: expected the number {VERSION}, got {brief(version)}")
    return document


def _count_layers(layer: object, depth: int) -> int:
    """Runs first, so that a spec over the limits is refused before any tensor is read."""
    if not isinstance(layer, Entries) or not isinstance(members := layer.get("layers"), list):
        return 1
    if depth > MAX_NESTING:
        raise SpecError(TOO_DEEP)
    return sum(_count_layers(member, depth + 1) for member in members)


class _LayerBuilder:
    def __init__(self, arguments: ArgumentReader) -> None:
        self._arguments = arguments
        self._built: dict[int, Op] = {}  # so that YAML aliases of a layer share its weights

    def build(self, layer: object, position: tuple[int, ...]) -> Op:
        if not isinstance(layer, Entries):
            location = layer_location(position, None, None)
            raise SpecError(f"{location}: expected a mapping such as {{op: GlobalAvgPool}}, got {brief(layer)}")
        if id(layer) not in self._built:
            self._built[id(layer)] = self._op(layer, position)
        return self._built[id(layer)]

    def _op(self, layer: Entries, position: tuple[int, ...]) -> Op:
        kind = layer.get("op", "Sequential" if "layers" in layer else None)
        location = layer_location(position, kind, layer.get("name"))
        with at(location):
            model = _op_class(kind, layer)
            layer.check_keys(["op", *model.model_fields, *(() if position else HEADER_KEYS)])
            arguments = self._arguments.read(model, layer)
            members = arguments.get("layers")
            if model is Sequential and not (isinstance(members, list) and members):
                raise SpecError(f"layers: expected a list of one or more layers, got {brief(members)}")
        if members:
            arguments["layers"] = [self.build(member, (*position, index)) for index, member in enumerate(members)]
        with at(location):
            return validated(model, arguments)


def _op_class(kind: object, layer: Entries) -> type[Op]:
    if kind is None:
        raise SpecError(f"expected `op`, such as `op: Conv`, or a list of `layers`. Its keys are {brief(list(layer))}")
    if not isinstance(kind, str) or kind not in OPS:
        raise SpecError(f"op: unknown op {brief(kind)}. {suggestion(str(kind), OPS)}")
    return OPS[kind]
