"""Works out, on the host, what does not depend on a batch's data: constants and shape arithmetic."""

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, NodeProto, helper, version_converter

from clserve.errors import UnsupportedModel
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.functions import every_node
from clserve.graph.onnx.loader import as_proto
from clserve.graph.onnx.node import FIRST_OPSET, OnnxNode, known, standard_opset
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT32, FLOAT64, Spec

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

# An input that reaches a weight or a shape through only these is read on the host, as a parameter.
SHAPE_ARITHMETIC = frozenset(
    [
        "Abs",
        "Add",
        "Cast",
        "CastLike",
        "Ceil",
        "Clip",
        "Concat",
        "ConstantOfShape",
        "Div",
        "Equal",
        "Expand",
        "Flatten",
        "Floor",
        "Gather",
        "Identity",
        "If",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Pow",
        "Range",
        "Reciprocal",
        "ReduceProd",
        "Reshape",
        "Round",
        "Slice",
        "Split",
        "Sqrt",
        "Squeeze",
        "Sub",
        "Tile",
        "Transpose",
        "Unsqueeze",
        "Where",
    ]
)
_NEVER = (
    "Random",
    "Bernoulli",
    "Multinomial",
    "Dropout",
    "Loop",
    "Scan",
    "Sequence",
    "SplitToSequence",
    "Optional",
)


# The evaluator gets corners of these wrong, mostly in older opsets. A tracer works out the first kind on constants.
_TRACED = "CastLike", "Flatten", "Identity", "If", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"
_LEFT_TO_THE_DEVICE = (
    "Softmax",
    "Hardmax",
    "Resize",
    "Upsample",
    "Conv",
    "ConvTranspose",
    "Pool",
    "LRN",
    "GroupNormalization",
)
# Before these opsets the operators meant something else, and the evaluator knows only what they mean now.
_REDEFINED_IN = {"Scatter": 11, "Hardmax": 13, "LogSoftmax": 13, "Softmax": 13, "BatchNormalization": 14}
_REDEFINED_IN |= {"RoiAlign": 16, "DequantizeLinear": 19, "QuantizeLinear": 19, "DFT": 20, "GridSample": 20}
_TRUSTED_OPSET = 14  # for a whole model, whose views and pools the evaluator must do too


def can_evaluate(node: OnnxNode) -> bool:
    return node.version is not None and not node.kind.startswith(_NEVER) and not node.kind.endswith(_LEFT_TO_THE_DEVICE)


def evaluate(node: OnnxNode, inputs: Sequence[Value | None]) -> list[Value]:
    """A double keeps its precision here, although it is declared as the float32 that a device would get."""
    if node.kind in _TRACED:
        views = OPERATORS[node.kind].trace(Tracer(), node, *inputs)
        return [views] if isinstance(views, Value) else list(views)
    feeds = {name: known(x) for name, x in zip(node.inputs, inputs, strict=True) if x}
    is_old = node.opset < _REDEFINED_IN.get(node.kind, 0)
    specs = tuple((name, Spec.of(x) if is_old else None) for name, x in feeds.items())  # converting needs them
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        evaluator = _evaluator(node.proto.SerializeToString(), node.opset, specs)
        results = [np.asarray(y) for y in evaluator.run(None, feeds)]
    return [constant(y, FLOAT32 if y.dtype == FLOAT64 else None) for y in results]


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
    """For `Model.reference` alone."""
    proto = as_proto(structure, weights)
    for node in (OnnxNode(node, FIRST_OPSET) for node in every_node(proto.graph.node)):
        if node.version is None or node.proto.metadata_props:
            cause = "not in the standard" if node.version is None else "from a function with another opset"
            raise UnsupportedModel(f"the model has no reference, since {node} is {cause}. Compare with ONNX Runtime")
    evaluator = _evaluator_for(proto, _TRUSTED_OPSET)
    return [[np.asarray(y) for y in evaluator.run(None, feed)] for feed in feeds]
