"""Elementwise math functions of floats: exp, log, sqrt, erf, sin, cos and rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from shoal.ir import Value
from shoal.ops.elementwise import Elementwise, unary
from shoal.ops.logic import where
from shoal.ops.promotion import as_value
from shoal.ops.transform_rules import Partial

_POSITIVE = (0.1, 9.0)


class Sqrt(Elementwise, stored_as="sqrt"):
    numpy, domain = np.sqrt, _POSITIVE

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * (0.5 / result)]


class Exp(Elementwise, stored_as="exp"):
    numpy = np.exp

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * result]


class Log(Elementwise, stored_as="log"):
    numpy, domain = np.log, _POSITIVE

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d / x]


class Tanh(Elementwise, stored_as="tanh"):
    numpy = np.tanh

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * ((1 - result) * (1 + result))]


class Erf(Elementwise, stored_as="erf"):
    numpy = np.vectorize(math.erf, otypes=[np.float64])

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * (2 / math.sqrt(math.pi) * exp(-(x * x)))]


class Sin(Elementwise, stored_as="sin"):
    numpy = np.sin

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * cos(x)]


class Cos(Elementwise, stored_as="cos"):
    numpy = np.cos

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * -sin(x)]


class Floor(Elementwise, stored_as="floor"):
    numpy, flat = np.floor, True


class Ceil(Elementwise, stored_as="ceil"):
    numpy, flat = np.ceil, True


class Round(Elementwise, stored_as="round"):
    """The nearest whole number, with ties going to the even one."""

    numpy, flat = np.rint, True


class Log1p(Elementwise, stored_as="log1p"):
    """log(1 + x), accurate near zero."""

    numpy, domain = np.log1p, (-0.9, 3.0)

    def decompose(self, x: Value) -> Value:
        rounded = 1 + x
        tiny = rounded == 1
        # Multiplying by x / ((1 + x) - 1) corrects for the rounding error of 1 + x.
        ratio = where(tiny | (x == math.inf), 1, x / where(tiny, 1, rounded - 1))
        return where(tiny, x, log(rounded) * ratio)

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d / (1 + x)]


sqrt = unary(Sqrt())


def _rounding(op: Elementwise) -> Callable[[Value], Value]:
    """Wraps a rounding op so that it returns integers unchanged: a cast to float would lose their low
    bits."""

    @functools.wraps(unary(op))
    def function(x: Value) -> Value:
        x = as_value(x)
        return op(x) if x.dtype.kind == "f" else x

    return function


exp = unary(Exp())
log = unary(Log())
tanh = unary(Tanh())
erf = unary(Erf())
sin = unary(Sin())
cos = unary(Cos())
floor = _rounding(Floor())
ceil = _rounding(Ceil())
round = _rounding(Round())
log1p = unary(Log1p())


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)
