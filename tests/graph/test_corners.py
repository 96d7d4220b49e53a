"""Corners of constants, dtypes and older opsets."""

import numpy as np
import pytest

import clserve
from clserve import UnsupportedModel, ops
from tests.support.guarded import assert_matches, random_array, session
from tests.support.text import check, expected, parse

IMAGE = "(float[N,C,H,W] x) => (float[] y)"
NORM = {"g": (3,), "v": np.float32([1, 2, 3])}


def test_a_tensor_that_only_lends_its_type_stays_a_batch():
    proto = parse(f"{IMAGE} {{v = CastLike(c, x) y = Pad(x, p, v)}}", c=np.int64(3), p=[0, 0, 1, 1, 0, 0, 1, 1])
    assert clserve.load(proto).rows_independent
    check(proto, (2, 3, 4, 5), layout="NHWC")


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Softmax<axis=1>(k)"),
        (11, "BatchNormalization(k, g, g, g, v)"),
        (11, "Unsqueeze<axes=[-2,-1]>(k)"),
        (13, "Slice(k, start, end, back, back)"),
        (10, 'Resize<mode="linear">(k, scales)'),
    ],
)
def test_a_constant_node_means_what_any_other_does(opset, node):
    numbers = {"start": [-9], "end": [-99], "back": [-1], "scales": np.float32([1, 1, 2, 1.5])}
    proto = parse(f"(float[N] x) => (float[] y) {{t = {node} y = Add(t, x)}}", opset, k=(2, 3, 4, 5), **NORM, **numbers)
    assert check(proto, (1,))


def test_the_reference_holds_in_older_opsets():
    proto = parse(f"{IMAGE} {{n = BatchNormalization(x, g, g, g, v) y = Softmax<axis=1>(n)}}", 11, **NORM)
    x = random_array(0, (2, 3, 4, 5))
    assert_matches(clserve.load(proto).reference(x), expected(proto, x)[0])


def test_shape_arithmetic_in_doubles_keeps_their_precision():
    body = "s = Shape(x) d = Cast<to=11>(s) m = Mul(d, k) f = Floor(m) e = Cast<to=7>(f) y = Slice(x, zero, e)"
    model = clserve.load(parse(f"(float[N] x) => (float[] y) {{{body}}}", k=np.array(0.7), zero=[0]))
    assert session().run(model, np.zeros(90)).shape == (62,)


def test_resize_leaves_axes_of_scale_one_alone():
    mode = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="round_prefer_ceil"'
    weights = {"region": np.float32([]), "scales": np.float32([1, 1, 2, 2])}
    proto = parse(f"{IMAGE} {{y = Resize<{mode}>(x, region, scales)}}", 11, **weights)
    assert clserve.load(proto).rows_independent
    check(proto, (2, 3, 4, 5))


def test_a_last_cast_to_float16_does_not_round_the_residual():
    graph = "(float[N,16,H,W] x) => (float16[] y) {c = Conv(x, w) d = Sub(c, x) y = Cast<to=10>(d)}"
    model = clserve.load(parse(graph, w=np.eye(16, dtype=np.float32)[:, :, None, None]))
    y = session().run(model, 1e5 + random_array(0, (1, 16, 3, 3)))
    assert (y.dtype, y.any()) == (np.float16, False)


def test_partial_sums_of_float16_do_not_overflow():
    model = clserve.load(parse("(float16[2,2,2] x) => (float16[] y) {y = ReduceSum(x, axes)}", axes=[0, 2]))
    x = np.full((2, 2, 2), 4e4, np.float16) * np.float16([1, -1])[:, None, None]
    assert session().run(model, x).ravel().tolist() == [0, 0]


@pytest.mark.parametrize(
    "body",
    [
        "p = GlobalAveragePool(x) y = Squeeze(p)",
        "s = Shape<end=1>(x) n = Cast<to=1>(s) k = Div(w, n) y = MatMul(x, k)",
        "s = Shape<end=1>(x) n = Cast<to=1>(s) y = Pad(x, pads, n)",
    ],
)
def test_what_changes_with_the_batch_size_mixes_rows(body):
    proto = parse(f"(float[N,3,4,4] x) => (float[] y) {{{body}}}", w=(4, 4), pads=[0, 0, 1, 1] * 2)
    assert not clserve.load(proto).rows_independent


@pytest.mark.parametrize(
    ("width", "body"),
    [
        (4, "s = Concat<axis=0>(one, n) e = Tile(x, s) y = ReduceSum(e, one)"),
        (2048, "e = Slice(x, zero, n, one) y = ReduceSum(e, one)"),
        (2048, "e, i = TopK(x, n) y = ReduceSum(e, one)"),
        (16, "e = Slice(x, zero, n, one) y = ReduceSum(e, one)"),
        (4, "m = Min(n, eight) c = Cast<to=1>(m) y = Div(x, c)"),
        (4, "m = Greater(n, one) c = Cast<to=1>(m) y = Add(x, c)"),
        (4, "m = Mod(n, two) c = Cast<to=1>(m) y = Add(x, c)"),
        (4, 'c = Cast<to=1>(n) r = Div(fifth, c) s = Add(r, twice) y = Resize<axes=[1], mode="linear">(x, "", s)'),
    ],
)
def test_a_row_whose_result_depends_on_the_number_of_rows_is_not_independent(width, body):
    graph = f"(float[N,{width}] x) => (float[] y) {{n = Shape<end=1>(x) {body}}}"
    proto = parse(graph, zero=[0], one=[1], two=[2], eight=[8], twice=2.0, fifth=0.2)
    x = random_array(0, (8, width))
    (whole,), (part,) = expected(proto, x), expected(proto, x[:1])
    assert not np.allclose(whole[0], part[0])
    assert not clserve.load(proto).rows_independent


def test_two_pairs_of_pads_reach_the_rows_of_a_flattened_batch():
    flatten = clserve.load(parse(f"{IMAGE} {{y = Flatten(x)}}"))
    assert not ops.Sequential(flatten, ops.Pad(pads=((1, 0), (0, 0)))).rows_independent


def test_dropout_in_training_mode_is_refused_at_load():
    with pytest.raises(UnsupportedModel, match=r"model\.eval"):
        clserve.load(parse(f"{IMAGE} {{y = Dropout(x, ratio, mode)}}", ratio=0.5, mode=np.True_))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Hardmax(k)"),
        (10, "Pad<pads=[0,0,-1,1,0,0,1,-2], value=0.5>(k)"),
        (11, "Hardmax<axis=2>(k)"),
        (10, "RoiAlign<output_height=2, output_width=2>(k, boxes, zero)"),
        (16, 'GridSample<mode="bicubic">(k, grid)'),
        (13, "DequantizeLinear(codes, half)"),
        (21, "GroupNormalization<num_groups=3>(k, g, v)"),
    ],
)
def test_a_constant_is_folded_by_the_models_own_opset(opset, node):
    numbers = {"boxes": np.float32([[0, 1, 3, 3]]), "zero": [0], "codes": np.uint8([3, 200]), "half": 0.5}
    body = f"{{t = {node} y = Add(t, x)}}"
    proto = parse(f"(float[N] x) => (float[] y) {body}", opset, k=(2, 3, 4, 5), grid=(2, 3, 3, 2), **NORM, **numbers)
    assert check(proto, (1,))


@pytest.mark.parametrize(("opset", "mode"), [(16, "bicubic"), (20, "cubic")])
def test_cubic_samples_beyond_the_border_of_a_constant_image(opset, mode):
    body = f'z = GridSample<mode="{mode}", padding_mode="border">(image, grid) y = Add(x, z)'
    constants = {"image": random_array(0, (1, 2, 3, 4)), "grid": 1.5 * random_array(1, (1, 3, 3, 2))}
    check(parse(f"{IMAGE} {{{body}}}", opset, **constants), (2, 2, 3, 3))


def test_token_types_that_are_gathered_from_a_constant_by_position():
    body = """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) i = Unsqueeze(r, first)
              t = GatherElements<axis=1>(types, i) y = Add(x, t)"""
    proto = parse(
        f"(float[N,L] x) => (float[] y) {{{body}}}", types=(1, 512), one=np.int64(1), zero=np.int64(0), first=[0]
    )
    assert check(proto, (3, 128))
