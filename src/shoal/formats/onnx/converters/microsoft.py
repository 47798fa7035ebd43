"""Converters for the fused ops that ONNX Runtime's graph optimisers leave in published models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shoal import ops
from shoal.formats.onnx.converters import activations
from shoal.formats.onnx.converters.linalg import transpose_if
from shoal.formats.onnx.registry import Attributes, Floats, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import widened
from shoal.ir import DType, Value

_FUSED_ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Clip": lambda x, *, low=None, high=None: ops.clip(x, low, high),
    "HardSwish": activations.hard_swish,
    **activations.FUSABLE,
}


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(ctx: NodeContext, x: Value, bias: Value | None) -> Value:
    return ops.gelu(x if bias is None else x + bias, "tanh" if "Fast" in ctx.op_type else "none")


@converts("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return (x * ops.sigmoid(widened(x) * alpha)).astype(x.dtype)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    require(not transBatchA and not transBatchB, "transBatchA and transBatchB are not supported")
    return transpose_if(transA, x) @ transpose_if(transB, y) * alpha


@converts("com.microsoft.FusedConv")
def fused_conv(
    ctx: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None,
    skip: Value | None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    attrs: Attributes,
) -> Value:
    result = ctx.as_op("Conv", attrs, x, weights, bias)
    return _activate(result if skip is None else result + skip, activation, activation_params)


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    ctx: NodeContext,
    x: Value,
    y: Value,
    bias: Value | None,
    *,
    activation: str = "",
    activation_alpha: float | None,
    activation_beta: float | None,
    attrs: Attributes,
) -> Value:
    params = [number for number in (activation_alpha, activation_beta) if number is not None]
    return _activate(ctx.as_op("Gemm", attrs, x, y, bias), activation, params)


def _activate(x: Value, name: str, params: Floats) -> Value:
    """Apply a fused op's activation. `params` gives all the activation's own attributes, in order."""
    function: Callable[..., Value] = choose("activation", name, _FUSED_ACTIVATIONS)
    keys = function.__kwdefaults__ or {}
    require(len(params) == len(keys), f"activation {name!r} takes {len(keys)} parameters, and got {params}")
    return function(x, **dict(zip(keys, params)))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value, skip: Value, scale: Value, shift: Value | None, bias: Value | None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual_sum(x, skip, bias)
    statistics = ops.mean(total, -1, True), ops.rsqrt(ops.var(total, -1, True) + epsilon)
    result = ops.layer_norm(total, scale, shift, eps=epsilon)
    return [result.astype(x.dtype), *statistics, total.astype(x.dtype)]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual_sum(x, skip, bias)
    factor = ops.rsqrt(ops.mean(ops.square(total), -1, True) + epsilon)
    result = ops.rms_norm(total, scale, eps=epsilon)
    return [result.astype(x.dtype), ops.zeros_like(factor), factor, total.astype(x.dtype)]


@converts("SimplifiedLayerNormalization")
def rms_norm(ctx: NodeContext, x: Value, scale: Value, *, attrs: Attributes) -> Value:
    """Convert SimplifiedLayerNormalization, ONNX Runtime's RMS norm, which it puts in the standard domain."""
    return ctx.as_op("RMSNormalization", attrs, x, scale)


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ctx: NodeContext,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value | None,
    shift: Value | None,
    mask: Value | None,
    positions: Value | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """Return BERT's normalised embeddings, each example's token count, and the embeddings before the norm."""
    require(ids.ndim == 2, f"the ids must be [batch, length], and they are {ids.type}")
    require((segments is None) == (segment_table is None), "segment ids and their table must both be given")
    positions = ctx.arange(ids.shape[1]) if positions is None else positions
    segment = None if segments is None or segment_table is None else ops.take(segment_table, segments, 0)
    total = _residual_sum(ops.take(word_table, ids, 0), ops.take(position_table, positions, 0), segment)
    lengths = (ops.zeros_like(ids) if mask is None else mask).sum(1).astype(DType.int32)
    result = ops.layer_norm(total, scale, shift, eps=epsilon)
    return [result.astype(word_table.dtype), lengths, total.astype(word_table.dtype)]


def _residual_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    return widened(x) + skip if bias is None else widened(x) + skip + bias
