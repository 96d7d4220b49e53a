"""Models as ONNX Runtime's optimiser saves them."""

import onnx
import onnxruntime
import pytest

import clserve
from clserve import SpecError, UnsupportedModel
from tests.support.guarded import assert_matches, random_array, session
from tests.support.text import check, expected, parse

LEVELS = onnxruntime.GraphOptimizationLevel
IMAGES, TOKENS = (2, 8, 5, 5), (2, 5, 8)
WEIGHTS = {"w": (8, 8, 3, 3), "m": (8, 8), "g": (8,), "b": (8,), "one": 1.0, "two": 2.0, "half": 0.5, "small": 1e-5}
WEIGHTS |= {"root": 2**0.5, "quick": 1.702, "low": -0.25}
SPREAD = "p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, small) s = Sqrt(e) n = Div(d, s)"
NORM = f"u = ReduceMean<axes=[-1]>(t) d = Sub(t, u) {SPREAD} k = Mul(n, g) y = Add(k, b)"
GELU = "q = Div(t, root) e = Erf(q) a = Add(e, one) k = Mul(t, a) y = Mul(k, half)"


def optimised(proto, path, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("fused", "shape", "body"),
    [
        ("LayerNormalization", TOKENS, f"t = Relu(x) {NORM}"),
        ("SimplifiedLayerNormalization", TOKENS, f"d = Relu(x) {SPREAD} y = Mul(n, g)"),
        ("SkipLayerNormalization", TOKENS, f"h = MatMul(x, m) t = Add(h, x) {NORM}"),
        ("Gelu", TOKENS, f"t = MatMul(x, m) {GELU}"),
        ("BiasGelu", TOKENS, f"h = Tanh(x) t = Add(h, b) {GELU}"),
        ("QuickGelu", TOKENS, "k = Mul(x, quick) s = Sigmoid(k) y = Mul(x, s)"),
        ("FusedMatMul", TOKENS, "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) y = Mul(p, half)"),
        (
            "FusedMatMul",
            TOKENS,
            "r = Relu(x) t = Transpose<perm=[1,2,0]>(x) u = Transpose<perm=[1,0,2]>(r) y = MatMul(t, u)",
        ),
        ("FusedGemm", (2, 8), "t = Gemm(x, m, b) y = LeakyRelu<alpha=0.3>(t)"),
        ("FusedConv", IMAGES, "t = Conv(x, w, b) y = Clip(t, low, half)"),
        ("FusedConv", IMAGES, "t = Conv(x, w, b) y = HardSigmoid<alpha=0.3, beta=0.4>(t)"),
    ],
)
def test_a_fused_operator(fused, shape, body, tmp_path):
    proto = parse(f"(float{list(shape)} x) => (float[] y) {{{body}}}", 14, **WEIGHTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert fused in optimised(proto, tmp_path / "m.onnx")
    x = random_array(0, shape)
    assert_matches(session().run(clserve.load(tmp_path / "m.onnx"), x), expected(proto, x)[0])


def with_domains(graph):
    proto = parse(graph, **WEIGHTS)
    proto.opset_import.extend(
        onnx.helper.make_opsetid(domain, 1) for domain in ("com.microsoft", "com.microsoft.nchwc")
    )
    return proto


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        (TOKENS, "y = com.microsoft.FastGelu(x, b)"),
        (TOKENS, 'n, "", "", t = com.microsoft.SkipLayerNormalization(x, x, g, b, b) y = Sub(n, t)'),
        (IMAGES, 'y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, x)'),
    ],
)
def test_the_optional_inputs_and_outputs_of_fused_operators(shape, node):
    assert check(with_domains(f"(float{list(shape)} x) => (float[] y) {{{node}}}"), shape)


def test_layer_norm_in_an_older_opset_has_a_reference():
    model = clserve.load(parse("(float[N,8] x) => (float[] y) {y = LayerNormalization(x, g, b)}", 14, **WEIGHTS))
    x = random_array(0, (2, 8))
    assert_matches(session().run(model, x), model.reference(x))


def test_an_unsupported_one_is_named():
    body = "a = com.microsoft.nchwc.ReorderInput(x) y = com.microsoft.MoE(a)"
    with pytest.raises(UnsupportedModel, match=r"(?s)ReorderInput is not supported.*ORT_ENABLE_EXTENDED.*MoE is not"):
        clserve.load(with_domains(f"(float[N,8] x) => (float[] y) {{{body}}}"))


def test_one_that_lacks_an_input_is_not_valid():
    with pytest.raises(SpecError, match="takes 2 to 3 inputs"):
        clserve.load(with_domains("(float[N,8] x) => (float[] y) {y = com.microsoft.FusedGemm(x)}"))
