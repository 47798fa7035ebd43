"""Activation functions that are not one op of Shoal's, or that have attributes."""

from __future__ import annotations

from shoal import ops
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import converts
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Value
from shoal.ops.trigonometry import expm1


@converts("Gelu")
def gelu(call: NodeContext, x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate)


@converts("LeakyRelu")
def leaky_relu(call: NodeContext, x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@converts("PRelu")
def parametric_relu(call: NodeContext, x: Value, slope: Value) -> Value:
    return ops.where(x < 0, x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(call: NodeContext, x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@converts("Elu")
def elu(call: NodeContext, x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, (alpha * expm1(widened(x))).astype(x.dtype), x)


@converts("Selu")
def selu(
    call: NodeContext, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return (gamma * elu(call, widened(x), alpha=alpha)).astype(x.dtype)


@converts("Celu")
def celu(call: NodeContext, x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, (alpha * expm1(widened(x) / alpha)).astype(x.dtype), x)


@converts("HardSigmoid")
def hard_sigmoid(call: NodeContext, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(widened(x) * alpha + beta, 0, 1).astype(x.dtype)


@converts("HardSwish")
def hard_swish(call: NodeContext, x: Value) -> Value:
    return x * hard_sigmoid(call, x, alpha=1 / 6)


@converts("Swish")
def swish(call: NodeContext, x: Value, *, alpha: float = 1.0) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("Mish")
def mish(call: NodeContext, x: Value) -> Value:
    return (x * ops.tanh(ops.softplus(widened(x)))).astype(x.dtype)


@converts("Softsign")
def softsign(call: NodeContext, x: Value) -> Value:
    return x / (1 + abs(x))


@converts("Shrink")
def shrink(call: NodeContext, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)).astype(x.dtype)


@converts("GeGLU")
def gated_gelu(call: NodeContext, x: Value, gate: Value, *, approximate: str = "none") -> Value:
    return (ops.gelu(widened(x), approximate) * gate).astype(x.dtype)


@converts("SwiGLU")
def gated_swish(call: NodeContext, x: Value, gate: Value, *, alpha: float = 1.0) -> Value:
    return (swish(call, widened(x), alpha=alpha) * gate).astype(x.dtype)
