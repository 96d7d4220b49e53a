"""Works out, on the host, what does not depend on a batch's data: constants and shape arithmetic."""

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, defs, helper, version_converter

from clserve.graph.graph import Value, constant
from clserve.graph.onnx.files import as_proto
from clserve.graph.onnx.node import OnnxNode
from clserve.graph.onnx.operators import OPERATORS
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT32, FLOAT64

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
    "If",
    "Loop",
    "Scan",
    "Sequence",
    "SplitToSequence",
    "Optional",
)


# The evaluator gets corners of these wrong, mostly in older opsets. A tracer works out the first kind on constants.
_VIEWS = "CastLike", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"
_LEFT_TO_THE_DEVICE = "Softmax", "Resize", "Upsample", "Conv", "ConvTranspose", "Pool", "LRN"
_TRUSTED_OPSET = 14


def can_evaluate(node: OnnxNode) -> bool:
    if node.kind == "BatchNormalization":
        return node.opset >= _TRUSTED_OPSET
    return defs.has(node.kind) and not node.kind.startswith(_NEVER) and not node.kind.endswith(_LEFT_TO_THE_DEVICE)


def evaluate(node: OnnxNode, inputs: Sequence[Value | None]) -> list[Value]:
    """A double keeps its precision here, although it is declared as the float32 that a device would get."""
    if node.kind in _VIEWS:
        view = OPERATORS[node.kind].trace(Tracer(), node, *inputs)
        assert isinstance(view, Value)
        return [view]
    feeds = {name: x.data for name, x in zip(node.inputs, inputs, strict=True) if x}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        results = [np.asarray(y) for y in _evaluator(node.proto.SerializeToString(), node.opset).run(None, feeds)]
    return [constant(y, FLOAT32 if y.dtype == FLOAT64 else None) for y in results]


@functools.lru_cache(maxsize=4096)
def _evaluator(serialized: bytes, opset: int) -> "ReferenceEvaluator":
    from onnx.reference import ReferenceEvaluator

    node = NodeProto.FromString(serialized)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets={"": opset})


def evaluate_model(
    structure: bytes, weights: tuple[tuple[str, np.ndarray], ...], feeds: Sequence[dict[str, np.ndarray]]
) -> list[list[np.ndarray]]:
    """For `Model.reference` alone."""
    from onnx.reference import ReferenceEvaluator

    proto = as_proto(structure, weights)
    if any(entry.domain in ("", "ai.onnx") and entry.version < _TRUSTED_OPSET for entry in proto.opset_import):
        proto = version_converter.convert_version(proto, _TRUSTED_OPSET)
    evaluator = ReferenceEvaluator(proto)
    return [[np.asarray(y) for y in evaluator.run(None, feed)] for feed in feeds]
