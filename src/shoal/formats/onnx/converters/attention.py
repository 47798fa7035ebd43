"""Attention and rotary position embeddings."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx import schema, values
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_of
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import maximum
from shoal.ops.creation import size_of
from shoal.ops.loops import scan


@converts("Attention")
def attention(
    call: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Value]:
    """With `lengths`, only so many of each example's keys count, and the queries are the last of those."""
    merged, dtype = q.ndim == 3, q.dtype
    q, k, v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    past: Size | Value = 0
    require((past_keys is None) == (past_values is None), "past_key and past_value go together")
    if past_keys is not None and past_values is not None:
        k, v = ops.concatenate([past_keys, k], 2), ops.concatenate([past_values, v], 2)
        past = past_keys.shape[2]
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        require(mask.ndim and mask.dtype.kind in "bf", f"attn_mask must be bool or float, and is {mask.type}")
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, maximum(keys - mask.shape[-1], 0))]
        mask = ops.pad(mask, widths, constant_values=False if mask.dtype is DType.bool else -math.inf)
    if lengths is not None:
        require(past_keys is None, "nonpad_kv_seqlen does not go with past_key")
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask, past = narrowed(mask, ops.arange(call.graph, keys) < lengths), lengths - queries
    spelled_out = softcap > 0 or call.output_count > 3
    # Shoal's causal queries are the last of the keys' positions, and ONNX's follow the past ones.
    causal = bool(is_causal) and not spelled_out and not isinstance(past, Value) and keys == past + queries
    ahead = ops.arange(call.graph, keys) - (ops.arange(call.graph, queries)[:, None] + past)
    if is_causal and not causal:
        mask = narrowed(mask, ahead <= 0)
    if left_window_size >= 0:
        mask = narrowed(mask, ahead >= -left_window_size)
    if right_window_size >= 0:
        mask = narrowed(mask, ahead <= right_window_size)
    q = q.astype(DType.float64) if dtype_of(softmax_precision) is DType.float64 else q
    if not spelled_out:
        result = ops.attention(q, k, v, mask, scale=scale, causal=causal).astype(dtype)
        return [heads_merged(result) if merged else result, k, v]
    scores = _scores(q, k, scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked = capped if mask is None else _masked(capped, mask)
    empty = masked.max(-1, keepdims=True) == -math.inf
    weights = ops.where(empty, 0, ops.softmax(masked))
    result = (weights @ _shared(v, q.shape[1])).astype(dtype)
    stage = choose(
        "qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate([scores, capped, masked, weights]))
    )
    return [heads_merged(result) if merged else result, k, v, stage.astype(dtype)]


@converts("ai.onnx.preview.FlexAttention")
def flexible_attention(
    call: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    score_mod: schema.Graph | None = None,
    prob_mod: schema.Graph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    def modified(x: Value, body: schema.Graph | None) -> Value:
        results = call.scope.branch(body, call.graph, [x]) if body else [x]
        require(len(results) == 1, "a modifier must have one output")
        return values.tensor(results[0], "a modifier's output")

    require(q.ndim == k.ndim == v.ndim == 4, "the queries, keys and values must have four axes")
    dtype = q.dtype.widened if softmax_precision is None else dtype_of(softmax_precision)
    weights = modified(ops.softmax(modified(_scores(q, k, scale).astype(dtype), score_mod)), prob_mod)
    return (weights @ _shared(v, q.shape[1])).astype(v.dtype)


def _scores(q: Value, k: Value, scale: float | None) -> Value:
    scores = widened(q) @ _shared(k, q.shape[1]).swapaxes(2, 3)
    return scores * (_default_scale(q) if scale is None else scale)


def _masked(scores: Value, mask: Value) -> Value:
    return ops.where(mask, scores, -math.inf) if mask.dtype is DType.bool else scores + mask


def _shared(x: Value, heads: Size) -> Value:
    """Each head along axis 1, repeated for the run of `heads` that it serves."""
    batch, own, *rest = x.shape
    return ops.broadcast_to(x[:, :, None], (batch, own, heads // own, *rest)).reshape(batch, heads, *rest)


@converts("LinearAttention")
def linear_attention(
    call: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    """A token at a time, so `chunk_size`, which is a hint, changes nothing."""
    rules = {
        "linear": (False, False),
        "gated": (True, False),
        "delta": (False, True),
        "gated_delta": (True, True),
    }
    fits = choose("update_rule", update_rule, rules) == (decay is not None, beta is not None)
    require(fits and q.ndim == k.ndim == v.ndim == 3, f"the operands do not fit update_rule={update_rule!r}")
    dtype, heads = q.dtype, v_num_heads or kv_num_heads
    q = _shared(by_head(widened(q), q_num_heads), v_num_heads or q_num_heads)
    k, v = _shared(by_head(widened(k), kv_num_heads), heads), by_head(widened(v), heads)
    kept = ops.ones_like(k) if decay is None else ops.exp(by_head(widened(decay), heads))
    rate = ops.ones_like(k[..., :1]) if beta is None else widened(beta).swapaxes(1, 2)[..., None]
    start = ops.zeros_like(k, shape=(*k.shape[:2], k.shape[3], v.shape[3])) if past is None else widened(past)

    def step(
        turn: Value, state: Value, q: Value, k: Value, v: Value, kept: Value, rate: Value
    ) -> list[Value]:
        state = state if decay is None else state * kept[..., None]
        v = v if beta is None else rate * (v - (state * k[..., None]).sum(2))
        state = state + k[..., None] * v[:, :, None]
        read = (_shared(state, q.shape[1]) * q[..., None]).sum(2)
        return [state, read, state] if call.output_count > 2 else [state, read]

    last, read, *states = scan(step, [start], [ops.moveaxis(x, 2, 0) for x in (q, k, v, kept, rate)])
    result = heads_merged(ops.moveaxis(read, 0, 2)) * (scale or _default_scale(q))
    held = dtype if past is None else past.dtype
    return [result.astype(dtype), last.astype(held), *(x.swapaxes(0, 1).astype(held) for x in states)]


def _default_scale(q: Value) -> Value:
    return ops.rsqrt(size_of(q.graph, q.shape[3]).astype(q.dtype.widened))


@converts("RotaryEmbedding")
def rotary_embedding(
    call: NodeContext,
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cosines, sines = (
        (table if positions is None else ops.take(table, positions, 0))[:, None] for table in (cosines, sines)
    )
    turned, rest = heads[..., :width], heads[..., width:]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else ops.split(turned, 2, -1)
    pairs = [a * cosines - b * sines, a * sines + b * cosines]
    result = ops.stack(pairs, -1).reshape(turned.shape) if interleaved else ops.concatenate(pairs, -1)
    result = result if rest.shape[3] == 0 else ops.concatenate([result, rest], -1)
    return heads_merged(result) if x.ndim == 3 else result


def by_head(x: Value, heads: int) -> Value:
    """[batch, heads, length, features], from that or from [batch, length, heads * features]."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads > 0, f"{x.type} must have four axes, or three and a number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def heads_merged(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * features)


def narrowed(mask: Value | None, kept: Value) -> Value:
    if mask is None:
        return kept
    return mask & kept if mask.dtype is DType.bool else ops.where(kept, mask, -math.inf)
