"""The operators that ONNX Runtime's optimiser writes in place of several standard ones."""

from onnx import helper

from clserve.graph.graph import Value
from clserve.graph.onnx.node import OPERATORS, OnnxNode, operator
from clserve.graph.onnx.operators.convolutions import convolve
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
