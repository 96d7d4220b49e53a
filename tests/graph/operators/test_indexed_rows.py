"""Indexing as exporters write it: the rows stay independent, and a model for one row takes many."""

import numpy as np
import pytest

import clserve
from tests.support.guarded import assert_matches, guarded_session, random_array
from tests.support.text import check, expected, parse

NUMBERS = {"zero": 0, "one": 1, "two": [2], "first": [0], "second": [1], "last": [-1]}
NUMBERS |= {"pair": [[1, 2]], "fold": [-1, 2, 3, 4], "points": [-1, 3, 4, 2]}
ROWS = "s = Shape(x) n = Gather(s, zero) rows = Range(zero, n, one)"


def joined(a, b):
    """`i` lists the pairs of two coordinates that broadcast."""
    return f"""both = Add({a}, {b}) grid = Shape(both) ea = Expand({a}, grid) eb = Expand({b}, grid)
               ua = Unsqueeze(ea, last) ub = Unsqueeze(eb, last) i = Concat<axis=-1>(ua, ub)"""


BY_ROW = f"{ROWS} r = Unsqueeze(rows, second)"
BEST = "m = ReduceMax<keepdims=0>(x, last) v, best = TopK(m, two)"
BODIES = {
    "a padding mask": f"{BY_ROW} l = Gather(s, one) k = Range(zero, l, one) {joined('r', 'k')} y = GatherND(x, i)",
    "the best tokens by GatherND": f"{BY_ROW} {BEST} {joined('r', 'best')} y = GatherND(x, i)",
    "the best tokens by GatherElements": f"""{BEST} u = Unsqueeze(best, last) d = Shape<start=2>(x) e = Expand(u, d)
                                             y = GatherElements<axis=1>(x, e)""",
    "batch_dims": f"{BEST} i = Unsqueeze(best, last) y = GatherND<batch_dims=1>(x, i)",
    "a slice assigned": f"{BY_ROW} {joined('r', 'pair')} u = Slice(x, first, two, second) y = ScatterND(x, i, u)",
    "the best tokens assigned": f"""{BY_ROW} {BEST} {joined("r", "best")} u = Slice(x, first, two, second)
                                    y = ScatterND(x, i, u)""",
    "the largest added": 'v, i = TopK(x, two) y = ScatterElements<axis=2, reduction="add">(x, i, v)',
    "running sums": "c = CumSum(x, one) y = Trilu(c)",
    "sampling": "a = Reshape(x, fold) g = Reshape(x, points) y = GridSample(a, g)",
}


def model_with(body, rows):
    proto = parse(f"(float[{rows},6,4] x) => (float[] y) {{{body}}}", **NUMBERS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.parametrize("rows", ["N", 1])
def test_the_rows_are_independent(body, rows):
    model, x = clserve.load(model_with(body, rows)), random_array(0, (3, 6, 4))
    assert_matches(guarded_session().run(model, x), expected(model_with(body, "N"), x)[0])
    assert model.rows_independent


@pytest.mark.parametrize(
    "body",
    [
        "y = CumSum(x, zero)",
        "i = ArgMax<axis=0>(x) s = Shape(x) e = Expand(i, s) y = GatherElements(x, e)",
        "s = Shape<end=1>(x) y, i = TopK<axis=0>(x, s)",
        f"{BY_ROW} back = Neg(r) {joined('back', 'pair')} y = GatherND(x, i)",
        f"{BY_ROW} {joined('r', 'pair')} u = Slice(x, first, two, second) t = CumSum(u, zero) y = ScatterND(x, i, t)",
    ],
)
def test_indexing_across_rows_is_noticed(body):
    check(model_with(body, "N"), (3, 6, 4))
    assert not clserve.load(model_with(body, "N")).rows_independent


@pytest.mark.parametrize("name", ["a padding mask", "a slice assigned"])
def test_regular_indices_need_no_indexing_kernel(name):
    for rows in (3, 1200):
        assert set(check(model_with(BODIES[name], "N"), (rows, 6, 4))) <= {"elementwise", "cast"}


def test_one_hot_leaves_an_index_outside_its_depth_off():
    proto = parse("(int64[N] x) => (float[N,3] y) {y = OneHot(x, depth, values)}", depth=3, values=np.float32([2, 5]))
    check(proto, np.int64([0, 2, 3, -1, -3, -4]))
