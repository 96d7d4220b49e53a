"""An ONNX graph, checked and with its constants folded, ready to be traced for any input shapes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, defs

from clserve.errors import InputError, UnsupportedModel
from clserve.graph.graph import Value, constant
from clserve.graph.input_spec import InputSpec
from clserve.graph.onnx import constants, doubles
from clserve.graph.onnx.branches import deciding_comparisons, flatten
from clserve.graph.onnx.dtypes import dtype_of
from clserve.graph.onnx.node import FIRST_OPSET, OnnxNode, known, standard_opset, version_of
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.onnx.operators.arithmetic import TRAINING_DROPOUT, is_training
from clserve.graph.onnx.validation import check_nodes
from clserve.graph.tracer import Tracer
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT32, FLOAT64, is_plain

_SHAPE_QUERIES = "Shape", "Size"
_REPEATS = "Expand", "ConstantOfShape", "Tile"
_LARGEST_REPEAT_ON_HOST = 1000
_CPU_SPECIFIC = "; ONNX Runtime writes it for one kind of CPU, so save at ORT_ENABLE_EXTENDED or use the original"


class Network:
    def __init__(self, structure: bytes, weights: dict[str, np.ndarray]) -> None:
        proto = ModelProto.FromString(structure)
        opset = standard_opset(proto.opset_import)
        self.outputs = list(dict.fromkeys(output.name for output in proto.graph.output))
        self._faults: dict[str, list[str]] = defaultdict(list)
        weights = dict(weights)
        self._nodes = _needed(flatten(proto.graph, opset, weights), self.outputs)
        self._constants = {name: constant(x, FLOAT32 if x.dtype == FLOAT64 else None) for name, x in weights.items()}
        declared = [entry for entry in proto.graph.input if entry.name not in weights]
        check_nodes(self._nodes, {*weights, *(entry.name for entry in declared)}, self.outputs, proto.ir_version)
        self._fold_constants()
        parameters = self._find_parameters({entry.name for entry in declared})
        self._exact = doubles.mark_exact(self._nodes)
        self.inputs = [spec for entry in declared if (spec := self._input_spec(entry, entry.name in parameters))]
        self._on_host = self._find_host_nodes(parameters)
        self._deciding = deciding_comparisons(self._nodes)
        self._check_operators(opset)
        if self._faults:
            listed = "".join(f"\n- {fault}: {', '.join(places)}" for fault, places in self._faults.items())
            raise UnsupportedModel(f"clserve cannot run this model. docs/onnx.md lists what it can run.{listed}")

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
        with tracer.naming("output"):
            return [doubles.narrowed(tracer, values[name]) for name in self.outputs]

    def _trace_node(self, tracer: Tracer, node: OnnxNode, inputs: list[Value | None]) -> Sequence[Value]:
        if node in self._deciding:  # if these change with the batch size, some size takes the other branch
            tracer.conditions += [x.key for x in inputs if x]
        is_known = node in self._on_host and all(x is None or x.data is not None for x in inputs)
        if is_known and node.kind not in (*_SHAPE_QUERIES, "If") and not self._is_large_repeat(node, inputs):
            return constants.evaluate(node, inputs)
        operator = OPERATORS[node.kind]
        if not operator.moves_only and (odd := [x.dtype for x in inputs if x and not is_plain(x.dtype)]):
            raise InputError(f"{odd[0]} tensors can only be cast or moved")
        results = operator.trace(tracer, node, *doubles.at_one_precision(tracer, node, inputs))
        results = [results] if isinstance(results, Value) else results
        if any(y.rank > MAX_RANK for y in results):
            raise InputError(f"a tensor has more than {MAX_RANK} axes")
        return results

    def _is_large_repeat(self, node: OnnxNode, inputs: list[Value | None]) -> bool:
        """A constant for each row of a batch is better made on the device, where it is only a view."""
        sizes = inputs[-1].data if node in self._may_leave_host and inputs[-1] else None
        return sizes is not None and math.prod(sizes.tolist()) > _LARGEST_REPEAT_ON_HOST

    def _fold_constants(self) -> None:
        remaining, skipped = [], set[str]()
        for node in self._nodes:
            if _is_skipped(node, self._constants):
                skipped.update(node.outputs)
                continue
            if node.kind == "If":
                node.inputs[:] = ["" if name in skipped else name for name in node.inputs]
            if constants.can_evaluate(node) and all(name in self._constants for name in node.inputs if name):
                try:
                    results = constants.evaluate(node, [self._constants.get(name) for name in node.inputs])
                except Exception as error:  # the evaluator has no one kind of error
                    self._faults[f"its constant result cannot be worked out ({error})"].append(str(node))
                    continue
                self._constants.update(zip(filter(None, node.outputs), results, strict=True))
            else:
                remaining.append(node)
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
        """Those that read only shapes and constants, and shape arithmetic on parameters."""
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

        needed: set[str] = set()
        self._may_leave_host = set()
        for node in reversed(self._nodes):
            must_stay = node.kind not in OPERATORS or needed.intersection(node.outputs)
            if node in on_host and node.kind not in _SHAPE_QUERIES and must_stay:
                needed.update(node.data_inputs)
            elif node.kind in _REPEATS:
                self._may_leave_host.add(node)
            needed.update(_static_inputs(node))
        return on_host

    def _check_operators(self, opset: int) -> None:
        newest = defs.onnx_opset_version()
        for node in self._nodes:
            if node in self._on_host and node.kind not in OPERATORS:
                continue
            for fault in self._faults_of(node):
                self._faults[fault].append(str(node))
        if opset > newest:
            self._faults[f"the installed onnx package knows opsets up to {newest}"].append(f"opset {opset}")

    def _faults_of(self, node: OnnxNode) -> Iterator[str]:
        if node.kind not in OPERATORS:
            yield f"the operator {node.kind} is not supported" + _CPU_SPECIFIC * node.kind.startswith(
                "com.microsoft.nchwc"
            )
            return
        if node.opset < FIRST_OPSET and _changed_before_first_opset(node):
            yield f"opset {node.opset} is older than {FIRST_OPSET}; use onnx.version_converter"
        if reason := OPERATORS[node.kind].refuse(node):
            yield reason
        if node.kind == "Dropout" and all(name in self._constants for name in node.inputs[1:] if name):
            settings = [self._constants.get(name) for name in node.inputs[1:]]
            yield from [TRAINING_DROPOUT] * is_training(*settings)
        if not self._known.issuperset(_static_inputs(node)):
            yield f"{'a condition' if node.kind == 'If' else 'a weight or a shape'} depends on a batch's data"

    def _input_spec(self, entry: ValueInfoProto, is_parameter: bool) -> InputSpec | None:
        tensor = entry.type.tensor_type
        if (dtype := dtype_of(tensor.elem_type)) is None:
            self._faults["an input is not a tensor of numbers"].append(repr(entry.name))
            return None
        # Exporters mark a free axis with a name, with nothing, or with -1.
        sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        computed = FLOAT32 if dtype == FLOAT64 and entry.name not in self._exact else dtype
        return InputSpec(entry.name, dtype, sizes if tensor.HasField("shape") else None, computed, is_parameter)


def _is_skipped(node: OnnxNode, values: dict[str, Value]) -> bool:
    """Whether it is in a branch that is known not to be taken."""
    return any(name in values and known(values[name]).all() != value for name, value in node.guards)


def _needed(nodes: list[OnnxNode], outputs: list[str]) -> list[OnnxNode]:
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
