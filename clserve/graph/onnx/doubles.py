"""Which of a model's float64 tensors really are float64 on the device. The others are computed as float32.

A tensor stays float64 if it holds 32-bit or 64-bit integers, if an integer, a rounding or a comparison depends on it,
or if it is computed from such a tensor.
"""

from collections.abc import Sequence

from clserve.errors import UnsupportedModel
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import dtype_of, is_wide_integer
from clserve.graph.onnx.node import OPERATORS, OnnxNode
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT32, FLOAT64

_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "IsInf", "Less", "LessOrEqual"
_DISCRETE = *_COMPARISONS, "ArgMax", "ArgMin", "Hardmax", "TopK"
_ROUNDINGS = "Ceil", "Floor", "Mod", "Round"
_MIXED_TYPES = "CastLike", "If"  # their float32 inputs stay float32 beside a double


def mark_exact(nodes: Sequence[OnnxNode]) -> set[str]:
    """Sets each node's `is_exact` and `feeds_wide_integer`, and gives the tensors that exact nodes read."""
    exact, feeding = set[str](), set[str]()
    for node in reversed(nodes):
        if node.kind in ("Shape", "Size") or node.kind not in OPERATORS:
            continue
        result = dtype_of(node.get("to")) if node.kind == "Cast" else None
        is_discrete = node.kind in _DISCRETE or (result is not None and result.kind in "iub")
        if is_discrete:
            node.feeds_wide_integer = result is not None and is_wide_integer(result)
        else:
            node.feeds_wide_integer = not feeding.isdisjoint(node.outputs)
        passes_on = not exact.isdisjoint(node.outputs) and not OPERATORS[node.kind].float32_only
        node.is_exact = is_discrete or passes_on or node.kind in (*_ROUNDINGS, "CastLike")  # CastLike may give integers
        exact.update(node.inputs * node.is_exact)
        feeding.update(node.inputs * node.feeds_wide_integer)
    return exact


def at_one_precision(tracer: Tracer, node: OnnxNode, inputs: list[Value | None]) -> list[Value | None]:
    """The node's inputs, with its doubles either all float64 or all float32."""
    has_doubles = any(x and x.dtype == FLOAT64 for x in inputs)
    if OPERATORS[node.kind].float32_only:
        if has_doubles and node.feeds_wide_integer:
            raise UnsupportedModel(
                f"{node} has no float64 kernel, so the integers that it gets as float64 would not come back exactly. "
                "If they are below 2**24, cast them to float32 in the model"
            )
        return [x and narrowed(tracer, x) for x in inputs]
    if not (has_doubles or (node.is_exact and any(x and _is_double_constant(x) for x in inputs))):
        return inputs
    keeps_floats = node.kind in _MIXED_TYPES
    return [x if not x or (keeps_floats and not _is_double_constant(x)) else _widened(tracer, x) for x in inputs]


def narrowed(tracer: Tracer, x: Value) -> Value:
    if x.dtype != FLOAT64:
        return x
    return tracer.cast(x, FLOAT32) if x.data is None else constant(x.data, FLOAT32, x.key)


def _widened(tracer: Tracer, x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x
    return tracer.cast(x, FLOAT64) if x.data is None else constant(x.data, FLOAT64, x.key)


def _is_double_constant(x: Value) -> bool:
    return x.data is not None and x.data.dtype == FLOAT64
