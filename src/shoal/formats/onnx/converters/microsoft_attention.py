"""Converters for ONNX Runtime's attention ops, which its transformer optimiser and model builder emit."""

from __future__ import annotations

import itertools

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx.converters import attention as standard
from shoal.formats.onnx.converters.attention import append_to_cache, merge_heads, restrict_mask, split_heads
from shoal.formats.onnx.converters.microsoft_quantized import matmul_integer_to_float
from shoal.formats.onnx.registry import Attributes, Ints, bind, converts, one_of, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, sizes
from shoal.ops.views import narrow

_MASK_FILTER_VALUE = -10000.0
"""The default of `mask_filter_value`, which these ops add to the score of a masked key."""


@converts("com.microsoft.Attention")
def projected_attention(
    ctx: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attn_bias: Value | None,
    *,
    qkv_hidden_sizes: Ints = (),
    attrs: Attributes,
) -> list[Value]:
    qkv = x @ weights if bias is None else x @ weights + bias
    require(len(qkv_hidden_sizes) in (0, 3), f"qkv_hidden_sizes must be 3 numbers, not {qkv_hidden_sizes}")
    q, k, v = ops.split(qkv, list(itertools.accumulate(qkv_hidden_sizes[:2])) or 3, -1)
    return _stacked_cache_attention(ctx, attrs, past, q, k, v, None, mask, attn_bias)


@converts("com.microsoft.QAttention")
def quantized_attention(
    ctx: NodeContext,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    weights_zero: Value | None,
    past: Value | None,
    *,
    attrs: Attributes,
) -> list[Value]:
    qkv = matmul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _stacked_cache_attention(ctx, attrs, past, *ops.split(qkv, 3, -1), None, mask, None)


def _stacked_cache_attention(
    ctx: NodeContext, attrs: Attributes, past: Value | None, *operands: Value | None
) -> list[Value]:
    """Run MultiHeadAttention on its first six operands, with a KV cache stacked as [keys, values]."""
    cache = () if past is None else (past[0], past[1])
    result, *present = bind(ctx, multi_head_attention, attrs, *operands, *cache)
    return [result, ops.stack(present)] if ctx.output_count > 1 else [result]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    ctx: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    mask: Value | None,
    attn_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Value]:
    """Convert MultiHeadAttention. Keys and values that are already 4-D include their bias."""
    require(q.ndim == 3, f"the queries must be [batch, length, features], and they are {q.type}")
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        k, v = (k + bias[width : 2 * width], v + bias[2 * width :]) if k.ndim == 3 else (k, v)
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    k, v = append_to_cache(past_key, past_value, k, v)
    if mask is not None:
        allowed = _key_mask(ctx, mask, k.shape[0], k.shape[2])
        penalty = ops.where(allowed, 0.0, mask_filter_value).astype(q.dtype)
        attn_bias = penalty if attn_bias is None else attn_bias + penalty
    result = ops.attention(q, k, v, attn_bias, scale=scale or None, causal=unidirectional)
    return [merge_heads(result), k, v]


def _key_mask(ctx: NodeContext, mask: Value, batch: Size, kv_len: Size) -> Value:
    """Convert ONNX Runtime's mask to a bool mask that broadcasts against the scores.

    A 2-D or 3-D mask has a flag per key. A 1-D mask has each example's end position, optionally followed by
    each example's start position.
    """
    require(1 <= mask.ndim <= 3, f"the mask must have one to three axes, and it is {mask.type}")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    ctx.require_zero((mask.size - batch) * (mask.size - 2 * batch), f"{mask.type} does not fit the batch")
    ends, starts = narrow(ops.pad(mask, (0, batch)), 0, 0, 2 * batch).reshape(2, batch, 1, 1, 1)
    position = ctx.arange(kv_len)
    return (starts <= position) & (position < ends)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    ctx: NodeContext,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    scale: float = 1.0,
    attrs: Attributes,
) -> Value:
    """Convert ONNX Runtime's RoPE. If `positions` is a single number, it is the first token's position."""
    require(not is_packed_batching and scale == 1, "is_packed_batching and scale are not supported")
    require(x.ndim in (3, 4) and cos.ndim == 2, f"{x.type} does not fit the table {cos.type}")
    if positions.ndim < 2:
        positions = (positions.reshape(()) + ctx.arange(x.shape[-2]))[None]
    if x.ndim == 3 and not num_heads:
        num_heads = _static(x.shape[2] // (2 * cos.shape[1]), "the number of heads")
    return bind(ctx, standard.rotary_embedding, attrs, x, cos, sin, positions, num_heads=num_heads)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    ctx: NodeContext,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_len: Size,
    cos: Value | None,
    sin: Value | None,
    positions: Value | None,
    attn_bias: Value | None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: bool = False,
    local_window_size: int = -1,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Value]:
    """Convert GroupQueryAttention: causal attention over a right-padded KV cache.

    `seqlens_k` gives each example's last position, and `total_len` is the longest example's length. If `k`
    and `v` are omitted, `q` is a packed QKV tensor.
    """
    one_of("smooth_softmax", smooth_softmax, -1, 0)
    if k is None or v is None:
        qkv = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(qkv, [num_heads, num_heads + kv_num_heads], 1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    q_len, lengths = q.shape[2], seqlens_k.astype(DType.int64).reshape(q.shape[0], 1) + 1
    slots = ops.maximum(lengths - q_len, 0) + ctx.arange(q_len)
    if do_rotary:
        if cos is None or sin is None:
            raise ShoalError("do_rotary needs cos_cache and sin_cache")
        tables = cos, sin, slots if positions is None else positions
        width = _static(2 * cos.shape[-1], "the width of cos_cache")
        q, k = (
            standard.rotary_embedding(x, *tables, interleaved=rotary_interleaved, rotary_embedding_dim=width)
            for x in (q, k)
        )
    k, v = _update_cache(past_key, k, slots, total_len), _update_cache(past_value, v, slots, total_len)
    key, query = ctx.arange(total_len), slots[:, None, :, None]
    allowed = key <= query if local_window_size < 0 else (key <= query) & (key > query - local_window_size)
    operands = q, narrow(k, 2, 0, total_len), narrow(v, 2, 0, total_len), restrict_mask(attn_bias, allowed)
    result = standard.attention(ctx._replace(output_count=1), *operands, scale=scale or None, softcap=softcap)
    return [merge_heads(result[0]), k, v]


def _update_cache(past: Value | None, new: Value, slots: Value, total_len: Size) -> Value:
    """Write new keys or values into a KV cache at `slots`, first padding it to `total_len` if need be."""
    past = narrow(new, 2, 0, 0) if past is None else past
    require(past.ndim == 4, f"the cache must be [batch, heads, length, features], and it is {past.type}")
    grown = ops.pad(past, [(0, 0), (0, 0), (0, sizes.maximum(total_len - past.shape[2], 0)), (0, 0)])
    return ops.scatter(grown, slots[:, None, :, None], new, 2)


def _static(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise ShoalError(f"{what} must be static, and it is {size}")
    return size
