"""Only the tokens that are read go through the last block of a transformer."""

import numpy as np
import pytest

import clserve
from clserve.graph.passes import optimize
from clserve.graph.primitives import Attention, Convolve
from clserve.graph.tracing import graph_of
from clserve.ops.spec import Spec
from tests.support import text
from tests.support.guarded import guarded_session, random_array

TOKENS, WIDTH = 12, 32
X = random_array(0, (2, TOKENS, WIDTH))
BLOCK = """
    n = LayerNormalization(x, g, b)
    q0 = MatMul(n, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(n, wk) k1 = Reshape(k0, heads) k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(n, wv) v1 = Reshape(v0, heads) v = Transpose<perm=[0,2,1,3]>(v1)
    s = MatMul(q, k) biased = Add(s, bias) p = Softmax<axis=-1>(biased) o = MatMul(p, v)
    o1 = Transpose<perm=[0,2,1,3]>(o) o2 = Reshape(o1, flat) z = MatMul(o2, wo) r = Add(z, x) t = Add(r, position)
    m = LayerNormalization(t, g, b) h = MatMul(m, wq) a = Relu(h) out = Add(a, t)
"""
WEIGHTS = {"g": (WIDTH,), "b": (WIDTH,), "heads": [0, 0, 2, -1], "flat": [0, 0, -1], "zero": np.int64(0)}
WEIGHTS |= dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH))
WEIGHTS |= {"bias": (2, TOKENS, TOKENS), "position": (TOKENS, WIDTH), "last": [-1], "back": [9, 5, 1], "one": [1]}


def rows_computed(ending):
    """The tokens of each dense layer and attention, once the results have been checked."""
    proto = text.model_of(BLOCK + ending, {"x": X}, **WEIGHTS)
    text.check(proto, X)
    graph = graph_of(clserve.load(proto), Spec(X.shape, X.dtype))
    nodes = optimize(graph, guarded_session().session._engine.target).nodes
    return [node.output.shape[-2] for node in nodes if isinstance(node.primitive, Attention | Convolve)]


@pytest.mark.parametrize(
    ("ending", "count"),
    [
        ("y = Gather<axis=1>(out, zero) => y", 1),
        ("y = Gather<axis=1>(out, last) => y", 1),
        ("y = Gather<axis=1>(out, back) => y", 3),
        ("y = Gather<axis=1>(out, zero) w = Gather<axis=1>(t, zero) => y, w", 1),
    ],
)
def test_only_keys_and_values_are_computed_for_all_tokens(ending, count):
    assert rows_computed(ending) == [count, TOKENS, count, count, count]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("y = Gather<axis=1>(out, zero) => y, out", [TOKENS] * 4),
        ("y = Gather<axis=1>(out, zero) w = Gather<axis=1>(out, last) => y, w", [TOKENS] * 4),
        ("y = Gather<axis=1>(out, zero) => y, t", [TOKENS] * 3 + [1]),
        ("e = Softmax<axis=1>(out) y = Gather<axis=1>(e, zero) => y", [TOKENS] * 4),
        ("e = ReduceMean(out, one) f = Sub(out, e) y = Gather<axis=1>(f, zero) => y", [TOKENS] * 4),
        ("y = Gather<axis=2>(out, back) => y", [TOKENS] * 4),
    ],
)
def test_what_another_reader_or_a_mix_of_tokens_needs_is_kept(ending, expected):
    assert rows_computed(ending) == expected
