"""ONNX Runtime's forms of attention, which its optimiser for transformers and its model builder write."""

from __future__ import annotations

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx.converters import attention as standard
from shoal.formats.onnx.converters.attention import by_head, heads_merged, narrowed
from shoal.formats.onnx.converters.microsoft_quantized import dequantised_matmul
from shoal.formats.onnx.registry import Attributes, Integers, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, sizes
from shoal.ops.views import narrow

_MASKED = -10000.0
"""What these ops add to the score of a key that is masked, unless told otherwise."""


@converts("com.microsoft.Attention")
def projected_attention(
    call: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Integers = (),
    others: Attributes,
) -> list[Value]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attention(call, projected, qkv_hidden_sizes, mask, past, score_bias, others)


@converts("com.microsoft.QAttention")
def quantised_attention(
    call: NodeContext,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    others: Attributes,
) -> list[Value]:
    projected = dequantised_matmul(call, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(call, projected, (), mask, past, None, others)


def _self_attention(
    call: NodeContext,
    projected: Value,
    widths: Integers,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    attributes: Attributes,
) -> list[Value]:
    """The queries, keys and values lie side by side, and the past keys and values are stacked."""
    require(len(widths) in (0, 3), f"qkv_hidden_sizes must be three numbers, and it is {widths}")
    q, k, v = ops.split(projected, [widths[0], widths[0] + widths[1]] if widths else 3, -1)
    operands = [q, k, v, None, mask, score_bias, *(() if past is None else (past[0], past[1]))]
    result, *present = call.results_of("com.microsoft.MultiHeadAttention", attributes, *operands)
    return [result, ops.stack(present)] if call.output_count > 1 else [result]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    call: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Keys and values that are already by head have had their bias."""
    require(q.ndim == 3, f"the queries must be [batch, length, features], and they are {q.type}")
    require((past_keys is None) == (past_values is None), "past_key and past_value go together")
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        k, v = (k + bias[width : 2 * width], v + bias[2 * width :]) if k.ndim == 3 else (k, v)
    q, k, v = (by_head(x, num_heads) for x in (q, k, v))
    if past_keys is not None and past_values is not None:
        k, v = ops.concatenate([past_keys, k], 2), ops.concatenate([past_values, v], 2)
    if mask is not None:
        penalty = ops.where(_kept_keys(call, mask, k.shape[0], k.shape[2]), 0.0, mask_filter_value).astype(
            q.dtype
        )
        score_bias = penalty if score_bias is None else score_bias + penalty
    result = ops.attention(q, k, v, score_bias, scale=scale or None, causal=bool(unidirectional))
    return [heads_merged(result), k, v]


def _kept_keys(call: NodeContext, mask: Value, batch: Size, keys: Size) -> Value:
    """A mask has a flag for each key, or each example's number of keys, or the ends and then the starts."""
    require(1 <= mask.ndim <= 3, f"the mask must have one to three axes, and it is {mask.type}")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    call.require_zero((mask.size - batch) * (mask.size - 2 * batch), f"{mask.type} does not fit the batch")
    ends, starts = narrow(ops.pad(mask, (0, batch)), 0, 0, 2 * batch).reshape(2, batch, 1, 1, 1)
    place = ops.arange(call.graph, keys)
    return (starts <= place) & (place < ends)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    call: NodeContext,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first token."""
    require(not is_packed_batching and scale == 1, "is_packed_batching and scale are not supported")
    require(x.ndim in (3, 4) and cosines.ndim == 2, f"{x.type} does not fit the table {cosines.type}")
    if positions.ndim < 2:
        positions = (positions.reshape(()) + ops.arange(call.graph, x.shape[-2]))[None]
    if x.ndim == 3 and not num_heads:
        num_heads = _fixed(x.shape[2] // (2 * cosines.shape[1]), "the number of heads")
    return standard.rotary_embedding(
        call,
        *(x, cosines, sines, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    call: NodeContext,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    last: Value | None = None,
    total: Size | None = None,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Value]:
    """Causal attention on a cache that is padded on the right. `last` has each example's last position, and
    `total` is the longest's length. Keys and values that are left out lie beside the queries."""
    if last is None or total is None:
        raise ShoalError("it needs seqlens_k and total_sequence_length")
    choose("smooth_softmax", smooth_softmax, dict.fromkeys([-1, 0]))
    if k is None or v is None:
        q, k, v = ops.split(
            by_head(q, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1
        )
    q, k, v = by_head(q, num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    count, lengths = q.shape[2], last.astype(DType.int64).reshape(q.shape[0], 1) + 1
    places = ops.maximum(lengths - count, 0) + ops.arange(call.graph, count)
    if do_rotary:
        if cosines is None or sines is None:
            raise ShoalError("do_rotary needs cos_cache and sin_cache")
        tables = cosines, sines, places if positions is None else positions
        width = _fixed(2 * cosines.shape[-1], "the width of cos_cache")
        q, k = (
            standard.rotary_embedding(
                call, x, *tables, interleaved=rotary_interleaved, rotary_embedding_dim=width
            )
            for x in (q, k)
        )
    k, v = _cached(past_keys, k, places, total), _cached(past_values, v, places, total)
    key, query = ops.arange(call.graph, total), places[:, None, :, None]
    kept = key <= query if local_window_size < 0 else (key <= query) & (key > query - local_window_size)
    seen = narrow(k, 2, 0, total), narrow(v, 2, 0, total)
    result, *_ = standard.attention(
        call._replace(output_count=1),
        q,
        *seen,
        narrowed(score_bias, kept),
        scale=scale or None,
        softcap=softcap,
    )
    return [heads_merged(result), k, v]


def _cached(past: Value | None, new: Value, places: Value, total: Size) -> Value:
    """The cache, grown to `total` if it is shorter, with the new rows in their places."""
    past = narrow(new, 2, 0, 0) if past is None else past
    require(past.ndim == 4, f"the cache must be [batch, heads, length, features], and it is {past.type}")
    grown = ops.pad(past, [(0, 0), (0, 0), (0, sizes.maximum(total - past.shape[2], 0)), (0, 0)])
    return ops.scatter(grown, places[:, None, :, None], new, 2)


def _fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise ShoalError(f"{what} must be fixed, and it is {size}")
    return size
