"""The fused ops that ONNX Runtime's optimisers leave in published models."""

from __future__ import annotations

from collections.abc import Callable

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx.converters import activations
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Attributes, Reals, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Value

_PLAIN_ACTIVATIONS = ("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(call: NodeContext, x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(x if bias is None else x + bias, "tanh" if "Fast" in call.op_type else "none")


@converts("com.microsoft.QuickGelu")
def quick_gelu(call: NodeContext, x: Value, *, alpha: float = 1.702) -> Value:
    return (x * ops.sigmoid(widened(x) * alpha)).astype(x.dtype)


@converts("com.microsoft.FusedMatMul")
def scaled_matmul(
    call: NodeContext,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    require(not transBatchA and not transBatchB, "transBatchA and transBatchB are not supported")
    x, y = (
        each.swapaxes(-1, -2) if turned and each.ndim > 1 else each
        for each, turned in ((x, transA), (y, transB))
    )
    return x @ y * alpha


@converts("com.microsoft.FusedConv")
def activated_conv(
    call: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Reals = (),
    sliding: Attributes,
) -> Value:
    result = call.as_op("Conv", sliding, x, weights, bias)
    return _activated(call, result if skip is None else result + skip, activation, activation_params)


@converts("com.microsoft.FusedGemm")
def activated_gemm(
    call: NodeContext,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    others: Attributes,
) -> Value:
    settings = [number for number in (activation_alpha, activation_beta) if number is not None]
    return _activated(call, call.as_op("Gemm", others, x, y, bias), activation, settings)


def _activated(call: NodeContext, x: Value, name: str, settings: Reals) -> Value:
    functions: dict[str, tuple[int, Callable[..., Value]]] = {
        "": (0, lambda: x),
        **{each: (0, lambda: call.as_op(name, {}, x)) for each in _PLAIN_ACTIVATIONS},
        "Clip": (2, lambda low, high: ops.clip(x, low, high)),
        "Elu": (1, lambda alpha: activations.elu(call, x, alpha=alpha)),
        "HardSigmoid": (2, lambda alpha, beta: activations.hard_sigmoid(call, x, alpha=alpha, beta=beta)),
        "LeakyRelu": (1, lambda alpha: activations.leaky_relu(call, x, alpha=alpha)),
    }
    count, function = choose("activation", name, functions)
    require(len(settings) == count, f"the activation {name!r} takes {count} settings, and got {settings}")
    return function(*settings)


@converts("com.microsoft.SkipLayerNormalization")
def residual_norm(
    call: NodeContext,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _total(x, skip, bias)
    statistics = ops.mean(total, -1, True), ops.rsqrt(ops.var(total, -1, True) + epsilon)
    result = ops.layer_norm(total, scale, shift, eps=epsilon)
    return [result.astype(x.dtype), *statistics, total.astype(x.dtype)]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def residual_rms_norm(
    call: NodeContext,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _total(x, skip, bias)
    factor = ops.rsqrt(ops.mean(ops.square(total), -1, True) + epsilon)
    result = ops.rms_norm(total, scale, eps=epsilon)
    return [result.astype(x.dtype), ops.zeros_like(factor), factor, total.astype(x.dtype)]


@converts("SimplifiedLayerNormalization")
def rms_norm(call: NodeContext, x: Value, scale: Value, *, others: Attributes) -> Value:
    """ONNX Runtime puts this one in the standard domain."""
    return call.as_op("RMSNormalization", others, x, scale)


@converts("com.microsoft.EmbedLayerNormalization")
def embedding_norm(
    call: NodeContext,
    ids: Value,
    segments: Value | None = None,
    word_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """BERT's embeddings, each example's number of tokens, and the embeddings before their norm."""
    if word_table is None or position_table is None or ids.ndim != 2:
        raise ShoalError("it needs ids of [batch, length], and tables of words and of positions")
    require((segments is None) == (segment_table is None), "segment ids and their table go together")
    positions = ops.arange(call.graph, ids.shape[1]) if positions is None else positions
    segment = None if segments is None or segment_table is None else ops.take(segment_table, segments, 0)
    total = _total(ops.take(word_table, ids, 0), ops.take(position_table, positions, 0), segment)
    lengths = (ops.zeros_like(ids) if mask is None else mask).sum(1).astype(DType.int32)
    result = ops.layer_norm(total, scale, shift, eps=epsilon)
    return [result.astype(word_table.dtype), lengths, total.astype(word_table.dtype)]


def _total(x: Value, skip: Value, bias: Value | None) -> Value:
    return widened(x) + skip if bias is None else widened(x) + skip + bias
