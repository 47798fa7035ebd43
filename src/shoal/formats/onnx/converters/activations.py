"""Converters for activation functions that have attributes or that take several Shoal ops."""

from __future__ import annotations

from collections.abc import Callable

from shoal import ops
from shoal.formats.onnx.registry import converts
from shoal.formats.onnx.value_kinds import widened
from shoal.ir import Value
from shoal.ops.trigonometry import expm1


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@converts("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x < 0, x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@converts("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, (alpha * expm1(widened(x))).astype(x.dtype), x)


@converts("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return (gamma * elu(widened(x), alpha=alpha)).astype(x.dtype)


@converts("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, (alpha * expm1(widened(x) / alpha)).astype(x.dtype), x)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(widened(x) * alpha + beta, 0, 1).astype(x.dtype)


@converts("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("Mish")
def mish(x: Value) -> Value:
    return (x * ops.tanh(ops.softplus(widened(x)))).astype(x.dtype)


@converts("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@converts("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)).astype(x.dtype)


@converts("GeGLU")
def geglu(x: Value, gate: Value, *, approximate: str = "none") -> Value:
    return (ops.gelu(widened(x), approximate) * gate).astype(x.dtype)


@converts("SwiGLU")
def swiglu(x: Value, gate: Value, *, alpha: float = 1.0) -> Value:
    return (swish(widened(x), alpha=alpha) * gate).astype(x.dtype)


FUSABLE: dict[str, Callable[..., Value]] = {
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": softsign,
    "Tanh": ops.tanh,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
}
"""The activations that both the recurrent ops and ONNX Runtime's fused ops can name in an attribute.
A function's keyword-only parameters are the activation's own attributes."""
