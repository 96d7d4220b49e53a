"""A model's inputs and outputs, and which batches it takes."""

import pickle

import numpy as np
import pytest
from pydantic import ValidationError

import clserve
from clserve import InputError, ops
from clserve.runtime.device.capacity import Capacity
from tests.support.guarded import DEVICE, assert_matches, guarded_session, in_layout, random_array, session
from tests.support.text import expected, parse

X = random_array(0, (3, 4, 6, 6))
WEIGHTS = {
    "w": (16, 4, 3, 3),
    "zero": [0],
    "one": [1],
    "eight": [8],
    "flat": [1, -1],
    "every": [-1],
    "token": (1, 1, 6, 6),
}
CONV = parse("(float[N,4,H,W] x) => (float[] y) {y = Conv(x, w)}", w=(16, 4, 3, 3))
PAIR = parse("(float[N,4] a, int64[N,1] b) => (float[] sum, float[] a) {c = Cast<to=1>(b) sum = Add(a, c)}")


def model_of(rows, body):
    return parse(f"(float[{rows},4,6,6] x) => (float[] y) {{{body}}}", **WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w) y = Reshape(c, flat)",
        "c = Concat<axis=1>(token, x) y = Relu(c)",
        "s = Squeeze(x, zero) t = Transpose(s) m = Softmax<axis=0>(t) y = Unsqueeze(m, zero)",
        "s = Reshape(x, every) c = Concat<axis=0>(s, s) g = Slice(c, one, eight) y = Unsqueeze(g, zero)",
        "t = Transpose<perm=[1,0,2,3]>(x) g = Gather(t, one) y = MatMul(g, x)",
    ],
)
def test_a_model_for_one_row_takes_any_batch(body):
    proto = model_of(1, body)
    model, rows = clserve.load(proto), np.concatenate([expected(proto, row[None])[0] for row in X])
    assert model.rows_independent
    assert_matches(session().run(model, X), rows)
    assert_matches(model.reference(X), rows)
    assert session().run(model, X[:0]).shape == (0, *rows.shape[1:])


@pytest.mark.parametrize(
    ("rows", "body"),
    [(1, "y = Softmax<axis=0>(x)"), (1, "y = ReduceMean(x)"), (1, "y = Reshape(x, every)"), (2, "y = Relu(x)")],
)
def test_otherwise_the_error_says_how_to_export_it_again(rows, body):
    proto = model_of(rows, body)
    model = clserve.load(proto)
    assert not model.rows_independent
    assert_matches(session().run(model, X[:rows]), expected(proto, X[:rows])[0])
    with pytest.raises(InputError, match=f"batches of exactly {rows}.*has 3 rows.*dynamic_axes"):
        session().run(model, X)


@pytest.mark.parametrize(
    ("body", "independent"),
    [
        ("y = Conv(x, w)", True),
        ("t = Transpose(x) s = Softmax<axis=0>(t) y = Transpose(s)", True),
        (
            "s = Shape<end=1>(x) c = Concat<axis=0>(s, one, one, one) e = Expand(token, c) y = Concat<axis=1>(e, x)",
            True,
        ),
        ("s = Shape(x) f = Reshape(x, every) r = Relu(f) y = Reshape(r, s)", True),
        ("y = Softmax<axis=0>(x)", False),
        ("m = ReduceMean(x, zero) y = Sub(x, m)", False),
        ("y = Slice(x, zero, eight)", False),
        ("y = Concat<axis=0>(x, x)", False),
        ("s = Shape(x) t = Transpose(x) y = Reshape(t, s)", False),
        ("s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)", False),
        ("f = Flatten(x) y = Gemm<transB=1>(f, f)", False),
        ("f = Flatten(x) m = ReduceMax(f, one) t = Transpose(m) y = Add(m, t)", False),
    ],
)
def test_whether_rows_are_independent(body, independent):
    assert clserve.load(model_of("N", body)).rows_independent is independent


def small_session():
    small = clserve.Session(DEVICE)
    small._engine._planner.capacity = Capacity(200, 2**30)
    return small


@pytest.mark.parametrize("special", [45, 12, 9])
def test_no_slice_has_a_size_that_the_model_treats_differently(special):
    body = "n = Shape<end=1>(x) e = Equal(n, special) c = Cast<to=1>(e) y = Add(x, c)"
    model = clserve.load(parse(f"(float[N,4] x) => (float[] y) {{{body}}}", special=[special]))
    with pytest.raises(clserve.DeviceError, match="cannot run in slices"):
        small_session().run(model, random_array(0, (45, 4)))  # three slices of 12, and one of 9
    assert_matches(small_session().run(model, x := random_array(1, (40, 4))), x)


@pytest.mark.parametrize("declared", ["M", 1])
@pytest.mark.parametrize("inputs", ["float[N,4] a, float[{},4] b", "float[{},4] b, float[N,4] a"])
def test_an_input_that_broadcasts_is_not_sliced(inputs, declared):
    model = clserve.load(parse(f"({inputs.format(declared)}) => (float[] y) {{y = Sub(a, b)}}"))
    batch = {"a": random_array(0, (50, 4)), "b": random_array(1, (1, 4))}
    assert_matches(small_session().run(model, batch), batch["a"] - batch["b"])
    assert_matches(model.reference(batch), batch["a"] - batch["b"])


def test_a_table_that_is_an_input_is_not_sliced():
    model = clserve.load(parse("(float[V,2] table, int64[N] i) => (float[] y) {y = Gather(table, i)}"))
    batch = {"table": random_array(0, (5, 2)), "i": np.arange(50) % 5}
    assert_matches(small_session().run(model, batch), batch["table"][batch["i"]])


def test_several_inputs_and_outputs_are_dicts_and_run_in_slices():
    batch = {"b": np.arange(50, dtype=np.int32)[:, None], "a": random_array(0, (50, 4))}
    result = small_session().run(clserve.load(PAIR), batch)
    assert_matches(result, {"sum": batch["a"] + batch["b"], "a": batch["a"]})
    assert not np.shares_memory(result["a"], batch["a"])


def test_a_single_input_may_be_given_either_way():
    model = clserve.load(CONV)
    np.testing.assert_array_equal(session().run(model, {"x": X}), session().run(model, X))


def test_weights_that_arrive_as_inputs_may_change():
    proto = parse("(float[N,4,H,W] x, float[16,4,3,3] w) => (float[] y) {y = Conv(x, w)}")
    model, weight = clserve.load(proto), random_array(1, (16, 4, 3, 3))
    assert not model.rows_independent
    for _ in range(2):
        assert_matches(session().run(model, {"x": X, "w": weight}), expected(proto, X, weight)[0])
        weight += 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_models_own_layout_is_apart_from_the_callers(layout):
    body = "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) y = Transpose<perm=[0,2,3,1]>(c)"
    model = clserve.load(parse(f"(float[N,H,W,4] x) => (float[] y) {{{body}}}", w=(16, 4, 3, 3)), layout="NHWC")
    right = in_layout(expected(CONV, X)[0], layout)
    assert_matches(session().run(model, in_layout(X, layout), layout), right)
    assert_matches(model.reference(in_layout(X, layout), layout), right)


def test_a_model_runs_wherever_a_layer_does():
    op = ops.Sequential(ops.Normalize(mean=0.5, std=0.2), clserve.load(CONV), ops.GlobalMaxPool())
    photos = random_array(0, (2, 9, 8, 4), np.uint8)
    assert op.rows_independent
    assert pickle.loads(pickle.dumps(op)) == op
    assert_matches(session().run(op, photos, "NHWC"), op.reference(photos, "NHWC"))
    with pytest.raises(ValidationError, match="must come first"):
        ops.Sequential(op, clserve.load(PAIR))


@pytest.mark.parametrize("given", ["float16", "float32", "float64"])
def test_the_result_has_the_declared_dtype(given):
    model = clserve.load(parse("(float16[N,4,H,W] x) => (float16[] y) {y = Relu(x)}"))
    y = session().run(model, X.astype(given))
    assert y.dtype == np.float16
    np.testing.assert_array_equal(y, np.maximum(X.astype(np.float16), 0))


@pytest.mark.parametrize("style", ["native", "gpu"])
@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, -5], "Gather 'a'.* index -5 for an axis of 3"),
        ([-4, 0], "Gather 'a'.* index -4 for"),
        ([-(2**40), 0], f"index {-(2**40)} for"),
        ([0, 2], "Gather 'b'.* index 4 for an axis of 4"),
    ],
)
def test_an_index_from_the_batch_that_is_outside_its_axis_is_an_error(ids, message, style):
    body = "a = Gather(words, i) m = Clip(i, low, two) j = Add(m, two) b = Gather(places, j) y = Add(a, b)"
    tables = {
        "words": np.float32([1, 2, 3]),
        "places": np.float32([10, 20, 30, 40]),
        "low": np.int64(-3),
        "two": np.int64(2),
    }
    model = clserve.load(parse(f"(int64[N] i) => (float[] y) {{{body}}}", **tables))
    with pytest.raises(InputError, match=message):
        guarded_session(style).run(model, np.array(ids))
    assert guarded_session(style).run(model, np.array([-3, 1])).tolist() == [41, 42]


def test_an_index_is_checked_in_every_slice():
    model = clserve.load(parse("(int32[N] i) => (float[] y) {y = Gather(table, i)}", table=(3, 4)))
    with pytest.raises(InputError, match="Gather 'y', the batch gives the index 7 for an axis of 3"):
        small_session().run(model, np.int32([0] * 49 + [7]))
    assert small_session().profile(model, np.int32([0, 1]))[-1].family == "gather"


@pytest.mark.parametrize(
    ("proto", "batch", "message"),
    [
        (CONV, X[:, :3], r"'x' has the shape \(any, 4, any, any\), got \(3, 3, 6, 6\)"),
        (CONV, X[0], "lone image"),
        (CONV, X.transpose(0, 2, 3, 1), 'layout="NHWC"'),
        (CONV, X.astype(np.uint8), "ops.Normalize"),
        (CONV, X[:, :, :2], r"at Conv 'y', an image of \(2, 6\) is too small"),
        (CONV, {"image": X}, r"has the inputs \['x'\]"),
        (PAIR, X, r"dict with the keys \['a', 'b'\]"),
        (PAIR, {"a": np.ones((2, 4)), "b": np.ones((2, 1))}, "'b' is int64, got float64"),
    ],
)
def test_a_batch_that_does_not_fit_is_explained(proto, batch, message):
    with pytest.raises(InputError, match=message):
        session().run(clserve.load(proto), batch)


def test_a_profile_has_a_row_for_each_launch():
    proto = model_of("N", "[first] c = Conv(x, w) r = Relu(c) y = GlobalMaxPool(r)")
    proto.graph.node[0].name = "[red]\x1b"
    profile = session().profile(clserve.load(proto), in_layout(X, "NHWC"), "NHWC")
    convolution, pooling = profile
    assert convolution.layers == ("Conv '[red]\\x1b'", "Relu 'r'")
    assert (convolution.flops, pooling.flops) == (2 * 3 * 16 * 16 * 36, 0)
    assert (convolution.family, pooling.bytes) in {
        (family, 4 * 3 * 16 * 17) for family in ("simd", "tiled", "tensor_core")
    }
    assert profile.seconds == convolution.seconds + pooling.seconds > 0
    assert "Conv '[red]\\x1b' + Relu" in str(profile)
