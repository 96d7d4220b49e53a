"""What depends on shapes alone is worked out once for a plan, without a copy for each row."""

import tracemalloc

import numpy as np
import pytest

import clserve
from clserve.graph.tracing import graph_of
from clserve.ops.spec import FLOAT32, Spec
from tests.support.guarded import random_array, session
from tests.support.text import check, expected, parse

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "first": [0], "second": [1], "last": [-1]}
CONSTANTS |= {"four": [4], "third": [2], "low": -9.0, "nothing": 0.0, "unit": 1.0, "table": (2, 4), "backwards": [-2]}
# x is (rows, length). `mask` is a causal mask of (rows, 4, length, length), and `ones` is like x.
PRELUDE = """
    shape = Shape(x) rows = Shape<end=1>(x) length = Shape<start=1>(x) count = Squeeze(length)
    keys = Range(zero, count, one) queries = Unsqueeze(keys, second) causal = LessOrEqual(keys, queries)
    full = Concat<axis=0>(rows, four, length, length) mask = Expand(causal, full) ones = Expand(unit, shape)
    bias = Where(mask, nothing, low)
"""
# Each gives `z`, whose first axis is the rows.
MASKS = {
    "where": "z = Identity(bias)",
    "cast and arithmetic": "c = Cast<to=1>(mask) s = Sub(unit, c) e = Exp(s) z = Mul(e, low)",
    "transpose and slice": "t = Transpose<perm=[0,1,3,2]>(bias) z = Slice(t, last, first, last, backwards)",
    "concat": "z = Concat<axis=3>(bias, bias)",
    "gather": "z = Gather<axis=2>(bias, keys)",
    "tile": "c = Cast<to=1>(causal) u = Unsqueeze(c, first) r = Concat<axis=0>(rows, second, second) z = Tile(u, r)",
    "cumulative sum": "z = CumSum(bias, two)",
    "resize": 's = Concat<axis=0>(rows, four, four, length) z = Resize<mode="linear">(bias, , , s)',
    "embedding of zeros": "i = ConstantOfShape<value=int64[1]{1}>(full) z = Gather(table, i)",
}
# These need a copy for each row, or a kernel.
ON_THE_DEVICE = {
    "heads merged into the rows": """m = Concat<axis=0>(last, length, length) r = Reshape(bias, m) n = Neg(r)
                                     z = Reshape(n, full)""",
    "reduction": "z = ReduceSum(bias, third)",
}


def model_of(body):
    """Adds the first element of each row of x to `z`."""
    ending = """t0 = Transpose(z) x0 = Gather<axis=1>(x, zero) t1 = Add(t0, x0) y = Transpose(t1)"""
    return parse(f"(float[N,L] x) => (float[] y) {{{PRELUDE} {body} {ending}}}", **CONSTANTS)


@pytest.mark.parametrize("shape", [(2, 3), (5, 40)])
@pytest.mark.parametrize("name", MASKS | ON_THE_DEVICE)
def test_it_matches_onnx_runtime(name, shape):
    check(model_of((MASKS | ON_THE_DEVICE)[name]), shape)


@pytest.mark.parametrize("name", MASKS)
def test_no_kernel_computes_a_mask(name):
    graph = graph_of(clserve.load(model_of(MASKS[name])), Spec((5, 40), FLOAT32))
    kinds = [type(node.primitive).__name__ for node in graph.nodes]
    assert [kind for kind in kinds if kind not in ("Expand", "Reshape", "Slice", "Transpose")] == ["Elementwise"]


def peak_bytes_of_tracing(model, shape):
    tracemalloc.start()
    try:
        graph = graph_of(model, Spec(shape, FLOAT32))
        assert all(x.key for node in graph.nodes for x in node.inputs if x.data is not None)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", MASKS | ON_THE_DEVICE)
def test_the_hosts_memory_does_not_grow_with_the_rows(name):
    model = clserve.load(model_of((MASKS | ON_THE_DEVICE)[name]))
    assert model.rows_independent
    assert peak_bytes_of_tracing(model, (4096, 64)) < 2**20  # the mask would take 64 MiB as bools


def test_the_mask_of_a_very_long_sequence_is_left_to_the_device():
    assert peak_bytes_of_tracing(clserve.load(model_of(MASKS["where"])), (1, 20_000)) < 2**20


def test_a_broadcast_constant_may_be_an_output():
    check(parse(f"(float[N,L] x) => (float[] bias, float[] ones) {{{PRELUDE}}}", **CONSTANTS), (30, 40))


@pytest.mark.parametrize("kind", ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
def test_shape_arithmetic_with_negative_numbers(kind):
    body = f"s = Shape(x) a = Mul(s, signs) r = {kind}(a, b) y = Cast<to=1>(r)"
    proto = parse(f"(float[N,M,K,L] x) => (float[] y) {{{body}}}", signs=[1, -1, 1, -1], b=[2, 2, -2, -2])
    x = random_array(0, (7, 7, 7, 7))
    assert session().run(clserve.load(proto), x).tolist() == expected(proto, x)[0].tolist()


def test_a_constant_index_outside_a_broadcast_axis_is_an_error():
    model = clserve.load(model_of("i = Add(keys, one) z = Gather<axis=1>(ones, i)"))
    with pytest.raises(clserve.InputError, match="outside an axis of 40"):
        session().run(model, np.zeros((30, 40), np.float32))
