"""The operators that ONNX Runtime's optimiser writes in place of several standard ones."""

import numpy as np
from onnx import helper

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OPERATORS, OnnxNode, operator
from clserve.graph.onnx.operators.convolutions import convolve
from clserve.graph.onnx.operators.coordinates import simplified
from clserve.graph.onnx.operators.matrices import gemm, matmul, scaled
from clserve.graph.onnx.operators.normalization import layer_norm, rms_norm
from clserve.graph.onnx.operators.windows import refuse_past_3d
from clserve.graph.tracer import Tracer

# The activations that can be fused, with the attributes that their numbers stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
}


def _refuse_activation(node: OnnxNode) -> str | None:
    kind = node.get("activation")
    if kind and not (isinstance(kind, str) and kind in _ACTIVATIONS):
        return f"the fused activation {kind} is not supported"
    return refuse_past_3d(node)


def _activated(t: Tracer, node: OnnxNode, x: Value) -> Value:
    if not (kind := node.get("activation")):
        return x
    numbers = {name: node.get(f"activation_{name}") for name in _ACTIVATIONS[kind]}
    numbers.update(zip(_ACTIVATIONS[kind], node.get("activation_params", ()), strict=False))
    y = OPERATORS[kind].trace(t, _standard(node, kind, **numbers), x)
    assert isinstance(y, Value)
    return y


def _standard(node: OnnxNode, kind: str, **attributes: float | None) -> OnnxNode:
    return OnnxNode(helper.make_node(kind, [], [], None, None, None, None, **attributes), node.opset)


@operator("com.microsoft.FusedConv", static=(1, 2), refuse=_refuse_activation, float32_only=True)
def fused_conv(
    t: Tracer, node: OnnxNode, x: Value, weight: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    y = convolve(t, node, x, weight, bias)
    return _activated(t, node, t.apply("add", y, residual) if residual else y)


@operator("com.microsoft.FusedGemm", refuse=_refuse_activation)
def fused_gemm(t: Tracer, node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    return _activated(t, node, gemm(t, node, a, b, c))


@operator("com.microsoft.FusedMatMul")
def fused_matmul(t: Tracer, node: OnnxNode, a: Value, b: Value) -> Value:
    def transposed(x: Value, side: str) -> Value:
        if node.get(f"transBatch{side}") and x.rank > 2:
            x = t.transpose(x, (*range(1, x.rank - 1), 0, -1))
        return t.transpose(x, (*range(x.rank - 2), -1, -2)) if node.get(f"trans{side}") and x.rank > 1 else x

    return scaled(t, matmul(t, node, transposed(a, "A"), transposed(b, "B")), node.get("alpha", 1))


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(t: Tracer, node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return t.apply("tanh_gelu" if node.kind.endswith("FastGelu") else "gelu", t.apply("add", x, bias) if bias else x)


@operator("com.microsoft.QuickGelu")
def quick_gelu(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("multiply", x, t.apply("sigmoid", t.apply("multiply", x, node.get("alpha", 1.702))))


def _refuse_statistics(node: OnnxNode) -> str | None:
    return "its statistics, which serve training, are not supported" if node.wants(1) or node.wants(2) else None


operator("SimplifiedLayerNormalization", refuse=_refuse_statistics)(rms_norm)


@operator("com.microsoft.SkipLayerNormalization", refuse=_refuse_statistics, float32_only=True)
def skip_layer_norm(
    t: Tracer,
    node: OnnxNode,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    total = t.apply("add", t.apply("add", x, bias) if bias else x, skip)
    plain = _standard(node, "LayerNormalization", epsilon=node.get("epsilon", 1e-12))
    return [*layer_norm(t, plain, total, scale, shift), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", refuse=_refuse_statistics, float32_only=True)
def skip_rms_norm(
    t: Tracer, node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    total = t.apply("add", t.apply("add", x, bias) if bias else x, skip)
    y = rms_norm(t, _standard(node, "RMSNormalization", epsilon=node.get("epsilon", 1e-12)), total, scale)
    return [y, y, y, total]  # the second and third, its statistics, are refused


@operator("com.microsoft.EmbedLayerNormalization", float32_only=True)
def embed_layer_norm(
    t: Tracer,
    node: OnnxNode,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    """The outputs are the normalised sum of the embeddings, the number of tokens in each row, and the sum itself."""
    if ids.rank != 2 or (segments is None) != (segment_table is None):
        raise InputError("expected token ids of 2 axes, and segment ids only together with their embeddings")

    def embedded(table: Value, indices: Value) -> Value:
        return t.gather(table, simplified(t, indices), 0, checked=True)

    positions = positions or constant(np.arange(ids.shape[1]))
    total = t.apply("add", t.gather(word_table, ids, 0, checked=True), embedded(position_table, positions))
    if segments and segment_table:
        total = t.apply("add", total, embedded(segment_table, segments))
    plain = _standard(node, "LayerNormalization", epsilon=node.get("epsilon", 1e-12))
    is_token = t.apply("equal", mask, 1) if mask else t.expand(constant(0, np.int32), ids.shape)
    return [
        layer_norm(t, plain, total, scale, shift)[0],
        t.reshape(t.reduce("sum", is_token, [1]), ids.shape[:1]),
        total,
    ]
