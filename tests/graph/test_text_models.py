"""The masks, positions and pooling of text models as PyTorch's exporters write them, and which of them mix rows."""

import numpy as np
import pytest

import clserve
from clserve.runtime.device.capacity import Capacity
from tests.support.guarded import DEVICE, assert_matches
from tests.support.text import check, expected, parse

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "first": [0], "second": [1], "last": [-1], "two": [2]}
CONSTANTS |= {"inner": [1, 2], "outer": [0, 1], "words": (50, 8), "places": (20, 8), "open": 0.0, "closed": -1e9}
CONSTANTS |= {"counting": np.arange(20)[None], "width": np.int64(8), "types": np.zeros((1, 20), np.int64)}
SHAPES = """
    rows = Shape<end=1>(ids) length = Shape<start=1>(ids) row_count = Squeeze(rows) key_count = Squeeze(length)
    row_numbers = Range(zero, row_count, one) key_numbers = Range(zero, key_count, one)
    b = Unsqueeze(row_numbers, inner) k = Unsqueeze(key_numbers, outer) q = Transpose<perm=[0,2,1]>(k)
    present = Cast<to=9>(mask) embedded = Gather(words, ids)
"""
# The parts of a model. Each gives the tensor that its table is named for.
POSITIONS = {
    "bert": "positions = Slice(counting, first, length, second)",
    "roberta": """sums = CumSum(mask, one) kept = Mul(sums, mask) column = Concat<axis=0>(rows, second)
                  each = Expand(types, column) kinds = GatherElements<axis=1>(each, kept)
                  positions = Add(kept, kinds)""",
    "counted down the rows": "sums = CumSum(mask, zero) positions = Min(sums, one)",
    "the row's number": "column = Unsqueeze(row_numbers, second) positions = Mod(column, two)",
}
GATHER_ND = """both = Max({0}, k) grid = Shape(both) eb = Expand({0}, grid) ek = Expand(k, grid)
               ub = Unsqueeze(eb, last) uk = Unsqueeze(ek, last) pairs = Concat<axis=-1>(ub, uk)
               padding = GatherND(present, pairs)"""
FLAT_GATHER = """flat = Flatten<axis=2>(present) starts = Mul({0}, length) at = Add(k, starts) picked = Gather(flat, at)
                 grid = Shape(at) padding = Reshape(picked, grid)"""
REVERSED = "top = Sub(row_count, one) other = Sub(top, b) "
PADDING = {
    "dynamo": GATHER_ND.format("b"),
    "script": FLAT_GATHER.format("b"),
    "another row's, dynamo": REVERSED + GATHER_ND.format("other"),
    "another row's, script": REVERSED + FLAT_GATHER.format("other"),
}
ATTENTION = """
    placed = Gather(places, positions) h = Add(embedded, placed) causal = LessOrEqual(k, q)
    allowed = And(causal, padding) square = Concat<axis=0>(rows, length, length)
    expanded = Expand(allowed, square) bias = Where(expanded, open, closed)
    t = Transpose<perm=[0,2,1]>(h) scores = MatMul(h, t) masked = Add(scores, bias) weights = Softmax(masked)
    hidden = MatMul(weights, h)
"""
ARGMAX = "end = ArgMax<axis=1, keepdims=0>(ids) "
FLAT_POOLING = (
    "tokens = Flatten<axis=2>(hidden) offsets = Mul(row_numbers, {}) i = Add(end, offsets) y = Gather(tokens, i)"
)
TOP_TOKENS = """features = Flatten(hidden) best, j = TopK(features, two) token = Div(j, {})
                tokens = Flatten<axis=2>(hidden) r = Unsqueeze(row_numbers, last) offsets = Mul(r, length)
                i = Add(token, offsets) y = Gather(tokens, i)"""
POOLED = {
    "first token": "y = Gather<axis=1>(hidden, zero)",
    "clip, dynamo": ARGMAX + "r = Unsqueeze(row_numbers, last) e = Unsqueeze(end, last) i = Concat<axis=-1>(r, e) "
    "y = GatherND(hidden, i)",
    "clip, script": ARGMAX + FLAT_POOLING.format("length"),
    "top tokens, script": TOP_TOKENS.format("width"),
    "top tokens, past the row's end": TOP_TOKENS.format("one"),
    "with the wrong offsets": ARGMAX + FLAT_POOLING.format("two"),
    # For a row without tokens this reads the last token of the row before.
    "at an index of any size": "n = ReduceSum<keepdims=0>(mask, second) end = Sub(n, one) "
    + FLAT_POOLING.format("length"),
}
INDEPENDENT = [
    ("bert", "dynamo", "first token"),
    ("bert", "script", "first token"),
    ("roberta", "dynamo", "first token"),
    ("bert", "dynamo", "clip, dynamo"),
    ("bert", "script", "clip, script"),
    ("bert", "script", "top tokens, script"),
]
MIXING = [
    ("counted down the rows", "dynamo", "first token"),
    ("the row's number", "dynamo", "first token"),
    ("bert", "another row's, dynamo", "first token"),
    ("bert", "another row's, script", "first token"),
    ("bert", "script", "with the wrong offsets"),
    ("bert", "script", "at an index of any size"),
]


def text_model(positions, padding, pooled):
    """Its table has 20 positions."""
    body = " ".join([SHAPES, POSITIONS[positions], PADDING[padding], ATTENTION, POOLED[pooled]])
    return parse(f"(int64[N,L] ids, int64[N,L] mask) => (float[] y) {{{body}}}", **CONSTANTS)


def tokens(rows, length):
    rng = np.random.default_rng(0)
    mask = (np.arange(length) < rng.integers(1, length + 1, (rows, 1))).astype(np.int64)
    return rng.integers(1, 50, (rows, length)) * mask, mask


@pytest.mark.parametrize("parts", INDEPENDENT + MIXING, ids="; ".join)
def test_whether_rows_are_independent(parts):
    proto = text_model(*parts)
    assert clserve.load(proto).rows_independent is (parts in INDEPENDENT)
    check(proto, *tokens(3, 7))


def test_an_index_that_may_pass_the_end_of_its_row_mixes_rows():
    assert not clserve.load(text_model("bert", "script", "top tokens, past the row's end")).rows_independent


@pytest.mark.parametrize("parts", INDEPENDENT, ids="; ".join)
def test_a_large_batch_runs_in_slices(parts):
    proto, (ids, mask) = text_model(*parts), tokens(100, 12)
    small = clserve.Session(DEVICE)
    small._engine._planner.capacity = Capacity(20_000, 2**30)
    batch, model = {"ids": ids, "mask": mask}, clserve.load(proto)
    assert len(small._engine.prepare(model, batch).sliced_plan.slices) > 1
    assert_matches(small.run(model, batch), expected(proto, ids, mask)[0])


def test_a_bert_block_with_a_padding_mask_is_seven_launches():
    heads = "{0}m = MatMul(x, w{0}) {0}b = Add(b, {0}m) {0}r = Reshape({0}b, split) {0} = Transpose<perm={1}>({0}r)"
    body = f"""{heads.format("q", [0, 2, 1, 3])} {heads.format("k", [0, 2, 3, 1])} {heads.format("v", [0, 2, 1, 3])}
        p = MatMul(q, k) s = Div(p, root) masked = Add(s, padding) w = Softmax(masked) a = MatMul(w, v)
        c = Transpose<perm=[0,2,1,3]>(a) d = Reshape(c, joined) e = MatMul(d, wo) f = Add(b, e) h = Add(f, x)
        n = LayerNormalization(h, g, b) i = MatMul(n, up) j = Add(b, i) l = Gelu(j)
        o = MatMul(l, down) r = Add(b, o) t = Add(r, n) y = LayerNormalization(t, g, b)"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo", "up", "down"), (32, 32)) | {"g": (32,), "b": (32,)}
    numbers = {"root": 4.0, "split": [0, 0, 2, 16], "joined": [0, 0, 32]}
    proto = parse(f"(float[N,L,32] x, float[N,1,1,L] padding) => (float[] y) {{{body}}}", 20, **weights, **numbers)
    padding = np.where(tokens(3, 7)[1], 0, -1e9).astype(np.float32)[:, None, None]
    assert len(check(proto, (3, 7, 32), padding)) == 7
