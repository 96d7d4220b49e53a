"""Results that have one right value: integers, and floats that are rounded or compared."""

from dataclasses import replace

import numpy as np
import pytest

import clserve
from clserve import UnsupportedModel, ops
from tests.support.guarded import DEVICE, LAYOUTS, guarded_session, in_layout, random_array, session
from tests.support.text import expected, parse

LARGE = 2**24 + 1 + 2 * np.arange(2 * 9 * 2 * 4).reshape(2, 9, 2, 4) ** 3
DOUBLE = {"ten": np.float64([10]), "half": np.float64([0.5]), "last": [-1], "zero": [0]}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize(
    ("body", "right"),
    [
        ("t = Mul(x, three) q = Div(t, x) y = Floor(q)", lambda x: np.full_like(x, 3)),
        ("t = Mul(x, three) q = Div(t, three) y = Ceil(q)", lambda x: x),
        ("s = Mul(x, x) r = Sqrt(s) y = Floor(r)", lambda x: x),
        ("s = Mul(x, x) r = Pow(s, half) y = Ceil(r)", lambda x: x),
        ("y = Div(three, x)", lambda x: 3 / x),
        ("y = Reciprocal(x)", lambda x: 1 / x),
        ("y = Sqrt(x)", np.sqrt),
    ],
)
def test_division_and_square_roots_are_correctly_rounded(body, right, precision):
    model = clserve.load(parse(f"(float[N] x) => (float[] y) {{{body}}}", three=3.0, half=0.5))
    x = np.arange(1, 4097, dtype=np.float32)
    np.testing.assert_array_equal(session(precision).run(model, x), right(x))


def test_a_mean_of_equal_numbers_is_that_number():
    x = np.arange(1, 1025, dtype=np.float32)[None, :, None, None] * np.ones((7, 7), np.float32)
    np.testing.assert_array_equal(session().run(ops.GlobalAvgPool(), x), x[:, :, :1, :1])


@pytest.mark.parametrize("between", ["Identity", "Relu"])
def test_a_division_that_is_rounded_is_not_folded_into_a_dense_layer(between):
    body = f"m = MatMul(x, w) q = Div(m, k) r = {between}(q) y = Floor(r)"
    model = clserve.load(parse(f"(float[N,1] x) => (float[] y) {{{body}}}", w=np.float32([[41]]), k=41.0))
    x = np.arange(1, 257, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(session().run(model, x), x)


@pytest.mark.parametrize("style", ["native", "gpu"])
@pytest.mark.parametrize("channels", [3, 9])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_a_change_of_layout_keeps_every_bit_of_an_integer(dtype, channels, style):
    body = "t = Transpose<perm=[0,3,1,2]>(x) y = Pad(t, pads)"
    model = clserve.load(parse(f"({dtype}[N,H,W,C] x) => ({dtype}[] y) {{{body}}}", pads=[0] * 7 + [1]))
    x = random_array(0, (2, 3, 4, channels), dtype)
    right = np.pad(x.transpose(0, 3, 1, 2), [(0, 0)] * 3 + [(0, 1)])
    for layout in LAYOUTS:
        np.testing.assert_array_equal(
            guarded_session(style).run(model, in_layout(x, layout), layout), in_layout(right, layout)
        )


@pytest.mark.parametrize("style", ["native", "gpu"])
@pytest.mark.parametrize(
    "body",
    [
        "q = Div(d, ten) e = Floor(q)",
        "m = ReduceMean(d, last) s = Sub(d, m) e = Round(s)",
        "m = ReduceMax(d, zero) c = Concat<axis=0>(d, m) p = Pad(c, pads) e = Relu(p)",
        "t = Transpose<perm=[0,1,3,2]>(d) m = MatMul(t, w) e = Mul(m, half)",
        "l = Log(d) t = Tanh(l) s = Sigmoid(t) m = Mul(s, d) e = Ceil(m)",
        "k = ConstantOfShape<value=double[1]{16777217}>(sizes) e = Sub(d, k)",
    ],
)
def test_integers_come_back_exactly_from_float64(body, style):
    numbers = DOUBLE | {"pads": [0, 0, 1, 0] * 2, "w": np.float64([[1, 2], [3, -1]]), "sizes": [2, 9, 2, 4]}
    proto = parse(f"(int64[N,C,H,W] x) => (int64[] y) {{d = Cast<to=11>(x) {body} y = Cast<to=7>(e)}}", **numbers)
    np.testing.assert_array_equal(
        guarded_session(style).run(clserve.load(proto), LARGE), expected(proto, LARGE)[0], strict=True
    )


@pytest.mark.parametrize(
    ("signature", "body", "x", "right"),
    [
        ("double", "f = Floor(x) y = Cast<to=7>(f)", np.float64([123456789.5]), [123456789]),
        ("double", "y = Floor(x)", np.float64([1 - 1e-11]), [0]),
        ("double", "y = Mod<fmod=1>(x, big)", np.float64([1_700_000_001 - 7e8]), [1]),
        ("int32", "t = Add(two, two) y = Pow(x, t)", np.int32([201]), [201**4]),
        ("double", "y = Greater(x, big)", np.float64([1e9, 1e9 + 1]), [False, True]),
        ("float", "d = Cast<to=11>(x) m = Mul(d, big) y = Cast<to=7>(m)", np.float32([1.25 + 2**-20]), [1250000953]),
        ("int64", "d = Cast<to=11>(x) s = Sub(d, big) y = Cast<to=1>(s)", np.int64([10**9 + 1]), [1]),
        ("int64", "d = Cast<to=11>(x) y = ArgMax(d)", np.int64([2**40, 2**40 + 1]), [1]),
        (
            "int64",
            "d = CastLike(x, big) s = Add(d, big) y = CastLike(s, x)",
            np.int64([2**30 + 1]),
            [2**30 + 1 + 10**9],
        ),
        ("int64", "g = Gather(table, x) y = Cast<to=7>(g)", np.int64([1]), [2**40 + 1]),
        ("int64", "y = Pow(x, two)", np.int64([100_001]), [100_001**2]),
        ("int64", "y = Pow(x, root)", np.int64([(2**25 + 1) ** 2, (2**25 + 1) ** 2 - 9]), [2**25 + 1, 2**25]),
        ("int64", "f = Cast<to=1>(x) y = Pow(x, f)", np.int64([11]), [11**11]),
        ("int32", "y = ReduceL2(x)", np.int32([3, 4]) * (2**24 + 1), [5 * (2**24 + 1)]),
        ("int64", "u = Unsqueeze(x, zero) y = Gemm<alpha=0.5, transB=1>(u, u)", np.int64([2**14 + 2]), [[134250498]]),
        ("int32", 'y = Resize<mode="linear">(x, "", twice)', np.int32([1, 5]) + 2**26, np.int32([1, 2, 4, 5]) + 2**26),
    ],
)
def test_no_operator_passes_an_integer_through_float32(signature, body, x, right):
    numbers = {"big": np.float64([1e9]), "table": np.float64([0, 2**40 + 1]), "twice": np.float32([2]), "zero": [0]}
    proto = parse(f"({signature}[N] x) => (int64[] y) {{{body}}}", two=2.0, root=0.5, **numbers)
    np.testing.assert_array_equal(session().run(clserve.load(proto), x), right)


def test_doubles_reach_a_model_through_a_pad():
    model = clserve.load(parse("(double[N] x) => (int64[] y) {y = Cast<to=7>(x)}"))
    op = ops.Sequential(ops.Pad(pads=[(1, 0)]), model)
    assert session().run(op, np.float64([2**40 + 1])).tolist() == [0, 2**40 + 1]


def test_integers_that_would_pass_through_a_float32_kernel_are_refused():
    body = "d = Cast<to=11>(x) p = MaxPool<kernel_shape=[1,2]>(d) y = Cast<to=7>(p)"
    model = clserve.load(parse(f"(int64[N,C,H,W] x) => (int64[] y) {{{body}}}"))
    with pytest.raises(UnsupportedModel, match="MaxPool 'p' has no float64 kernel"):
        session().run(model, LARGE)


def test_a_device_without_float64_refuses_only_what_needs_it():
    own = clserve.Session(DEVICE)
    own._engine.target = replace(own._engine.target, doubles=False)
    exact = parse("(double[N] x) => (int64[] y) {f = Floor(x) y = Cast<to=7>(f)}")
    with pytest.raises(UnsupportedModel, match="needs float64"):
        own.run(clserve.load(exact), np.ones(2))
    floats = parse("(double[N] x) => (double[] y) {y = Mul(x, half)}", **DOUBLE)
    np.testing.assert_array_equal(own.run(clserve.load(floats), np.ones(2)), np.float32([0.5, 0.5]), strict=True)
    assert own.run(ops.Pad(pads=[(1, 0)]), np.float64([2**40 + 1])).tolist() == [0, 2**40 + 1]
