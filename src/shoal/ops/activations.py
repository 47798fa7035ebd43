"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from shoal.ir import Array, Sample, Value
from shoal.ir.dtypes import NUMBERS
from shoal.ops.arithmetic import clip, maximum
from shoal.ops.elementwise import Elementwise, unary
from shoal.ops.logic import where
from shoal.ops.maths import Erf, erf, exp, log1p
from shoal.ops.promotion import argument_error
from shoal.ops.transform_rules import Partial

GELU_TANH_SCALE = math.sqrt(2 / math.pi)
GELU_TANH_CUBIC = 0.044715
_TANH_CUBIC = GELU_TANH_SCALE * GELU_TANH_CUBIC
_GELU_SATURATION = 40.0


class Relu(Elementwise, stored_as="relu"):
    dtypes = NUMBERS

    def reference(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def decompose(self, x: Value) -> Value:
        return maximum(x, 0)

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: where(result <= 0, 0, d)]


class Sigmoid(Elementwise, stored_as="sigmoid"):
    def reference(self, x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    def decompose(self, x: Value) -> Value:
        return 1 / (1 + exp(-x))

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * (result * (1 - result))]


class Softplus(Elementwise, stored_as="softplus"):
    """log(1 + exp(x)), without overflow."""

    def reference(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def decompose(self, x: Value) -> Value:
        return maximum(x, 0) + log1p(exp(-abs(x)))

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * sigmoid(x)]


@dataclass(frozen=True)
class Gelu(Elementwise, stored_as="gelu"):
    tanh_form: bool = False

    samples = (Sample(lambda x: [gelu(x), gelu(x, approximate="tanh")], [(3, 19)]),)

    def reference(self, x: Array) -> Array:
        if self.tanh_form:
            step = np.tanh(GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * x**3))
        else:
            step = Erf().reference(x / math.sqrt(2))
        return np.asarray(0.5 * x * (1 + step))

    def decompose(self, x: Value) -> Value:
        if self.tanh_form:
            return x * _tanh_form_cdf(x)
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))

    def partials(self, result: Value, x: Value) -> list[Partial]:
        # For large |x| GELU's slope is exactly 0 or 1. Without clipping x, the formula could give inf * 0.
        near = clip(x, -_GELU_SATURATION, _GELU_SATURATION)
        if self.tanh_form:
            step = _tanh_form_cdf(x)
            density = step * (1 - step) * (2 * GELU_TANH_SCALE + 6 * _TANH_CUBIC * (near * near))
        else:
            step = 0.5 + 0.5 * erf(near * math.sqrt(0.5))
            density = exp(-0.5 * (near * near)) * (1 / math.sqrt(2 * math.pi))
        return [lambda d: d * (step + near * density)]


def _tanh_form_cdf(x: Value) -> Value:
    """The tanh GELU's factor (1 + tanh(u)) / 2, computed as sigmoid(2u), which is cheaper and does not
    cancel."""
    return sigmoid(x * (2 * GELU_TANH_SCALE + 2 * _TANH_CUBIC * (x * x)))


relu = unary(Relu())
sigmoid = unary(Sigmoid())
softplus = unary(Softplus())


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def gelu(x: Value, approximate: str = "none") -> Value:
    """GELU in its exact form, with erf, or with `approximate="tanh"` in its tanh form."""
    if approximate not in ("none", "tanh"):
        raise argument_error("gelu", f"approximate must be 'none' or 'tanh', and it is {approximate!r}")
    return Gelu(approximate == "tanh")(x)
