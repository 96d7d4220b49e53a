"""An ONNX graph, checked and with its constants folded, ready to be traced for any input shapes."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, defs

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.input_spec import InputSpec
from clserve.graph.onnx import constants, doubles, folding
from clserve.graph.onnx.branches import deciding_comparisons, flatten
from clserve.graph.onnx.node import FIRST_OPSET, OnnxNode, known, standard_opset, version_of
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.onnx.operators.arithmetic import TRAINING_DROPOUT, is_training
from clserve.graph.onnx.quantized.rewriting import rewrite_quantized
from clserve.graph.onnx.quantized.weights import keep_weights_quantized
from clserve.graph.onnx.refusals import Refusals
from clserve.graph.onnx.signature import signature, tensor_info
from clserve.graph.onnx.validation import check_nodes
from clserve.graph.tracer import Tracer
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT32, FLOAT64, is_plain

_SHAPE_QUERIES = "Shape", "Size"
_DATA_DEPENDENT = "Export the model so that it follows from the inputs' shapes alone, or compute that step outside it"


class Network:
    def __init__(self, structure: bytes, weights: dict[str, np.ndarray]) -> None:
        proto = ModelProto.FromString(structure)
        opset = standard_opset(proto.opset_import)
        self.outputs = list(dict.fromkeys(output.name for output in proto.graph.output))
        self.signature = signature(proto.graph, weights)
        self._refusals = Refusals()
        weights = dict(weights)
        self._nodes = rewrite_quantized(_needed(flatten(proto.graph, opset, weights), self.outputs))
        self._constants = {name: constant(x, FLOAT32 if x.dtype == FLOAT64 else None) for name, x in weights.items()}
        declared = [entry for entry in proto.graph.input if entry.name not in weights]
        check_nodes(self._nodes, {*weights, *(entry.name for entry in declared)}, self.outputs, proto.ir_version)
        self._fold_constants(but="DequantizeLinear")
        keep_weights_quantized(self._nodes, self._constants)
        self._nodes = _needed(self._nodes, self.outputs)
        self._fold_constants()
        self.quantizes_dynamically = any(node.kind == "DynamicQuantizeLinear" for node in self._nodes)
        parameters = self._find_parameters({entry.name for entry in declared})
        self._exact = doubles.mark_exact(self._nodes)
        self.inputs = [spec for entry in declared if (spec := self._input_spec(entry, entry.name in parameters))]
        self._on_host = self._find_host_nodes(parameters)
        self._foldable = self._find_foldable_nodes()
        self._must_fold = self._find_nodes_that_must_fold()
        self._deciding = deciding_comparisons(self._nodes)
        self._check_operators(opset)
        self._refusals.raise_if_any()

    def trace(self, tracer: Tracer, inputs: Sequence[Value]) -> list[Value]:
        values = self._constants | {spec.name: x for spec, x in zip(self.inputs, inputs, strict=True)}
        for node in self._nodes:
            try:
                if _is_skipped(node, values):
                    continue
                with tracer.naming(str(node)):
                    results = self._trace_node(
                        tracer, node, [values.get(name) if name else None for name in node.inputs]
                    )
            except (ValueError, IndexError, ZeroDivisionError) as error:  # attributes that do not fit the shapes
                raise InputError(f"at {node}, {error}") from (None if isinstance(error, InputError) else error)
            values.update(zip(node.outputs, results, strict=False))
            for position, y in enumerate(results):
                tracer.shape_numbers[node, position, "shape"] = y.shape
                if y.data is not None and y.data.size <= MAX_RANK:
                    tracer.shape_numbers[node, position, "data"] = y.data
        with tracer.naming("output"):
            return [doubles.narrowed(tracer, folding.as_view(tracer, values[name])) for name in self.outputs]

    def _trace_node(self, tracer: Tracer, node: OnnxNode, inputs: list[Value | None]) -> Sequence[Value]:
        if node in self._deciding:  # if these change with the batch size, some size takes the other branch
            tracer.conditions += [x.key for x in inputs if x]
        if node.kind in _SHAPE_QUERIES:
            return constants.trace_operator(tracer, node, inputs)
        is_known = node in self._foldable and node.kind != "If" and all(x is None or x.data is not None for x in inputs)
        if is_known and (folded := constants.evaluate(node, inputs, node not in self._must_fold)) is not None:
            return folded
        if not OPERATORS[node.kind].moves_only and (odd := [x.dtype for x in inputs if x and not is_plain(x.dtype)]):
            raise InputError(f"{odd[0]} tensors can only be cast or moved")
        if node.kind != "If":  # which passes constants on as they are
            inputs = constants.with_views(tracer, node, inputs)
        results = constants.trace_operator(tracer, node, doubles.at_one_precision(tracer, node, inputs))
        if any(y.rank > MAX_RANK for y in results):
            raise InputError(f"a tensor has more than {MAX_RANK} axes")
        return results

    def _fold_constants(self, but: str = "") -> None:
        remaining, skipped = [], set[str]()
        for node in self._nodes:
            if _is_skipped(node, self._constants):
                skipped.update(node.outputs)
                continue
            if node.kind == "If":
                node.inputs[:] = ["" if name in skipped else name for name in node.inputs]
            results = None
            is_foldable = constants.can_evaluate(node) and node.kind != but
            if is_foldable and all(name in self._constants for name in node.inputs if name):
                inputs = [self._constants.get(name) for name in node.inputs]
                try:
                    results = constants.evaluate(node, inputs, optional=node.kind in OPERATORS)
                except Exception as error:  # the reference evaluator raises errors of many types
                    self._refusals.add(f"its constant result cannot be worked out ({error})", node)
                    continue
            if results is None:
                remaining.append(node)
            else:
                self._constants.update(zip(filter(None, node.outputs), results, strict=True))
        self._nodes = _needed(remaining, self.outputs)
        read = {*self.outputs, *(name for node in self._nodes for name in node.inputs)}
        self._constants = {name: x for name, x in self._constants.items() if name in read}

    def _find_parameters(self, inputs: set[str]) -> set[str]:
        """The inputs that weights and shapes are made from."""
        needed: set[str] = set()
        for node in reversed(self._nodes):
            if node.kind in constants.SHAPE_ARITHMETIC and needed.intersection(node.outputs):
                needed.update(node.data_inputs)
            needed.update(_static_inputs(node))
        return needed & inputs

    def _find_host_nodes(self, parameters: set[str]) -> set[OnnxNode]:
        """The nodes that read only shapes and constants, or that do shape arithmetic on parameters."""
        from_shapes, on_host = {"", *self._constants}, set()
        self._known = from_shapes | parameters
        for node in self._nodes:
            if node.kind in _SHAPE_QUERIES or (
                constants.can_evaluate(node) and from_shapes.issuperset(node.data_inputs)
            ):
                from_shapes.update(node.outputs)
            elif not (node.kind in constants.SHAPE_ARITHMETIC and self._known.issuperset(node.data_inputs)):
                continue
            self._known.update(node.outputs)
            on_host.add(node)
        return on_host

    def _find_foldable_nodes(self) -> set[OnnxNode]:
        """The host nodes, and those that can be folded only for some inputs, such as a Resize and what follows it."""
        from_shapes, foldable = {"", *self._constants}, set(self._on_host)
        for node in self._nodes:
            if node.kind in _SHAPE_QUERIES or (
                (node in self._on_host or constants.may_fold(node)) and from_shapes.issuperset(node.data_inputs)
            ):
                from_shapes.update(node.outputs)
                foldable.add(node)
        return foldable

    def _find_nodes_that_must_fold(self) -> set[OnnxNode]:
        """Host nodes that have no kernel, or that a weight or a shape is made from."""
        needed, found = set[str](), set[OnnxNode]()
        for node in reversed(self._nodes):
            is_needed = node.kind not in OPERATORS or needed.intersection(node.outputs)
            if is_needed and node in self._on_host and node.kind not in _SHAPE_QUERIES:
                needed.update(node.data_inputs)
                found.add(node)
            needed.update(_static_inputs(node))
        return found

    def _check_operators(self, opset: int) -> None:
        for node in self._nodes:
            if node.kind in OPERATORS:
                self._check_node(node)
            elif node not in self._on_host:
                self._refusals.add_operator(node)
        if opset > (newest := defs.onnx_opset_version()):
            self._refusals.add(f"the installed onnx package knows opsets up to {newest}", f"opset {opset}")

    def _check_node(self, node: OnnxNode) -> None:
        if node.opset < FIRST_OPSET and _changed_before_first_opset(node):
            self._refusals.add(f"opset {node.opset} is older than {FIRST_OPSET}; use onnx.version_converter", node)
        if reason := OPERATORS[node.kind].refuse(node):
            self._refusals.add(reason, node)
        settings = [self._constants.get(name) for name in node.inputs[1:]]
        are_constant = all(name in self._constants for name in node.inputs[1:] if name)
        if node.kind == "Dropout" and are_constant and is_training(*settings):
            self._refusals.add(TRAINING_DROPOUT, node)
        if not self._known.issuperset(_static_inputs(node)):
            subject = "a condition" if node.kind == "If" else "a weight or a shape"
            self._refusals.add(f"{subject} depends on a batch's data", node, _DATA_DEPENDENT)

    def _input_spec(self, entry: ValueInfoProto, is_parameter: bool) -> InputSpec | None:
        dtype, shape = tensor_info(entry)
        if dtype is None:
            self._refusals.add("an input is not a tensor of numbers", repr(entry.name))
            return None
        sizes = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        computed = FLOAT32 if dtype == FLOAT64 and entry.name not in self._exact else dtype
        return InputSpec(entry.name, dtype, sizes, computed, is_parameter)


def _is_skipped(node: OnnxNode, values: dict[str, Value]) -> bool:
    """Whether it is in a branch that is known not to be taken."""
    return any(name in values and known(values[name]).all() != value for name, value in node.guards)


def _needed(nodes: list[OnnxNode], outputs: list[str]) -> list[OnnxNode]:
    """The nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def _static_inputs(node: OnnxNode) -> list[str]:
    positions = OPERATORS[node.kind].static if node.kind in OPERATORS else ()
    return [name for position, name in enumerate(node.inputs) if position in positions]


def _changed_before_first_opset(node: OnnxNode) -> bool:
    return node.version != version_of(node.proto, FIRST_OPSET)
