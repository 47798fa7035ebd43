"""Converters for attention and rotary position embeddings (RoPE), and the helpers for both."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx.registry import converts, one_of, require
from shoal.formats.onnx.schema import GraphProto
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import as_tensor, widened
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import maximum
from shoal.ops.creation import size_of
from shoal.ops.loop_op import scan


@converts("Attention")
def attention(
    ctx: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType = DType.float32,
) -> list[Value]:
    """Convert Attention, to Shoal's fused op unless a softcap or the fourth output needs the scores.

    `lengths` (nonpad_kv_seqlen) gives each example's number of valid keys, and the queries then take the last
    positions among those.
    """
    is_3d, dtype = q.ndim == 3, q.dtype
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = append_to_cache(past_key, past_value, k, v)
    past_len: Size | Value = 0 if past_key is None else past_key.shape[2]
    q_len, kv_len = q.shape[2], k.shape[2]
    if mask is not None:
        require(mask.ndim and mask.dtype.kind in "bf", f"attn_mask must be bool or float, and is {mask.type}")
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, maximum(kv_len - mask.shape[-1], 0))]
        mask = ops.pad(mask, widths, constant_values=False if mask.dtype is DType.bool else -math.inf)
    if lengths is not None:
        require(past_key is None, "nonpad_kv_seqlen cannot be combined with past_key")
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask, past_len = restrict_mask(mask, ctx.arange(kv_len) < lengths), lengths - q_len
    needs_scores = softcap > 0 or ctx.output_count > 3
    # Shoal's causal mask aligns the last query with the last key. ONNX's puts the first query after the past
    # keys, so Shoal's `causal` flag can be used only when the two agree.
    causal = is_causal and not needs_scores and not isinstance(past_len, Value) and kv_len == past_len + q_len
    distance = ctx.arange(kv_len) - (ctx.arange(q_len)[:, None] + past_len)
    if is_causal and not causal:
        mask = restrict_mask(mask, distance <= 0)
    if left_window_size >= 0:
        mask = restrict_mask(mask, distance >= -left_window_size)
    if right_window_size >= 0:
        mask = restrict_mask(mask, distance <= right_window_size)
    q = q.astype(DType.float64) if softmax_precision is DType.float64 else q
    if not needs_scores:
        result = ops.attention(q, k, v, mask, scale=scale, causal=causal).astype(dtype)
        return [merge_heads(result) if is_3d else result, k, v]
    scores = _scores(q, k, scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked = capped
    if mask is not None:
        masked = ops.where(mask, capped, -math.inf) if mask.dtype is DType.bool else capped + mask
    fully_masked = masked.max(-1, keepdims=True) == -math.inf
    probs = ops.where(fully_masked, 0, ops.softmax(masked))
    result = (probs @ _repeat_heads(v, q.shape[1])).astype(dtype)
    stages = scores, capped, masked, probs
    stage = stages[one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)]
    return [merge_heads(result) if is_3d else result, k, v, stage.astype(dtype)]


@converts("ai.onnx.preview.FlexAttention")
def flex_attention(
    ctx: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None,
    score_mod: GraphProto | None,
    prob_mod: GraphProto | None,
    softmax_precision: DType | None,
) -> Value:
    def apply_mod(x: Value, body: GraphProto | None) -> Value:
        results = ctx.scope.convert_subgraph(body, ctx.graph, [x]) if body else [x]
        require(len(results) == 1, "score_mod and prob_mod must each have one output")
        return as_tensor(results[0], "the output of score_mod or prob_mod")

    require(q.ndim == k.ndim == v.ndim == 4, "the queries, keys and values must have four axes")
    dtype = softmax_precision or q.dtype.widened
    probs = apply_mod(ops.softmax(apply_mod(_scores(q, k, scale).astype(dtype), score_mod)), prob_mod)
    return (probs @ _repeat_heads(v, q.shape[1])).astype(v.dtype)


def _scores(q: Value, k: Value, scale: float | None) -> Value:
    scores = widened(q) @ _repeat_heads(k, q.shape[1]).swapaxes(2, 3)
    return scores * (_default_scale(q) if scale is None else scale)


def _repeat_heads(x: Value, heads: Size) -> Value:
    """Repeat each head along axis 1 so that there are `heads` of them, as grouped-query attention needs."""
    batch, kv_heads, *rest = x.shape
    groups = ops.broadcast_to(x[:, :, None], (batch, kv_heads, heads // kv_heads, *rest))
    return groups.reshape(batch, heads, *rest)


@converts("LinearAttention")
def linear_attention(
    ctx: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None,
    decay: Value | None,
    beta: Value | None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    """Convert LinearAttention to a loop over tokens. `chunk_size` is only a hint, and is ignored."""
    one_of("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    fits = ("gated" in update_rule, "delta" in update_rule) == (decay is not None, beta is not None)
    require(fits and q.ndim == k.ndim == v.ndim == 3, f"the operands do not fit update_rule={update_rule!r}")
    dtype, heads = q.dtype, v_num_heads or kv_num_heads
    q = _repeat_heads(split_heads(widened(q), q_num_heads), v_num_heads or q_num_heads)
    k, v = _repeat_heads(split_heads(widened(k), kv_num_heads), heads), split_heads(widened(v), heads)
    gate = ops.ones_like(k) if decay is None else ops.exp(split_heads(widened(decay), heads))
    rate = ops.ones_like(k[..., :1]) if beta is None else widened(beta).swapaxes(1, 2)[..., None]
    state = ops.zeros_like(k, shape=(*k.shape[:2], k.shape[3], v.shape[3])) if past is None else widened(past)

    def step(_: Value, state: Value, q: Value, k: Value, v: Value, gate: Value, rate: Value) -> list[Value]:
        state = state if decay is None else state * gate[..., None]
        v = v if beta is None else rate * (v - (state * k[..., None]).sum(2))
        state = state + k[..., None] * v[:, :, None]
        output = (_repeat_heads(state, q.shape[1]) * q[..., None]).sum(2)
        return [state, output, state] if ctx.output_count > 2 else [state, output]

    final, output, *states = scan(step, [state], [ops.moveaxis(x, 2, 0) for x in (q, k, v, gate, rate)])
    result = merge_heads(ops.moveaxis(output, 0, 2)) * (scale or _default_scale(q))
    states = [final, *(x.swapaxes(0, 1) for x in states)]
    return [result.astype(dtype), *(x.astype(dtype if past is None else past.dtype) for x in states)]


def _default_scale(q: Value) -> Value:
    return ops.rsqrt(size_of(q.graph, q.shape[3]).astype(q.dtype.widened))


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((t if positions is None else ops.take(t, positions, 0))[:, None] for t in (cos, sin))
    rotated, unrotated = heads[..., :width], heads[..., width:]
    a, b = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else ops.split(rotated, 2, -1)
    pairs = [a * cos - b * sin, a * sin + b * cos]
    result = ops.stack(pairs, -1).reshape(rotated.shape) if interleaved else ops.concatenate(pairs, -1)
    result = result if unrotated.shape[3] == 0 else ops.concatenate([result, unrotated], -1)
    return merge_heads(result) if x.ndim == 3 else result


def split_heads(x: Value, heads: int) -> Value:
    """Convert [batch, length, heads * head_dim] to [batch, heads, length, head_dim], unless it already is."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads > 0, f"{x.type} must have four axes, or three and a number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Value) -> Value:
    """Convert [batch, heads, length, head_dim] to [batch, length, heads * head_dim]."""
    batch, heads, length, head_dim = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * head_dim)


def append_to_cache(past_key: Value | None, past_value: Value | None, k: Value, v: Value) -> list[Value]:
    """Concatenate new keys and values to the KV cache, if the node has one."""
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    pairs = (past_key, k), (past_value, v)
    return [new if past is None else ops.concatenate([past, new], 2) for past, new in pairs]


def restrict_mask(mask: Value | None, allowed: Value) -> Value:
    """Combine a bool or additive attention mask with a further bool condition, `allowed`."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype is DType.bool else ops.where(allowed, mask, -math.inf)
