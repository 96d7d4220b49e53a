"""Split and Concat copy nothing where kernels can read and write slices of the channels."""

import numpy as np
import pytest

from tests.support.guarded import FAMILIES, guarded_session
from tests.support.text import check, parse

COPIES = {"elementwise", "cast", "convert_pixels", "transpose_blocks", "transpose_tiles"}
IMAGE = "(float[N,C,H,W] x) => (float[] y)"
SAME = "pads=[1,1,1,1]"


def silu(name, source, weight, attributes=""):
    return f"{name}0 = Conv{attributes}({source}, {weight}) {name}1 = Sigmoid({name}0) {name} = Mul({name}0, {name}1) "


def c2f(channels, split="a, b = Split<axis=1, num_outputs=2>(s) "):
    """YOLOv8's block, with two bottlenecks."""
    body = silu("s", "x", "first") + split
    for name, source in (("p", "b"), ("q", "p")):
        body += silu(f"{name}h", source, "inner", f"<{SAME}>") + silu(f"{name}g", f"{name}h", "inner", f"<{SAME}>")
        body += f"{name} = Add({source}, {name}g) "
    body += "k = Concat<axis=1>(a, b, p, q) " + silu("y", "k", "last")
    weights = {"first": (2 * channels, 16, 1, 1), "inner": (channels, channels, 3, 3), "last": (16, 4 * channels, 1, 1)}
    return parse(f"{IMAGE} {{{body}}}", **weights, zero=[0], one=[1], half=[channels], end=[2 * channels])


def copies(proto, runner=None, shape=(2, 16, 9, 11)):
    """Without the casts of the input that float16 needs."""
    ran = check(proto, shape, layout="NHWC", runner=runner)
    return [name for name in ran[ran[0] == "cast" :] if name in COPIES]


@pytest.mark.parametrize("channels", [16, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_yolo_block_has_no_copy(family, channels):
    assert copies(c2f(channels), guarded_session(*family)) == []


def test_a_split_may_be_written_as_slices():
    assert copies(c2f(16, "a = Slice(s, zero, half, one) b = Slice(s, half, end, one) ")) == []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sizes", [(3, 5), (4, 8), (12, 16)], ids=str)
def test_parts_at_any_alignment_are_right(family, sizes):
    body = f"a = Conv(x, u) b = Conv(x, v) k = Concat<axis=1>(a, b) c = Conv<{SAME}>(b, w) y = Concat<axis=1>(k, c)"
    weights = {"u": (sizes[0], 16, 1, 1), "v": (sizes[1], 16, 1, 1), "w": (8, sizes[1], 3, 3)}
    assert check(parse(f"{IMAGE} {{{body}}}", **weights), (2, 16, 5, 7), runner=guarded_session(*family))


@pytest.mark.parametrize("style", ["native", "gpu"])
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_pooling_resizing_and_depthwise_layers_work_in_place(style, precision):
    body = f"""a = Conv(x, u) b = MaxPool<kernel_shape=[3,3], {SAME}>(a) c = Conv<group=16, {SAME}>(b, d)
               e = ConvTranspose<group=16, {SAME}>(c, d) f = AveragePool<kernel_shape=[2,2], strides=[2,2]>(e)
               g = Resize(f, "", twice) k = Concat<axis=1>(a, b, c, e, g) y = Conv(k, w)"""
    weights = {"u": (16, 16, 1, 1), "d": (16, 1, 3, 3), "w": (16, 80, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    proto = parse(f"{IMAGE} {{{body}}}", **weights)
    assert copies(proto, guarded_session(style, None, precision), (2, 16, 6, 10)) == []


@pytest.mark.parametrize(
    ("joined", "count"),
    [
        ("k = Concat<axis=1>(a, a)", 1),
        ("k = Concat<axis=1>(a, x)", 1),
        ("k = Concat<axis=0>(a, b)", 0),
        ("k = Concat<axis=2>(a, b)", 2),
        ("l, r = Split<axis=1, num_outputs=2>(a) k = Concat<axis=1>(r, l, b)", 2),
        ("l, r = Split<axis=1, num_outputs=2>(a) k = Concat<axis=1>(l, b, r)", 2),
        ("l, r = Split<axis=1, num_outputs=2>(a) m, s = Split<axis=1, num_outputs=2>(b) k = Concat<axis=1>(l, s)", 2),
        ("j = Concat<axis=1>(a, b) n = Neg(j) k = Concat<axis=1>(n, j)", 1),
    ],
)
def test_only_parts_that_cannot_be_written_in_place_are_copied(joined, count):
    body = f"a = Conv(x, u) b = Conv(x, v) {joined} y = MaxPool<kernel_shape=[2,2]>(k)"
    assert len(copies(parse(f"{IMAGE} {{{body}}}", u=(16, 16, 1, 1), v=(16, 16, 1, 1)))) == count
