"""Attention and rotary position embeddings.

Every attention operator is traced by `attend`, whose nodes a pass can fuse into one kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.onnx.operators.coordinates import counting, simplified
from clserve.graph.primitives import Softmax
from clserve.graph.tracer import BOOL, Tracer, broadcast

_SWAP_HEADS_AND_POSITIONS = 0, 2, 1, 3


class AttentionResults(NamedTuple):
    output: Value
    stages: tuple[Value, ...]  # the scores when scaled, capped and biased, and the probabilities


def attend(
    t: Tracer,
    q: Value,
    k: Value,
    v: Value,
    biases: Sequence[Value],
    scale: float | None,
    softcap: float = 0,
    zero_masked_rows: bool = False,
) -> AttentionResults:
    """`q`, `k` and `v` are (batch, heads, length, head size). The biases broadcast to the scores."""
    fits = q.rank == k.rank == v.rank == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not fits or q.shape[1] % k.shape[1]:
        raise InputError(f"queries, keys and values of the shapes {q.shape}, {k.shape} and {v.shape} do not fit")
    k, v = (_repeat_heads(t, x, q.shape[1]) for x in (k, v))
    products = t.matmul(q, t.transpose(k, (0, 1, 3, 2)))
    biased = capped = scaled = t.apply("multiply", products, q.shape[3] ** -0.5 if scale is None else scale)
    if softcap > 0:
        biased = capped = t.apply("multiply", t.apply("tanh", t.apply("divide", scaled, softcap)), softcap)
    if biases:
        bias = functools.reduce(functools.partial(t.apply, "add"), biases)
        if broadcast(bias.shape, scaled.shape) != scaled.shape:
            raise InputError(f"a mask of shape {bias.shape} does not fit scores of shape {scaled.shape}")
        biased = t.apply("add", capped, bias)
    weights = t.emit(Softmax((3,)), [biased], biased.shape)
    if zero_masked_rows:
        is_nan = t.apply("unequal", weights, weights, dtype=BOOL)
        weights = t.apply("choose", is_nan, constant(0, weights.dtype), weights, dtype=weights.dtype)
    return AttentionResults(t.matmul(weights, v), (scaled, capped, biased, weights))


def _repeat_heads(t: Tracer, x: Value, heads: int) -> Value:
    rows, own, *plane = x.shape
    if own == heads:
        return x
    repeated = t.expand(t.reshape(x, (rows, own, 1, *plane)), (rows, own, heads // own, *plane))
    return t.reshape(repeated, (rows, heads, *plane))


def split_heads(t: Tracer, x: Value, heads: int | None) -> Value:
    """From (batch, length, heads * head size) to (batch, heads, length, head size)."""
    if x.rank != 3 or not heads or x.shape[2] % heads:
        raise InputError(f"the shape {x.shape} cannot be split into {heads or 'an unstated number of'} heads")
    return t.transpose(t.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS_AND_POSITIONS)


def merge_heads(t: Tracer, x: Value) -> Value:
    rows, heads, length, size = x.shape
    return t.reshape(t.transpose(x, _SWAP_HEADS_AND_POSITIONS), (rows, length, heads * size))


def mask_bias(t: Tracer, allowed: Value, dtype: np.dtype, masked: float = -math.inf) -> Value:
    if allowed.data is not None:
        return constant(np.where(allowed.data, np.float32(0), np.float32(masked)), dtype)
    return t.apply("choose", allowed, constant(0, dtype), constant(masked, dtype), dtype=dtype)


def band_bias(q: Value, k: Value, lowest: float, highest: float) -> Value:
    """A constant that lets query `i` attend to key `j` only if `lowest <= j - i <= highest`."""
    queries, keys = q.shape[2], k.shape[2]
    distances = np.arange(-queries, keys)
    diagonals = np.where((lowest <= distances) & (distances <= highest), np.float32(0), np.float32(-np.inf))
    rows = np.lib.stride_tricks.sliding_window_view(diagonals, keys)[:0:-1]
    return constant(rows[None, None], q.dtype, ("band", queries, keys, lowest, highest))


def with_past(t: Tracer, k: Value, v: Value, past_k: Value | None, past_v: Value | None) -> tuple[Value, Value]:
    if past_k and past_v:
        return t.concat([past_k, k], 2), t.concat([past_v, v], 2)
    if past_k or past_v:
        raise InputError("past keys and past values must be given together")
    return k, v


def _refuse(node: OnnxNode) -> str | None:
    if min(node.get("left_window_size", -1), node.get("right_window_size", -1)) < -1:
        return "a window size is below -1"
    return None if node.get("qk_matmul_output_mode", 0) in range(4) else "qk_matmul_output_mode is not from 0 to 3"


@operator("Attention", refuse=_refuse, float32_only=True)
def attention(
    t: Tracer,
    node: OnnxNode,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    q, k, v = query, key, value
    if query.rank != 4:
        q = split_heads(t, query, node.get("q_num_heads"))
        k, v = (split_heads(t, x, node.get("kv_num_heads")) for x in (key, value))
    if past_key and lengths:
        raise InputError("nonpad_kv_seqlen cannot be given with past keys")
    k, v = with_past(t, k, v, past_key, past_value)

    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    biases = [_padded_bias(t, node, mask, k)] if mask else []
    if lengths:
        biases.append(mask_bias(t, _within_lengths(t, q, k, lengths, left, right), q.dtype))
    elif max(left, right) >= 0:
        past = past_key.shape[2] if past_key else 0
        biases.append(
            band_bias(q, k, past - left if left >= 0 else -math.inf, past + right if right >= 0 else math.inf)
        )
    may_mask_rows = bool(mask or lengths) or left >= 0
    y, stages = attend(t, q, k, v, biases, node.get("scale"), node.get("softcap", 0), may_mask_rows)
    y = t.cast(y, query.dtype)
    return [y if query.rank == 4 else merge_heads(t, y), k, v, stages[node.get("qk_matmul_output_mode", 0)]]


def _padded_bias(t: Tracer, node: OnnxNode, mask: Value, k: Value) -> Value:
    """Keys beyond the end of a short mask are masked. Before opset 24, a mask of one key broadcasts instead."""
    bias = t.with_rank(mask_bias(t, mask, k.dtype) if mask.dtype == BOOL else t.cast(mask, k.dtype), 4)
    missing = k.shape[2] - bias.shape[-1]
    if missing <= 0 or mask.rank == 0 or (node.opset < 24 and bias.shape[-1] == 1):
        return bias
    return t.concat([bias, t.expand(constant(-math.inf, k.dtype), (*bias.shape[:-1], missing))], 3)


def _within_lengths(t: Tracer, q: Value, k: Value, lengths: Value, left: int, right: int) -> Value:
    """Which keys a query may attend to, where each row's queries are the last positions before its padding."""
    scores = *q.shape[:3], k.shape[2]
    from_end = t.apply("subtract", counting(scores, 3), t.reshape(lengths, (q.shape[0], 1, 1, 1)))
    allowed = t.apply("less", from_end, 0, dtype=BOOL)
    distance = t.apply("add", t.apply("subtract", from_end, counting(scores, 2)), q.shape[2])
    if left >= 0:
        allowed = t.apply("minimum", allowed, t.apply("at_most", -left, distance, dtype=BOOL))
    if right >= 0:
        allowed = t.apply("minimum", allowed, t.apply("at_most", distance, right, dtype=BOOL))
    return allowed


@operator("RotaryEmbedding")
def rotary_embedding(
    t: Tracer, node: OnnxNode, x: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    return rotate(t, node, x, cos, sin, positions, node.get("num_heads"))


def rotate(
    t: Tracer, node: OnnxNode, x: Value, cos: Value, sin: Value, positions: Value | None, heads: int | None
) -> Value:
    """With `positions`, the cosines and sines are tables that have a row for each position."""
    if positions:
        cos, sin = (t.gather(table, simplified(t, positions), 0, checked=True) for table in (cos, sin))
    by_head = x if x.rank == 4 else split_heads(t, x, heads)
    *outer, size = by_head.shape
    rotated = node.get("rotary_embedding_dim") or size
    if cos.rank != 3 or cos.shape != sin.shape or 2 * cos.shape[2] != rotated or rotated > size:
        raise InputError(f"angles of the shapes {cos.shape} and {sin.shape} cannot rotate {rotated} of {size} channels")

    # Each pair (a, b) becomes (a, b) * cos + (-b, a) * sin, which is one element-wise kernel.
    pair_axis, pair_shape = (4, (rotated // 2, 2)) if node.get("interleaved") else (3, (2, rotated // 2))
    pairs = t.reshape(t.slice(by_head, 3, range(rotated)), (*outer, *pair_shape))
    angles = cos.shape[0], 1, cos.shape[1], *((-1, 1) if node.get("interleaved") else (1, -1))
    signs = constant(2 * np.arange(2).reshape((2,) + (1,) * (4 - pair_axis)) - 1, x.dtype)
    turned = t.apply("multiply", t.slice(pairs, pair_axis, range(2)[::-1]), signs)
    terms = (t.apply("multiply", part, t.reshape(factor, angles)) for part, factor in ((pairs, cos), (turned, sin)))
    y = t.reshape(t.apply("add", *terms), (*outer, rotated))
    if rotated < size:
        y = t.concat([y, t.slice(by_head, 3, range(rotated, size))], 3)
    return y if x.rank == 4 else merge_heads(t, y)
