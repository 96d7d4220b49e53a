"""What is fused and what must not be. Arrays are NHWC, so that no kernel is a mere change of layout."""

import numpy as np
import pytest

import clserve
from tests.support import text
from tests.support.guarded import guarded_session, random_array
from tests.support.text import parse

X = (2, 16, 6, 7)
IMAGE = "(float[N,16,H,W] x) => (float[N,C,A,B] y)"
CONV = "Conv<pads=[1,1,1,1]>"
NORM = {"g": (16,), "b": (16,), "m": (16,), "v": np.linspace(0.5, 2, 16, dtype=np.float32)}
W = {"w": (16, 16, 3, 3)}


def kernels(graph, *inputs, **weights):
    ran = text.check(parse(graph, **weights), *(inputs or [X]), layout="NHWC")
    return ["conv" if name.startswith(("simd", "tiled", "tensor_core", "depthwise")) else name for name in ran]


def test_batch_norm_residual_and_activation_are_one_launch():
    body = f"c = {CONV}(x, w, b) n = BatchNormalization(c, g, b, m, v) s = Add(x, n) y = Relu(s)"
    assert kernels(f"{IMAGE} {{{body}}}", **W, **NORM) == ["conv"]


def test_convolutions_that_share_a_weight_each_fold_their_own_batch_norm():
    body = f"""c = {CONV}(x, w) n = BatchNormalization(c, g, b, m, v)
               d = {CONV}(n, w) y = BatchNormalization(d, b, m, g, v)"""
    proto = parse(f"{IMAGE} {{{body}}}", **W, **NORM)
    before, model = proto.SerializeToString(), clserve.load(proto)
    assert len(text.check(proto, X, layout="NHWC")) == 2
    guarded_session().run(model, random_array(0, X))
    assert proto.SerializeToString() == before
    assert model.model_copy() == clserve.load(proto)


@pytest.mark.parametrize(
    ("outputs", "last", "after"),
    [("float[] y", "y = Add(r, c)", []), ("float[] y, float[] c", "y = Neg(r)", ["elementwise"])],
)
def test_a_second_reader_sees_the_unfused_value(outputs, last, after):
    body = f"c = {CONV}(x, w) n = BatchNormalization(c, g, b, m, v) r = Relu(n) {last}"
    assert kernels(f"(float[N,16,H,W] x) => ({outputs}) {{{body}}}", **W, **NORM) == ["conv", *after]


def test_batch_norm_after_a_grouped_deconvolution_scales_its_output_channels():
    body = "c = ConvTranspose<group=4, strides=[2,2]>(x, w) y = BatchNormalization(c, g, b, m, v)"
    assert kernels(f"{IMAGE} {{{body}}}", w=(16, 4, 3, 3), **NORM) == ["conv"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_zero_variance_with_float16_weights_gives_no_infinity(precision):
    one, zero = np.ones(16, np.float16), np.zeros(16, np.float16)
    graph = "(float16[N,16,1,1] x) => (float16[] y) {c = Conv(x, w) y = BatchNormalization(c, one, zero, zero, zero)}"
    model = clserve.load(parse(graph, w=np.full((16, 16, 1, 1), 1000, np.float16), one=one, zero=zero))
    y = guarded_session(precision=precision).run(model, np.full((1, 16, 1, 1), 2**-10, np.float16))
    np.testing.assert_allclose(y.ravel(), np.full(16, 16 * 1000 * 2**-10 / 1e-5**0.5), rtol=2e-3)


@pytest.mark.parametrize(
    ("pad", "reader", "launches"),
    [
        ("Pad(x, pads)", "Conv<strides=[2,2], pads=[1,0,0,1]>(p, w)", 1),
        ("Pad(x, pads, one)", "Conv(p, w)", 2),
        ('Pad<mode="edge">(x, pads)', "Conv(p, w)", 2),
        ("Pad(x, pads)", "ConvTranspose(p, w)", 2),
        ("Pad(x, pads)", "MaxPool<kernel_shape=[3,3]>(p)", 2),
        ("Pad(x, pads)", "AveragePool<kernel_shape=[3,3]>(p)", 2),
    ],
)
def test_only_zeros_in_front_of_a_convolution_are_merged(pad, reader, launches):
    graph, x = f"{IMAGE} {{p = {pad} y = {reader}}}", -np.abs(random_array(0, X))
    assert len(kernels(graph, x, **W, pads=[0, 0, 1, 2, 0, 0, 0, 1], one=1.0)) == launches


@pytest.mark.parametrize("other", [(2, 16, 1, 1), (1, 16, 6, 7), (2, 1, 6, 7)])
def test_an_add_that_broadcasts_is_in_the_epilogue(other):
    graph = f"(float[N,16,H,W] x, float[A,B,C,D] z) => (float[] y) {{c = {CONV}(x, w) y = Add(c, z)}}"
    assert kernels(graph, X, other, **W) == ["conv"]


def test_a_constant_along_the_width_is_no_bias():
    assert kernels(f"{IMAGE} {{c = {CONV}(x, w) y = Add(c, b)}}", (2, 16, 16, 16), **W, b=(16,)) == ["conv"]


def test_arithmetic_that_broadcasts_the_convolution_stays_apart():
    graph = f"{IMAGE} {{p = GlobalAveragePool(x) c = Conv(p, w) y = Mul(c, x)}}"
    assert kernels(graph, w=(16, 16, 1, 1))[-2:] == ["conv", "elementwise"]


def test_an_add_whose_other_input_comes_later_waits_for_it():
    graph = f"{IMAGE} {{c = {CONV}(x, w) p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) y = Add(c, p)}}"
    assert kernels(graph, **W) == ["pool_channels", "conv"]


@pytest.mark.parametrize("last", ["Flatten(c)", "Reshape(c, shape)"])
def test_flattening_is_in_nchw_order(last):
    assert kernels(f"(float[N,16,H,W] x) => (float[] y) {{c = {CONV}(x, w) y = {last}}}", **W, shape=[0, 4, -1])


def test_scales_and_shifts_fold_and_any_activation_fuses():
    body = f"c = {CONV}(x, w) s = Mul(k, c) t = Sub(k, s) u = Div(t, half) g = Sigmoid(u) y = Mul(u, g)"
    assert kernels(f"{IMAGE} {{{body}}}", **W, k=(16, 1, 1), half=0.5) == ["conv"]


def test_a_chain_of_arithmetic_is_one_launch():
    body = "a = Tanh(x) b = Mul(a, k) c = Add(a, b) d = Relu(c) y = Sub(d, x)"
    assert kernels(f"{IMAGE} {{{body}}}", k=(16, 1, 1)) == ["elementwise"]


def test_constants_and_shape_arithmetic_launch_nothing():
    body = """t = Transpose<perm=[1,0,2,3]>(w) u = Tanh(t) c = Conv(x, u)
              s = Shape(c) r = Mul(s, one) y = Reshape(c, r)"""
    assert kernels(f"{IMAGE} {{{body}}}", **W, one=[1]) == ["conv"]


def test_transposes_around_a_dense_layer_move_nothing():
    body = f"""c = {CONV}(x, w) t = Transpose<perm=[0,2,3,1]>(c) d = MatMul(t, k) e = Add(d, b) r = Relu(e)
               y = Transpose<perm=[0,3,1,2]>(r)"""
    assert kernels(f"{IMAGE} {{{body}}}", **W, k=(16, 32), b=(32,)) == ["conv", "conv"]


def test_initializers_among_the_inputs_and_empty_optional_inputs():
    graph = '(float[N,16,H,W] x, float[16,16,3,3] w) => (float[] y) {c = Conv(x, w, "") y = Clip(c, "", top)}'
    assert kernels(graph, **W, top=0.5) == ["conv"]


def test_an_old_opset_with_attributes_for_inputs():
    body = """p = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(x) c = Clip<min=-0.5>(p) u = Upsample<mode="linear">(c, scales)
              s = Slice<starts=[1], ends=[-2], axes=[1]>(u) a, b = Split<axis=1, split=[3,10]>(s)
              m = ReduceSum<axes=[2], keepdims=0>(b) q = Unsqueeze<axes=[1]>(m) y = Softmax<axis=2>(q)"""
    assert text.check(parse(f"{IMAGE} {{{body}}}", opset=9, scales=np.float32([1, 1, 2, 1.5])), X)


@pytest.mark.parametrize("outputs", [3, 17, 24, 64])
@pytest.mark.parametrize(
    ("style", "family", "precision"),
    [
        ("native", None, "fp32"),
        pytest.param("gpu", "tiled", "fp32", marks=pytest.mark.full),
        *(
            pytest.param(style, "tensor_core", name, marks=pytest.mark.gpu)
            for style in ("native", "ampere")
            for name in ("tf32", "fp16")
        ),
    ],
)
def test_each_family_adds_a_residual(style, family, precision, outputs):
    body = "a = ConvTranspose<strides=[2,1]>(x, w) b = ConvTranspose<strides=[2,1]>(x, u) y = Sub(a, b)"
    proto = parse(f"{IMAGE} {{{body}}}", w=(16, outputs, 2, 2), u=(16, outputs, 2, 2))
    assert "elementwise" not in text.check(proto, X, layout="NHWC", runner=guarded_session(style, family, precision))


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_depthwise_convolution_adds_a_residual(kind):
    assert kernels(f"{IMAGE} {{c = {kind}<group=16, pads=[1,1,1,1]>(x, w) y = Add(c, x)}}", w=(16, 1, 3, 3)) == ["conv"]


def test_shifted_windows_are_one_gather():
    roll = "{0}a = Slice({1}, two, end, {2}) {0}b = Slice({1}, zero, two, {2}) {0} = Concat<axis={3}>({0}a, {0}b) "
    body = "n = LayerNormalization(x, g) " + roll.format("r", "n", "one", 1) + roll.format("s", "r", "two", 2)
    body += "p = Reshape(s, split) t = Transpose<perm=[0,1,3,2,4,5]>(p) y = Reshape(t, windows)"
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [99], "split": [0, 2, 3, 3, 3, 16], "windows": [-1, 9, 16]}
    proto = parse(f"(float[N,6,9,16] x) => (float[] y) {{{body}}}", g=(16,), **numbers)
    assert text.check(proto, (2, 6, 9, 16)) == ["normalize_rows", "gather"]
