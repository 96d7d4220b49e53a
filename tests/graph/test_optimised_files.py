"""Models as ONNX Runtime's optimiser saves them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import clserve
from clserve import SpecError, UnsupportedModel
from tests.support.guarded import assert_matches, random_array, session
from tests.support.text import check, expected, model_of, parse

LEVELS = onnxruntime.GraphOptimizationLevel
IMAGES, TOKENS = (2, 8, 5, 5), (2, 5, 8)
WEIGHTS = {"w": (8, 8, 3, 3), "m": (8, 8), "g": (8,), "b": (8,), "one": 1.0, "two": 2.0, "half": 0.5, "small": 1e-5}
WEIGHTS |= {"root": 2**0.5, "quick": 1.702, "low": -0.25, "position": (5, 8)}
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
        (TOKENS, "y = com.microsoft.SkipLayerNormalization(x, position, g)"),
        (
            TOKENS,
            'n, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, g, b) y = Sub(n, t)',
        ),
        (IMAGES, 'y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, x)'),
    ],
)
def test_the_optional_inputs_and_outputs_of_fused_operators(shape, node):
    assert check(with_domains(f"(float{list(shape)} x) => (float[] y) {{{node}}}"), shape)


@pytest.mark.parametrize("inputs", ["ids, types, m, m, m, g, b, mask", 'ids, "", m, m, "", g, b, "", places'])
def test_embeddings_with_their_layer_norm(inputs):
    ids = np.int32([[7, 0, 3], [1, 1, 5]])
    given = {"ids": ids, "types": ids % 2, "mask": np.int32([[1, 1, 1], [1, 0, 0]]), "places": ids[::-1].copy()}
    given = {name: x for name, x in given.items() if name in inputs}
    body = f"y, lengths, total = com.microsoft.EmbedLayerNormalization<epsilon=0.01>({inputs}) => y, lengths, total"
    check(model_of(body, given, **WEIGHTS), *given.values())


def bert_layer():
    """As PyTorch's older exporter writes it, which is the form that the optimiser recognises."""

    def heads(name, order):
        return f"""{name}0 = MatMul(e, w{name}) {name}1 = Add(b{name}, {name}0) {name}2 = Reshape({name}1, split)
                   {name} = Transpose<perm={order}>({name}2)"""

    body = f"""s = Shape(ids) length = Gather(s, second) end = Unsqueeze(length, first)
        places = Slice(counting, first, end, axis1, axis1) word = Gather(words, ids) kind = Gather(kinds, types)
        place = Gather(positions, places) e0 = Add(word, kind) e1 = Add(e0, place)
        e = LayerNormalization<axis=-1, epsilon=1e-12>(e1, g, b)
        m0 = Unsqueeze(mask, axis1) m1 = Unsqueeze(m0, axis2) m2 = Cast<to=1>(m1) m3 = Sub(one, m2) m4 = Mul(m3, least)
        {heads("q", [0, 2, 1, 3])} {heads("k", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
        a0 = MatMul(q, k) a1 = Div(a0, two) a2 = Add(a1, m4) a3 = Softmax<axis=3>(a2) a4 = MatMul(a3, v)
        a5 = Transpose<perm=[0,2,1,3]>(a4) a6 = Reshape(a5, merged) o0 = MatMul(a6, wo) o1 = Add(bo, o0) o2 = Add(o1, e)
        n = LayerNormalization<axis=-1, epsilon=1e-12>(o2, g, b) h = MatMul(n, m) t = Add(b, h)
        t0 = Div(t, root) t1 = Erf(t0) t2 = Add(t1, one) t3 = Mul(t, t2) y = Mul(t3, half)"""
    weights = {f"w{name}": (8, 8) for name in "qkvo"} | {f"b{name}": (8,) for name in "qkvo"}
    weights |= {"words": (20, 8), "kinds": (2, 8), "positions": (64, 8), "counting": [list(range(64))], "least": -1e4}
    weights |= {"second": 1, "first": [0], "axis1": [1], "axis2": [2], "split": [0, 0, 2, 4], "merged": [0, 0, 8]}
    signature = "(int64[N,L] ids, int64[N,L] types, int64[N,L] mask) => (float[N,L,8] y)"
    proto = parse(f"{signature} {{{body}}}", 17, **WEIGHTS, **weights)
    for index, node in enumerate(proto.graph.node):
        node.name = f"node{index}"
    return proto


@pytest.mark.full
@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_bert_from_the_transformer_optimiser(attention, tmp_path):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    result = optimizer.optimize_by_fusion(bert_layer(), "bert", 2, 8, options)
    result.save_model_to_file(str(tmp_path / "m.onnx"))
    fused = {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert fused >= {attention, "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}

    ids = np.random.default_rng(0).integers(0, 20, (3, 6))
    batch = {"ids": ids, "types": ids % 2, "mask": np.int64(np.arange(6) < [[6], [2], [4]])}
    model = clserve.load(tmp_path / "m.onnx")
    assert_matches(session().run(model, batch), expected(bert_layer(), *batch.values())[0])
    assert model.rows_independent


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
