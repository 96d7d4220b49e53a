"""Models that ONNX Runtime's tool has quantized, against ONNX Runtime without its optimisations.

Its integer operators never get uint8 inputs with int8 weights here, since those saturate on a CPU without VNNI.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import clserve
from tests.graph import test_families as families
from tests.graph.random_quantized_graphs import RandomQuantizedGraph
from tests.graph.test_families import SHAPES, C, batch, build
from tests.support.graphs import GraphBuilder, relative_error, run_onnx_runtime
from tests.support.guarded import THOROUGHNESS, guarded_session, random_array, session
from tests.support.needs import library
from tests.support.quantizing import quantized

slow = pytest.mark.full
X = batch(SHAPES[0])
ZERO = np.uint8(0)
UNSIGNED = {"weights": "u8", "per_channel": False}
FORMS = {"QDQ": {}, "QOperator": {"activations": "s8"}, "dynamic": UNSIGNED}


def run(model, x):
    results = session().run(clserve.load(model), x)
    return list(results.values()) if isinstance(results, dict) else [results]


def products(model, x=X):
    return [launch for launch in session().profile(clserve.load(model), x) if launch.flops]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "family", [families.resnet, *(pytest.param(each, marks=slow) for each in families.FAMILIES[1:])]
)
def test_each_family_in_each_form(family, form):
    floats = build(family)
    model = quantized(floats, form, [X], **FORMS[form])
    expected = run_onnx_runtime(model, X, optimised=False)
    if (family, form) == (families.fcn, "QOperator"):  # ONNX Runtime truncates a linear Resize of integers
        expected = clserve.load(model).reference(X).values()
    for result, wanted, unrounded in zip(run(model, X), expected, run_onnx_runtime(floats, X), strict=True):
        assert relative_error(result, wanted) < relative_error(wanted, unrounded)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("QDQ", {}),
        ("QOperator", {"activations": "s8"}),
        pytest.param("QDQ", {"activations": "s8", "per_channel": False, "WeightSymmetric": False}, marks=slow),
        pytest.param("QOperator", UNSIGNED, marks=slow),
        pytest.param("QDQ", {"AddQDQPairToWeight": True, "QDQKeepRemovableActivations": True}, marks=slow),
        pytest.param("QDQ", {"UseQDQContribOps": True}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "layer",
    [
        lambda g, x: g.Relu(g.conv(x, C, 2 * C, 3, stride=2)),
        lambda g, x: families.relu6(g, families.depthwise(g, x)),
        lambda g, x: families.dense(g, g.Reshape(x, [-1, C])),
        lambda g, x: g.MatMul(x, g.normal(12, C)),
    ],
    ids=["conv", "depthwise", "gemm", "matmul"],
)
def test_one_layer_is_within_one_step(layer, form, options):
    model = quantized(build(layer, X.shape), form, [X], **options)
    last = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    step = next(onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name == last.input[1])
    errors = np.rint(np.abs(run(model, X)[0] - run_onnx_runtime(model, X, optimised=False)[0]) / step)
    assert errors.max() <= 1
    assert errors.mean() < 0.01
    assert [launch.is_integer for launch in products(model)] == [True]


@pytest.mark.parametrize("family", [families.resnet, families.mobilenet_v2, families.unet])
def test_tensors_stay_8_bit_between_layers(family):
    model = quantized(build(family), "QDQ", [X])
    assert clserve.load(model).rows_independent
    assert all(launch.is_integer for launch in products(model))
    in_floats = (each.layers for each in session().profile(clserve.load(model), X) if not each.is_integer)
    kinds = {layer.partition(" ")[0] for layers in in_floats for layer in layers}
    assert kinds.isdisjoint({"Add", "Relu", "Clip", "MaxPool", "Concat"})


def test_weights_are_never_widened():
    model = quantized(build(lambda g, x: g.conv(x, C, 512, 5)), "QDQ", [X])
    op, own = clserve.load(model), clserve.Session(session().device)
    assert all(x.dtype == np.int8 for x in op._network._constants.values() if x.spec.size > 512)
    ((_, plan),) = own._engine.prepare(op, X).sliced_plan.slices
    assert max(held.nbytes for held in plan.constants) < 1.5 * 512 * C * 25


def test_a_layer_without_an_integer_kernel_runs_in_floats_and_says_so():
    g = GraphBuilder(opset=21)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input(*X.shape), 2.0**-8, np.int16(3)), 2.0**-8, np.int16(3))
    weight = g.DequantizeLinear(
        random_array(0, (C, C, 1, 1), "uint8"), g.positive(C), np.full(C, 100, np.uint8), axis=0
    )
    model = g.model(g.Conv(x, weight))
    assert relative_error(run(model, X)[0], run_onnx_runtime(model, X, optimised=False)[0]) < 1e-5
    assert [launch.is_integer for launch in products(model)] == [False]
    assert "float" in repr(session().profile(clserve.load(model), X))


@pytest.mark.parametrize(
    "between",
    [
        lambda g, x: g.Pad(x, [0, 0, 1, 0, 0, 0, 2, 1], 0.26),
        lambda g, x: families.halved(g, families.doubled(g, g.Transpose(x, perm=[0, 1, 3, 2]))),
        lambda g, x: g.Concat(g.Clip(x, -0.33, 0.75), g.Neg(x), g.Gather(x, [2, 0, 1]), axis=1),
        lambda g, x: g.Clip(x, 0.5, 0.2),
        lambda g, x: g.Div(x, x),
    ],
)
@pytest.mark.parametrize("scale", [0.01, 0.013])
def test_quantizing_earlier_gives_the_same_codes(between, scale):
    g = GraphBuilder(opset=21)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input(*X.shape), 0.01, np.int8(-9)), 0.01, np.int8(-9))
    model = g.model(g.QuantizeLinear(between(g, x), scale, np.int8(-9)))
    np.testing.assert_array_equal(run(model, X)[0], run_onnx_runtime(model, X, optimised=False)[0])


def test_a_dynamic_model_takes_its_scale_from_the_whole_batch(tmp_path):
    model = quantized(build(lambda g, x: g.linear(x, C, C), ("batch", C)), "dynamic", **UNSIGNED)
    x = batch((4, C)) * np.float32([[1], [1], [1], [300]])
    assert not clserve.load(model).rows_independent
    assert relative_error(run(model, x)[0][:3], run_onnx_runtime(model, x, optimised=False)[0][:3]) < 1e-5
    assert relative_error(run(model, x)[0][:3], run(model, x[:3])[0]) > 0.1
    np.testing.assert_array_equal(run(model, 0 * x)[0], run_onnx_runtime(model, 0 * x)[0])

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert [node.op_type for node in fused.graph.node] == ["DynamicQuantizeMatMul"]
    assert relative_error(run(fused, x)[0], run(model, x)[0]) < 1e-5
    assert [launch.is_integer for launch in products(fused, x)] == [True]


def test_a_dynamic_model_for_one_row_is_not_run_on_more():
    floats = build(lambda g, x: g.Reshape(g.linear(g.Reshape(x, [4, C]), C, C), [1, 4, C]), (1, 4, C))
    model = quantized(floats, "dynamic", **UNSIGNED)
    assert not clserve.load(model).rows_independent
    with pytest.raises(clserve.InputError, match="one zero point for the whole batch"):
        run(model, batch((3, 4, C)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda g, x, codes: g.Conv(x, g.Gather(codes(4, C, 1, 1), [1, 0])),
        lambda g, x, codes: g.Conv(x, g.Reshape(g.MatMul(codes(4, 2), codes(2, C)), [4, C, 1, 1])),
        lambda g, x, codes: g.Add(x, g.MatMul(g.Slice(x, [0], [0], [3]), codes(0, 1))),
    ],
    ids=["gathered", "multiplied", "empty"],
)
def test_a_weight_may_be_computed_from_codes_or_be_empty(layer):
    g = GraphBuilder()
    x = g.input(*X.shape)
    model = g.model(layer(g, x, lambda *shape: g.DequantizeLinear(random_array(0, shape, "int8"), 0.01)))
    assert relative_error(run(model, X)[0], run_onnx_runtime(model, X, optimised=False)[0]) < 1e-5


@pytest.mark.parametrize("axis", [{}, {"axis": 1}], ids=str)
def test_a_quantized_softmax_of_an_old_opset(axis):
    g, x = GraphBuilder(dtype=np.uint8), random_array(0, (2, 3, 4), "uint8")
    parameters = np.float32(0.01), np.uint8(3), np.float32(1 / 256), np.uint8(0)
    model = g.model(g.QLinearSoftmax(g.input(*x.shape), *parameters, opset=11, domain="com.microsoft", **axis))
    model.opset_import.add(domain="com.microsoft", version=1)
    np.testing.assert_allclose(run(model, x)[0], run_onnx_runtime(model, x)[0], atol=1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda g, x, w: g.QLinearConv(x, 0.1, np.int32(999), w, 0.1, ZERO, 0.1, ZERO), "zero point of type int32"),
        (lambda g, x, w: g.QLinearConv(x, 0.1, ZERO, w, 0.1, np.int32(999), 0.1, ZERO), "zero point of type int32"),
        (lambda g, x, w: g.ConvInteger(x, w, ZERO, np.int32(999)), "zero points of their own types"),
        (lambda g, x, w: g.Conv(g.Cast(x, to=1), g.DequantizeLinear(w, g.positive(C), axis=8)), "no axis 8"),
        (lambda g, x, w: g.QLinearSoftmax(x, 0.1, ZERO, 0.1, ZERO, opset="13", domain="com.microsoft"), "opset"),
    ],
)
def test_malformed_nodes_are_refused(layer, message):
    g = GraphBuilder(dtype=np.uint8)
    x, g.dtype = g.input(*X.shape), np.float32
    with pytest.raises(clserve.Error, match=message):
        run(g.model(layer(g, x, random_array(0, (C, C, 1, 1), "uint8"))), X.astype(np.uint8))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 8 * THOROUGHNESS))])
def test_random_graphs_are_exact(seed):
    graph = RandomQuantizedGraph(seed)
    op = clserve.load(RandomQuantizedGraph(seed, rows=1).model if seed % 2 else graph.model)
    results = (guarded_session() if seed % 3 else guarded_session("gpu", "tiled")).run(op, graph.x)
    expected = run_onnx_runtime(graph.model, graph.x, optimised=False)
    for result, wanted in zip(results.values() if len(expected) > 1 else [results], expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_the_documented_way_to_quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.shape_inference.infer_shapes(build(families.resnet)), "model.onnx")
    page = (Path(__file__).parents[2] / "docs/quantization.md").read_text(encoding="utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], {"batches": [X]})
    assert [launch.is_integer for launch in products(onnx.load("int8.onnx"))] == [True] * 4


@slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["ResNet-50", "MobileNetV2", "U-Net"])
def test_whole_networks(name, form, tmp_path):
    library("torchvision")
    from benchmarks.headline.networks import export, network

    floats = onnx.load(export(network(name, *[8] * (name == "U-Net")), tmp_path / "model.onnx"))
    x = batch((2, 3, 64, 64))
    model = quantized(floats, form, [x], **FORMS[form])
    (expected,) = run_onnx_runtime(model, x, optimised=False)
    assert relative_error(run(model, x)[0], expected) < relative_error(expected, run_onnx_runtime(floats, x)[0])
    if form == "QDQ":  # the other form leaves deconvolutions in floats
        assert all(launch.is_integer for launch in products(model, x))


@slow
def test_a_transformer_that_was_optimised_and_then_quantized():
    g, ids = GraphBuilder(dtype=np.int32), random_array(0, (3, 9), "int32") % 50
    x, g.dtype = g.input("batch", 9), np.float32
    tables = g.normal(50, C), g.normal(9, C), g.normal(50, C), g.positive(C), g.normal(C)
    y = g.EmbedLayerNormalization(x, x, *tables, domain="com.microsoft", outputs=2)[0]
    floats = g.model(g.Attention(y, g.normal(C, 3 * C), g.normal(3 * C), num_heads=2, domain="com.microsoft"))
    floats.opset_import.add(domain="com.microsoft", version=1)
    model = quantized(floats, "dynamic", DefaultTensorType=onnx.TensorProto.FLOAT, **UNSIGNED)
    assert {"QEmbedLayerNormalization", "QAttention"} <= {node.op_type for node in model.graph.node}
    assert relative_error(run(model, ids)[0], run_onnx_runtime(model, ids, optimised=False)[0]) < 1e-4
    assert products(model, ids)[0].is_integer


def test_a_floor_after_integer_sums_sees_a_true_division():
    g, x = GraphBuilder(dtype=np.uint8), np.arange(256, dtype=np.uint8)[:, None]
    sums = g.Cast(g.MatMulInteger(g.input(256, 1), np.int8([[41]])), to=onnx.TensorProto.FLOAT)
    np.testing.assert_array_equal(run(g.model(g.Floor(g.Div(sums, np.float32(41)))), x)[0], x)
