"""Works out, on the host, what does not depend on a batch's data: constants and shape arithmetic."""

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, NodeProto, helper, version_converter

from clserve.errors import UnsupportedModel
from clserve.graph.graph import Value, constant
from clserve.graph.onnx import folding
from clserve.graph.onnx.functions import every_node
from clserve.graph.onnx.loader import as_proto
from clserve.graph.onnx.node import FIRST_OPSET, OnnxNode, known, standard_opset
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.tracer import Tracer
from clserve.ops.limits import MAX_RANK
from clserve.ops.spec import FLOAT32, FLOAT64, Spec

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

# An input that reaches a weight or a shape through only these is read on the host, as a parameter.
SHAPE_ARITHMETIC = {"Abs", "Add", "Ceil", "Clip", "Div", "Equal", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow"}
SHAPE_ARITHMETIC |= {"Cast", "CastLike", "If", "Range", "Reciprocal", "ReduceProd", "Round", "Sqrt", "Sub", "Where"}
SHAPE_ARITHMETIC |= {"Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"}
SHAPE_ARITHMETIC |= {"Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "DequantizeLinear"}
# Operators whose names start so are random, or work on other things than tensors.
_NEVER = "Random", "Bernoulli", "Multinomial", "Dropout", "Loop", "Scan", "Sequence", "SplitToSequence", "Optional"
# These are traced as for a device, and their primitives run in NumPy. ONNX's reference evaluator is slower, copies
# broadcast arrays, and gets some cases wrong, mostly in older opsets.
_TRACED = {"Concat", "ConstantOfShape", "CumSum", "Expand", "Flatten", "Gather", "GatherND", "Identity", "If"}
_TRACED |= {"Reshape", "Resize", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_FOLDED_BY_TRACING = "CastLike", "DequantizeLinear", "Pad"  # given constants, their traces return constants
# The reference evaluator is not trusted with operators whose names end so.
_DEVICE_ONLY = "Softmax", "Hardmax", "Resize", "Upsample", "Conv", "ConvTranspose", "Pool", "LRN", "GroupNormalization"
# Before these opsets the operators meant something else, and the evaluator knows only what they mean now.
_REDEFINED_IN = {"Scatter": 11, "Hardmax": 13, "LogSoftmax": 13, "Softmax": 13, "BatchNormalization": 14}
_REDEFINED_IN |= {"RoiAlign": 16, "DequantizeLinear": 19, "QuantizeLinear": 19, "DFT": 20, "GridSample": 20}
_TRUSTED_OPSET = 14  # a whole model is converted to at least this, since its views and pools are evaluated too


def can_evaluate(node: OnnxNode) -> bool:
    if node.kind == "GridSample" and node.get("padding_mode") == "border" and "cubic" in node.get("mode", ""):
        return False  # the evaluator clamps the point, and the kernel each tap
    if node.weight_scales:
        return False
    return node.version is not None and not node.kind.startswith(_NEVER) and not node.kind.endswith(_DEVICE_ONLY)


def may_fold(node: OnnxNode) -> bool:
    """Whether `evaluate` is worth trying, for a node that could also run on the device."""
    return node.kind in OPERATORS and not node.weight_scales and (node.kind in _TRACED or can_evaluate(node))


def evaluate(node: OnnxNode, inputs: Sequence[Value | None], optional: bool) -> list[Value] | None:
    """The outputs as constants. If folding is `optional`, None means that the device should compute them."""
    try:
        with np.errstate(all="ignore"):
            return _evaluate(node, inputs, optional)
    except folding.TooLargeToFoldError:
        return None


def trace_operator(tracer: Tracer, node: OnnxNode, inputs: Sequence[Value | None]) -> Sequence[Value]:
    results = OPERATORS[node.kind].trace(tracer, node, *inputs)
    return [results] if isinstance(results, Value) else results


def with_views(tracer: Tracer, node: OnnxNode, inputs: Sequence[Value | None]) -> list[Value | None]:
    """The inputs, with each large broadcast constant as an Expand, unless the operator needs its data."""
    static = OPERATORS[node.kind].static
    return [folding.as_view(tracer, x) if x and position not in static else x for position, x in enumerate(inputs)]


def _evaluate(node: OnnxNode, inputs: Sequence[Value | None], optional: bool) -> list[Value] | None:
    if node.kind in _TRACED:
        tracer = Tracer()
        outputs = trace_operator(tracer, node, with_views(tracer, node, inputs))
        if (results := folding.run_nodes(tracer.nodes, outputs, optional)) is not None:
            return list(map(_folded, outputs, results))
    arrays = [known(x) for x in inputs if x]
    if node.kind in folding.ELEMENTWISE:
        return [_constant(folding.elementwise(node, arrays, lambda *given: _by_reference(node, given)[0], optional))]
    if optional and (not can_evaluate(node) or any(map(folding.is_large_broadcast, arrays))):
        return None
    if node.kind == "GatherElements":  # the evaluator fails where the indices cover only part of the other axes
        (x, indices), axis = arrays, node.get("axis", 0) % arrays[0].ndim
        part = tuple(slice(None if other == axis else size) for other, size in enumerate(indices.shape))
        return [_constant(np.take_along_axis(x[part], indices, axis))]
    if node.kind in _FOLDED_BY_TRACING:
        return list(trace_operator(Tracer(), node, inputs))
    return list(map(_constant, _by_reference(node, arrays)))


def _folded(y: Value, array: np.ndarray) -> Value:
    if y.data is None:
        return _constant(array)
    # A view's key is derived from its source's. For part of a shape, that would change with the batch size.
    return Value(y.spec, array) if array.size <= MAX_RANK else y


def _constant(array: np.ndarray) -> Value:
    """A double keeps its precision here, although it is declared as the float32 that a device would get."""
    return constant(array, FLOAT32 if array.dtype == FLOAT64 else None)


def _by_reference(node: OnnxNode, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    feeds = dict(zip(filter(None, node.inputs), arrays, strict=True))
    is_old = node.opset < _REDEFINED_IN.get(node.kind, 0)
    specs = tuple((name, Spec.of(x) if is_old else None) for name, x in feeds.items())  # for the version converter
    with warnings.catch_warnings(action="ignore"):
        evaluator = _evaluator(node.proto.SerializeToString(), node.opset, specs)
        return [np.asarray(y) for y in evaluator.run(None, feeds)]


@functools.lru_cache(maxsize=4096)
def _evaluator(serialized: bytes, opset: int, specs: tuple[tuple[str, Spec | None], ...]) -> "ReferenceEvaluator":
    node = NodeProto.FromString(serialized)
    node.domain = ""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
        if spec
        else helper.make_empty_tensor_value_info(name)
        for name, spec in specs
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return _evaluator_for(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), opset)


def _evaluator_for(proto: ModelProto, least_opset: int) -> "ReferenceEvaluator":
    from onnx.reference import ReferenceEvaluator

    needed = max([least_opset, *(_REDEFINED_IN.get(node.op_type, 0) for node in every_node(proto.graph.node))])
    if standard_opset(proto.opset_import) < needed:
        proto = version_converter.convert_version(proto, needed)
    return ReferenceEvaluator(proto)


def evaluate_model(
    structure: bytes, weights: tuple[tuple[str, np.ndarray], ...], feeds: Sequence[dict[str, np.ndarray]]
) -> list[list[np.ndarray]]:
    """Runs a whole model in ONNX's reference evaluator. Only `Model.reference` uses this."""
    proto = as_proto(structure, weights)
    for node in (OnnxNode(node, FIRST_OPSET) for node in every_node(proto.graph.node)):
        if node.version is None or node.proto.metadata_props:
            cause = "not in the standard" if node.version is None else "from a function with another opset"
            raise UnsupportedModel(f"the model has no reference, since {node} is {cause}. Compare with ONNX Runtime")
    evaluator = _evaluator_for(proto, _TRUSTED_OPSET)
    return [[np.asarray(y) for y in evaluator.run(None, feed)] for feed in feeds]
