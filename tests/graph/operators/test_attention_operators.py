"""The standard's attention operators and ONNX Runtime's, against ONNX Runtime."""

import numpy as np
import pytest

import clserve
from clserve import InputError, UnsupportedModel
from tests.support.guarded import guarded_session, random_array
from tests.support.text import check, model_of

ROWS, QUERIES, KEYS, PAST, HEADS, SIZE = 2, 5, 7, 3, 2, 8
HIDDEN = HEADS * SIZE
SHAPES = {
    "x": (ROWS, QUERIES, HIDDEN),
    "k": (ROWS, KEYS, HIDDEN),
    "v": (ROWS, KEYS, HIDDEN),
    "split_k": (ROWS, HEADS, KEYS, SIZE),
    "split_v": (ROWS, HEADS, KEYS, SIZE),
    "grouped_q": (ROWS, 3 * HEADS, QUERIES, SIZE),
    "past_k": (ROWS, HEADS, PAST, SIZE),
    "past_v": (ROWS, HEADS, PAST, SIZE),
    "past": (2, ROWS, HEADS, PAST, SIZE),
    "self_bias": (1, HEADS, QUERIES, QUERIES),
    "cross_bias": (ROWS, 1, QUERIES, KEYS),
}
INPUTS = {name: random_array(seed, shape) for seed, (name, shape) in enumerate(SHAPES.items())} | {
    "ends": np.int32([QUERIES, 2]),
    "ends_and_starts": np.int32([4, 5, 0, 2]),
    "flags": np.int32([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]),
    "key_flags": np.int32([[1, 1, 1, 1, 0, 1, 0], [0, 1, 1, 1, 1, 1, 1]]),
    "pair_flags": np.int32(random_array(0, (ROWS, QUERIES, QUERIES)) > -1),
    "allowed": np.broadcast_to(np.arange(QUERIES)[:, None] > np.arange(KEYS), (ROWS, 1, QUERIES, KEYS)).copy(),
    "positions": np.int64([[0, 1, 2, 3, 4], [8, 2, 2, 0, 5]]),
    "start": np.int64([3]),
}
WEIGHTS = {"w": (HIDDEN, 3 * HIDDEN), "b": (3 * HIDDEN,), "cos": (9, 4), "sin": (9, 4), "few": (9, 2)}


def case(node, outputs="y"):
    inputs = {name: INPUTS[name] for name in node.rpartition("(")[2].strip(")").split(", ") if name in INPUTS}
    return model_of(f"{outputs} = {node} => {outputs}", inputs, opset=23, **WEIGHTS), inputs


def check_node(node, outputs="y"):
    proto, inputs = case(node, outputs)
    check(proto, *inputs.values())


@pytest.mark.parametrize(
    ("node", "outputs"),
    [
        ("Attention<q_num_heads=2, kv_num_heads=2, scale=0.2>(x, k, v, cross_bias)", "y"),
        ("Attention<is_causal=1, softcap=1.5>(grouped_q, split_k, split_v)", "y"),
        ("Attention(grouped_q, split_k, split_v, allowed)", "y"),
        ('Attention<is_causal=1>(grouped_q, split_k, split_v, "", past_k, past_v)', "y, keys, values"),
        ("RotaryEmbedding<num_heads=2>(x, cos, sin, positions)", "y"),
        ("RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(grouped_q, few, few, positions)", "y"),
    ],
)
def test_a_standard_operator(node, outputs):
    check_node(node, outputs)


@pytest.mark.parametrize(
    ("node", "outputs"),
    [
        ("Attention<num_heads=2>(x, w, b, ends)", "y"),
        ("Attention<num_heads=2>(x, w, b, ends_and_starts)", "y"),
        ("Attention<num_heads=2, mask_filter_value=-2.0, scale=0.1>(x, w, b, pair_flags)", "y"),
        ("Attention<num_heads=2, unidirectional=1, mask_filter_value=-9.0>(x, w, b, flags)", "y"),
        ('Attention<num_heads=2, qkv_hidden_sizes=[8, 8, 32]>(x, w, b, flags, "", self_bias)', "y"),
        ('Attention<num_heads=2, unidirectional=1>(x, w, b, "", past)', "y, present"),
        ("MultiHeadAttention<num_heads=2>(x, k, v, b, key_flags, cross_bias)", "y"),
        ('MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", ends)', "y"),
        ("MultiHeadAttention<num_heads=2>(x, split_k, split_v, b)", "y"),
        ('MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, b, "", "", past_k, past_v)', "y, keys, values"),
        ("RotaryEmbedding(x, positions, cos, sin)", "y"),
        ("RotaryEmbedding<interleaved=1>(grouped_q, start, cos, sin)", "y"),
        ("RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, start, few, few)", "y"),
    ],
)
def test_an_operator_of_onnx_runtime(node, outputs):
    check_node(f"com.microsoft.{node}", outputs)


def test_packed_inputs_give_what_separate_ones_do():
    """ONNX Runtime takes them only on a GPU."""
    packed = random_array(0, (ROWS, QUERIES, HEADS, 3, SIZE))
    q, k, v = (packed[:, :, :, index].reshape(ROWS, QUERIES, HIDDEN) for index in range(3))

    def attention(**inputs):
        proto = model_of(f"y = com.microsoft.MultiHeadAttention<num_heads=2>({', '.join(inputs)}) => y", inputs)
        return guarded_session().run(clserve.load(proto), inputs)

    for y in (attention(qkv=packed), attention(q=q, kv=packed[:, :, :, 1:].copy())):
        np.testing.assert_allclose(y, attention(q=q, k=k, v=v), atol=1e-6)


@pytest.mark.parametrize(
    "node",
    [
        "Attention<is_causal=1>(grouped_q, split_k, split_v, allowed)",
        "com.microsoft.Attention<num_heads=2>(x, w, b, ends)",
        "com.microsoft.MultiHeadAttention<num_heads=2>(x, k, v, b, key_flags)",
        "RotaryEmbedding<num_heads=2>(x, cos, sin, positions)",
    ],
)
def test_the_rows_are_independent(node):
    assert clserve.load(case(node)[0]).rows_independent


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Attention(x, k, v)", "unstated number of heads"),
        ("Attention(split_k, grouped_q, grouped_q)", "do not fit"),
        ('Attention(grouped_q, split_k, split_v, "", past_k)', "given together"),
        ("com.microsoft.Attention<num_heads=3>(x, w, b)", "into 3 heads"),
        ("com.microsoft.Attention<num_heads=2>(x, w, b, key_flags)", "do not broadcast"),
        ("com.microsoft.Attention<num_heads=2>(x, w, b, self_bias)", "a mask of shape"),
        ("RotaryEmbedding<num_heads=2>(x, few, few, positions)", "cannot rotate"),
        ("com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v)", "a new key for each"),
    ],
)
def test_inputs_that_do_not_fit_are_an_error(node, cause):
    proto, inputs = case(node)
    with pytest.raises(InputError, match=cause):
        guarded_session().run(clserve.load(proto), inputs)


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer"])
def test_an_unsupported_attribute_is_refused(attribute):
    with pytest.raises(UnsupportedModel, match="not supported"):
        clserve.load(case(f"com.microsoft.Attention<num_heads=2, {attribute}=1>(x, w, b)")[0])
