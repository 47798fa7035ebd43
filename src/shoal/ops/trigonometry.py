"""Inverse trigonometric and hyperbolic functions, built from primitive ops. 16-bit floats are computed in
float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from shoal.ir import DType, Value
from shoal.ops.arithmetic import maximum, minimum
from shoal.ops.elementwise import Elementwise, binary
from shoal.ops.logic import where
from shoal.ops.maths import cos, exp, log, log1p, sin, sqrt, tanh
from shoal.ops.promotion import promoted
from shoal.ops.transform_rules import Partial

_LARGE = 1e9
"""Above this magnitude, x * x + 1 rounds to x * x even in float64."""
_TAN_PI_OVER_8 = math.sqrt(2) - 1


class Arctan2(Elementwise, stored_as="arctan2"):
    """The angle of the point (x, y), from -pi to pi, given y and then x."""

    arity, numpy = 2, np.arctan2

    def decompose(self, y: Value, x: Value) -> Value:
        low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
        slope = where(high == 0, 0, where(low == high, 1, low / high))
        steep = slope > _TAN_PI_OVER_8
        small = where(steep, (slope - 1) / (slope + 1), slope)
        square, terms = small * small, 20 if x.dtype is DType.float64 else 9
        series = square * (1 / (2 * terms + 1))
        for power in range(terms - 1, 0, -1):
            series = square * (1 / (2 * power + 1) - series)
        angle = small - small * series
        angle = where(steep, angle + math.pi / 4, angle)
        angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
        angle = where(_has_minus_sign(x), math.pi - angle, angle)
        return where(_has_minus_sign(y), -angle, angle)

    def partials(self, result: Value, y: Value, x: Value) -> list[Partial]:
        return [lambda d: d * (x / (x * x + y * y)), lambda d: d * (-y / (x * x + y * y))]


def _has_minus_sign(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


arctan2 = binary(Arctan2())


def _in_widened_dtype(steps: Callable[[Value], Value]) -> Callable[[Value], Value]:
    @functools.wraps(steps)
    def function(x: Value) -> Value:
        (x,) = promoted(x, floating=True)
        return steps(x.astype(x.dtype.widened)).astype(x.dtype)

    return function


@_in_widened_dtype
def arctan(x: Value) -> Value:
    return arctan2(x, 1)


@_in_widened_dtype
def arcsin(x: Value) -> Value:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


@_in_widened_dtype
def arccos(x: Value) -> Value:
    return arctan2(sqrt((1 - x) * (1 + x)), x)


@_in_widened_dtype
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@_in_widened_dtype
def expm1(x: Value) -> Value:
    """exp(x) - 1, in a form that does not cancel near zero."""
    return where(abs(x) < 2.0**-60, x, tanh(x * 0.5) * (exp(x) + 1))


@_in_widened_dtype
def cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / root / root


@_in_widened_dtype
def sinh(x: Value) -> Value:
    return tanh(x) * cosh(x)


@_in_widened_dtype
def arcsinh(x: Value) -> Value:
    size = where(x < 0, -x, x)
    near = log1p(size + size * size / (1 + sqrt(size * size + 1)))
    result = where(size > _LARGE, log(maximum(size, 1)) + math.log(2), near)
    return where(x < 0, -result, result)


@_in_widened_dtype
def arccosh(x: Value) -> Value:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@_in_widened_dtype
def arctanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5
