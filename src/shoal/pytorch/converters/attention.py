"""Attention and its gradient, and the fused layers that `torch.nn` uses in inference."""

from __future__ import annotations

import math
from typing import Any

from shoal import ops
from shoal.ir import Value
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converts, wide
from shoal.pytorch.converters.shapes import fixed

_PADDING_MASK = 1


def _visible(q: Value, k: Value) -> Value:
    """PyTorch's causal mask, which lines up the first query with the first key."""
    return ops.arange(q.graph, k.shape[-2]) <= ops.arange(q.graph, q.shape[-2])[:, None]


def _scaled(q: Value, scale: float | None) -> tuple[Value, float]:
    """The queries and the scale. A scale that is dynamic goes into the queries."""
    if scale is not None:
        return q, scale
    if isinstance(features := q.shape[-1], int):
        return q, features**-0.5
    return q * ops.rsqrt(q.graph.constant(features, q.dtype)), 1.0


def _grouped(x: Value, k: Value) -> Value:
    """[batch, heads, ...] as [batch, heads of the keys, heads that share each, ...]."""
    shared = 1 if x.shape[1] == 1 else k.shape[1]
    return x.reshape(x.shape[0], shared, x.shape[1] // shared, *x.shape[2:])


def _attend(q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None) -> Value:
    if causal and q.shape[-2] != k.shape[-2]:
        mask, causal = _visible(q, k) if mask is None else ops.where(_visible(q, k), mask, -math.inf), False
    q, scale = _scaled(q, scale)
    if q.shape[1] == k.shape[1]:
        return ops.attention(q, k, v, mask, scale=scale, causal=causal)
    mask = mask if mask is None or mask.ndim < 4 else _grouped(mask, k)
    result = ops.attention(_grouped(q, k), _grouped(k, k), _grouped(v, k), mask, scale=scale, causal=causal)
    return result.reshape(*q.shape[:3], v.shape[3])


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    at: FxNodeContext,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    if dropout:
        raise Unsupported("with dropout")
    q, k, v = wide(q), wide(k), wide(v)
    result = _attend(q, k, v, attn_mask, causal, scale)
    # The second result is the logsumexp of the scores. It costs nothing unless something uses it.
    q, scale = _scaled(q, scale)
    scores = (_grouped(q, k) @ _grouped(k, k).swapaxes(-1, -2)).reshape(*q.shape[:3], k.shape[2]) * scale
    scores = scores if attn_mask is None else scores + attn_mask
    scores = ops.where(_visible(q, k), scores, -math.inf) if causal else scores
    peak = scores.max(-1, keepdims=True)
    total = ops.log(ops.exp(scores - peak).sum(-1, keepdims=True)) + peak
    return [result, ops.where(peak == -math.inf, 0, total)]


@converts("attention_backward")
def _attention_backward(
    at: FxNodeContext,
    d: Value,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    def forward(q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        return _attend(q, k, v, mask, causal, scale)

    return at.gradients(forward, [q, k, v] if attn_mask is None else [q, k, v, attn_mask], d)[:3]


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    return wide(x) @ wide(weight).T + wide(bias)


@converts("_native_multi_head_attention")
def _multi_head_attention(
    at: FxNodeContext,
    q: Value,
    k: Value,
    v: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value]:
    """It is spelled out for the sake of the weights. If nothing uses them, the compiler makes it one op."""
    features = fixed(width) // heads
    q, k, v = (
        _linear(x, weight, bias).reshape(*x.shape[:2], heads, features).swapaxes(1, 2)
        for x, weight, bias in zip((q, k, v), ops.split(in_weight, 3), ops.split(in_bias, 3))
    )
    scores = q @ k.swapaxes(-1, -2) * features**-0.5
    if mask is not None:
        scores = ops.where(mask[:, None, None] if mask_type == _PADDING_MASK else mask, -math.inf, scores)
    weights = ops.softmax(scores)
    result = _linear((weights @ v).swapaxes(1, 2).reshape(at.shape), out_weight, out_bias)
    return [result, weights.mean(1) if average_weights else weights]


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(at: FxNodeContext, x: Value, *rest: Any) -> Value:
    attention, (use_gelu, norm_first, eps), norms, linears, masking = (
        rest[start:end] for start, end in ((0, 6), (6, 9), (9, 13), (13, 17), (17, 19))
    )
    mask, mask_type = (*masking, None, None)[:2]
    attention = (*attention, mask, False, False, mask_type)

    def attend(x: Value) -> Value:
        return _multi_head_attention(at, x, x, x, *attention)[0]

    def feed_forward(x: Value) -> Value:
        return _linear((ops.gelu if use_gelu else ops.relu)(_linear(x, *linears[:2])), *linears[2:])

    x = wide(x)
    for sublayer, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + sublayer(ops.layer_norm(x, *affine, eps=eps))
        else:
            x = ops.layer_norm(x + sublayer(x), *affine, eps=eps)
    return x
