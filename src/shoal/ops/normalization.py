"""Softmax and normalisation. The compiler fuses each decomposition into one pass over a row in cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shoal.ir import Array, Checks, RuleContext, Sample, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS
from shoal.ops.arithmetic import maximum
from shoal.ops.logic import where
from shoal.ops.maths import exp, log1p, rsqrt
from shoal.ops.promotion import Axes, Operand, many_axes, promoted, real
from shoal.ops.reductions import Mean, mean
from shoal.ops.transform_rules import OverAxes


class AlongAxes(OverAxes):
    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.dtype(FLOATS, x)
        check.axes(self.axes, x.ndim)
        return x

    def reference_mean(self, x: Array) -> Array:
        return Mean(self.axes).reference(x)


class Symmetric(AlongAxes):
    """An op with a symmetric Jacobian, so that its jvp rule is also its vjp rule."""

    def vjp(self, at: RuleContext, d: Value) -> list[Value]:
        return [self.jvp(at, d)]

    def jvp(self, at: RuleContext, d: Value) -> Value:
        raise NotImplementedError


class Softmax(Symmetric, stored_as="softmax"):
    samples = (Sample(lambda x: [softmax(x), softmax(x, 0), softmax(x, (1, 2))], [(2, 3, 37)]),)

    def reference(self, x: Array) -> Array:
        weights = np.exp(x - x.max(self.axes, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(self.axes, keepdims=True))

    def decompose(self, x: Value) -> Value:
        weights = exp(x - x.max(self.axes, keepdims=True))
        return weights * (1 / weights.sum(self.axes, keepdims=True))

    def jvp(self, at: RuleContext, d: Value) -> Value:
        return self.derivative(at.result, d)

    def derivative(self, weights: Value, d: Value) -> Value:
        return weights * (d - (d * weights).sum(self.axes, keepdims=True))


class LogSoftmax(AlongAxes, stored_as="log_softmax"):
    samples = (Sample(lambda x: [log_softmax(x), log_softmax(x, 1)], [(2, 3, 37)]),)

    def reference(self, x: Array) -> Array:
        centered = x - x.max(self.axes, keepdims=True, initial=-np.inf)
        rest = np.where(centered == 0, 0, np.exp(centered)).sum(self.axes, keepdims=True)
        return np.asarray(centered - np.log1p(rest + ((centered == 0).sum(self.axes, keepdims=True) - 1)))

    def decompose(self, x: Value) -> Value:
        """Computes log(sum) with log1p, leaving out the maximum's term of 1, which would swamp a sum of tiny
        terms."""
        centered = x - x.max(self.axes, keepdims=True)
        largest = (centered == 0).astype(x.dtype)
        rest = (exp(centered) - largest).sum(self.axes, keepdims=True)
        return centered - log1p(rest + (largest.sum(self.axes, keepdims=True) - 1))

    def vjp(self, at: RuleContext, d: Value) -> list[Value]:
        return [d - exp(at.result) * d.sum(self.axes, keepdims=True)]

    def jvp(self, at: RuleContext, d: Value) -> Value:
        return d - (exp(at.result) * d).sum(self.axes, keepdims=True)


@dataclass(frozen=True)
class LayerNorm(Symmetric, stored_as="layer_norm"):
    """Layer normalisation to zero mean and unit biased variance, without the learned scale and bias."""

    eps: float

    samples = (
        Sample(lambda x, scale, bias: layer_norm(x, scale, bias), [(2, 3, 37), (37,), (37,)]),
        Sample(lambda x: [layer_norm(x, axis=1), layer_norm(x, axis=(1, 2), eps=0.1)], [(2, 5, 9)]),
    )

    def reference(self, x: Array) -> Array:
        centred = x - self.reference_mean(x)
        return np.asarray(centred / np.sqrt(self.reference_mean(centred**2) + self.eps))

    def decompose(self, x: Value) -> Value:
        return self.statistics(x)[0]

    def statistics(self, x: Value, *, average: Callable[[Value], Value] | None = None) -> tuple[Value, Value]:
        """Returns the normalised `x` and 1 / its standard deviation. `average` may replace the mean over the
        axes."""
        average = average or (lambda y: mean(y, self.axes, keepdims=True))
        # The mean of x - mean(x) is the first mean's rounding error. Subtracting it makes a constant row
        # normalise to exactly zero.
        rough = x - average(x)
        error, squares = average(rough), average(rough * rough)
        # If the mean square overflows, error**2 may overflow too, and inf - inf would make the variance NaN.
        variance = where(squares == np.inf, squares, maximum(squares - error * error, 0))
        inverse = rsqrt(variance + self.eps)
        return (rough - error) * inverse, inverse

    def jvp(self, at: RuleContext, d: Value) -> Value:
        normal, inverse = self.statistics(*at.operands)
        return self.projected(d, normal) * inverse

    def projected(self, d: Value, normal: Value) -> Value:
        """Layer norm's Jacobian applied to `d`, up to a scale: removes the mean of `d` and its component
        along `normal`."""
        return d - mean(d, self.axes, keepdims=True) - normal * mean(d * normal, self.axes, keepdims=True)


@dataclass(frozen=True)
class RmsNorm(Symmetric, stored_as="rms_norm"):
    """RMS normalisation, without the learned scale."""

    eps: float

    samples = (Sample(lambda x, scale: [rms_norm(x, scale), rms_norm(x, axis=0)], [(2, 3, 37), (37,)]),)

    def reference(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt(self.reference_mean(x**2) + self.eps))

    def decompose(self, x: Value) -> Value:
        return self.statistics(x)[0]

    def statistics(self, x: Value) -> tuple[Value, Value]:
        """Returns the normalised `x` and 1 / its root mean square."""
        inverse = rsqrt(mean(x * x, self.axes, keepdims=True) + self.eps)
        return x * inverse, inverse

    def jvp(self, at: RuleContext, d: Value) -> Value:
        normal, inverse = self.statistics(*at.operands)
        return self.projected(d, normal) * inverse

    def projected(self, d: Value, normal: Value) -> Value:
        """RMS norm's Jacobian applied to `d`, up to a scale: removes the component of `d` along `normal`."""
        return d - normal * mean(d * normal, self.axes, keepdims=True)


def _along(op: type[AlongAxes], x: Value, axis: Axes, *eps: float) -> Value:
    (x,) = promoted(x, floating=True)
    axes = tuple(sorted(many_axes(op.name, axis, x.ndim)))
    return apply(op(axes, *(real(op.name, "eps", each) for each in eps)), x)


def softmax(x: Value, axis: Axes = -1) -> Value:
    return _along(Softmax, x, axis)


def log_softmax(x: Value, axis: Axes = -1) -> Value:
    return _along(LogSoftmax, x, axis)


def layer_norm(
    x: Value, scale: Operand | None = None, bias: Operand | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Value:
    """(x - mean) / sqrt(variance + eps) * scale + bias, with the biased variance along `axis`."""
    result = _along(LayerNorm, x, axis, eps)
    result = result if scale is None else result * scale
    return result if bias is None else result + bias


def rms_norm(x: Value, scale: Operand | None = None, *, axis: Axes = -1, eps: float = 1e-5) -> Value:
    """x / sqrt(mean(x * x) + eps) * scale."""
    result = _along(RmsNorm, x, axis, eps)
    return result if scale is None else result * scale
