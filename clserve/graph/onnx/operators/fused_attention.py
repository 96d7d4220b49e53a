"""The attention operators that ONNX Runtime's optimisers write, with the meaning that its CPU kernels give them."""

import itertools
import math

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.onnx.operators.attention import (
    attend,
    band_bias,
    mask_bias,
    merge_heads,
    rotate,
    split_heads,
    with_past,
)
from clserve.graph.onnx.operators.matrices import matmul
from clserve.graph.tracer import BOOL, Tracer

_GENERATION_ONLY = "a key-value cache that is updated in place is not supported"


def _refuse(node: OnnxNode) -> str | None:
    is_multi_head = node.kind.endswith("MultiHeadAttention")
    if node.get("past_present_share_buffer") or any(node.inputs[8 if is_multi_head else 6 :]):
        return _GENERATION_ONLY
    if node.get("do_rotary"):
        return "attention with do_rotary is not supported"
    if node.wants(3):
        return "its qk output is not supported"
    return None if node.get("num_heads", 0) > 0 else "num_heads is missing"


@operator("com.microsoft.Attention", refuse=_refuse, float32_only=True)
def projected_attention(
    t: Tracer,
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
) -> list[Value]:
    """Self-attention that includes the projection to queries, keys and values."""
    projected = matmul(t, node, x, weights)
    projected = t.apply("add", projected, bias) if bias else projected
    sizes = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(t, part, node.get("num_heads")) for part in _split_last(t, projected, sizes))
    if past:
        k, v = with_past(t, k, v, t.gather(past, constant(0), 0), t.gather(past, constant(1), 0))
    y = _attend(t, node, q, k, v, mask, score_bias, k.shape[2] - q.shape[2])
    return [y, t.concat([t.with_rank(k, 5), t.with_rank(v, 5)], 0)] if node.wants(1) else [y]


@operator("com.microsoft.MultiHeadAttention", refuse=_refuse, float32_only=True)
def multi_head_attention(
    t: Tracer,
    node: OnnxNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
) -> list[Value]:
    heads = node.get("num_heads")
    if key and value:
        parts = [query, key, value]
        if bias:  # keys and values that are already split into heads come from a cache, and include theirs
            shifts = _split_last(t, bias, [query.shape[-1], query.shape[-1], bias.spec.size - 2 * query.shape[-1]])
            parts = [x if x.rank == 4 else t.apply("add", x, shift) for x, shift in zip(parts, shifts, strict=True)]
        q, k, v = split_heads(t, parts[0], heads), *(x if x.rank == 4 else split_heads(t, x, heads) for x in parts[1:])
    elif bias:
        raise InputError("a bias for packed queries, keys and values is not supported")
    else:
        q, k, v = [split_heads(t, query, heads), *_unpack(t, key, 2)] if key else _unpack(t, query, 3)
    k, v = with_past(t, k, v, past_key, past_value)
    return [_attend(t, node, q, k, v, mask, score_bias, past_key.shape[2] if past_key else 0), k, v]


def _split_last(t: Tracer, x: Value, sizes: list[int]) -> list[Value]:
    if len(sizes) != 3 or min(sizes) <= 0 or sum(sizes) != x.shape[-1]:
        raise InputError(f"an axis of {x.shape[-1]} cannot be split into queries, keys and values of {sizes}")
    ends = itertools.accumulate(sizes, initial=0)
    return [t.slice(x, x.rank - 1, range(start, end)) for start, end in itertools.pairwise(ends)]


def _unpack(t: Tracer, x: Value, count: int) -> list[Value]:
    if x.rank != 5 or x.shape[3] != count:
        raise InputError(f"expected the shape (batch, length, heads, {count}, head size), got {x.shape}")
    return [t.transpose(t.gather(x, constant(index), 3), (0, 2, 1, 3)) for index in range(count)]


def _attend(
    t: Tracer, node: OnnxNode, q: Value, k: Value, v: Value, mask: Value | None, score_bias: Value | None, past: int
) -> Value:
    biases = [score_bias] if score_bias else []
    if mask:
        allowed = _allowed_keys(t, mask, q.shape[0], k.shape[2])
        biases.append(mask_bias(t, allowed, q.dtype, node.get("mask_filter_value", -10000.0)))
    if node.get("unidirectional") and q.shape[2] > 1:
        if k.shape[2] != past + q.shape[2]:  # ONNX Runtime's result is then not causal
            raise InputError(f"unidirectional attention needs a new key for each of its {q.shape[2]} queries")
        biases.append(band_bias(q, k, -math.inf, past))
    return merge_heads(t, attend(t, q, k, v, biases, node.get("scale") or None).output)


def _allowed_keys(t: Tracer, mask: Value, rows: int, keys: int) -> Value:
    """A mask has a flag for each key, or lists where each row's keys end, and then perhaps where they start."""
    if mask.rank in (2, 3):
        flags = t.reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), mask.shape[-1]))
        return t.apply("less", 0, flags, dtype=BOOL)
    if mask.shape not in ((rows,), (2 * rows,)):
        raise InputError(f"a mask of shape {mask.shape} is not supported for a batch of {rows}")
    positions = constant(np.arange(keys), mask.dtype)
    if mask.shape == (rows,):
        return t.apply("less", positions, t.reshape(mask, (rows, 1, 1, 1)), dtype=BOOL)
    ends, starts = (t.gather(t.reshape(mask, (2, rows, 1, 1, 1)), constant(index), 0) for index in range(2))
    is_before_end = t.apply("less", positions, ends, dtype=BOOL)
    return t.apply("minimum", is_before_end, t.apply("at_most", starts, positions, dtype=BOOL))


def _refuse_rotary(node: OnnxNode) -> str | None:
    is_plain = node.get("scale", 1) == 1 and not node.get("is_packed_batching")
    return None if is_plain else "a rotary embedding with a scale or with packed batches is not supported"


@operator("com.microsoft.RotaryEmbedding", refuse=_refuse_rotary)
def rotary_embedding(t: Tracer, node: OnnxNode, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    if positions.rank < 2:  # the first token's
        positions = t.apply("add", t.reshape(positions, (1, 1)), constant(np.arange(x.shape[-2]), positions.dtype))
    heads = node.get("num_heads") or x.shape[-1] // (2 * cos.shape[-1])
    return rotate(t, node, x, cos, sin, positions, heads)
