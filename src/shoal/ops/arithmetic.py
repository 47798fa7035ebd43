"""Elementwise arithmetic. Integers wrap, and an integer divided by zero gives 0."""

from __future__ import annotations

import numpy as np

from shoal.ir import Array, Sample, Value
from shoal.ir.dtypes import ALL, FLOATS, INTEGERS, NUMBERS
from shoal.ops.creation import scalar_of
from shoal.ops.elementwise import Elementwise, binary, unary
from shoal.ops.logic import where
from shoal.ops.maths import floor, log, round, sqrt
from shoal.ops.promotion import Operand, as_value
from shoal.ops.transform_rules import Partial
from shoal.ops.views import broadcast_together, zeros_like

_MAX_UNROLLED_POWER = 4


class Add(Elementwise, stored_as="add"):
    arity, dtypes, numpy = 2, ALL, np.add

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: d, lambda d: d]


class Subtract(Elementwise, stored_as="subtract"):
    arity, dtypes, numpy = 2, NUMBERS, np.subtract

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: d, lambda d: -d]


class Multiply(Elementwise, stored_as="multiply"):
    arity, dtypes, numpy = 2, ALL, np.multiply

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: d * y, lambda d: d * x]


class Divide(Elementwise, stored_as="divide"):
    arity, numpy, domain = 2, np.divide, (0.5, 3.0)

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: d / y, lambda d: -(d / y) * result]


class Negative(Elementwise, stored_as="negative"):
    dtypes, numpy = NUMBERS, np.negative

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: -d]


class Abs(Elementwise, stored_as="abs"):
    dtypes, numpy = NUMBERS, np.abs

    def partials(self, result: Value, x: Value) -> list[Partial]:
        return [lambda d: d * sign(x)]


class Maximum(Elementwise, stored_as="maximum"):
    """The larger operand, or NaN if either is."""

    arity, dtypes, numpy = 2, ALL, np.maximum

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: _split_ties(d, y, x), lambda d: _split_ties(d, x, y)]


class Minimum(Elementwise, stored_as="minimum"):
    """The smaller operand, or NaN if either is."""

    arity, dtypes, numpy = 2, ALL, np.minimum

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: _split_ties(d, x, y), lambda d: _split_ties(d, y, x)]


class TruncateDivide(Elementwise, stored_as="truncate_divide"):
    """Integer division that rounds toward zero, as in C and ONNX."""

    arity, dtypes, domain = 2, INTEGERS, (-9.0, 9.0)

    def reference(self, x: Array, y: Array) -> Array:
        result: Array = (x - np.fmod(x, y)) // y
        return result


class Fmod(Elementwise, stored_as="fmod"):
    """The remainder that has the dividend's sign."""

    arity, dtypes, numpy, domain = 2, NUMBERS, np.fmod, (-9.0, 9.0)

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return [lambda d: d, lambda d: d * round((result - x) / y)]


class Remainder(Elementwise, stored_as="remainder"):
    """The remainder that has the divisor's sign, as with Python's `%`."""

    arity, dtypes, numpy, domain = 2, NUMBERS, np.remainder, (-9.0, 9.0)

    def decompose(self, x: Value, y: Value) -> Value:
        rest = fmod(x, y)
        return where(_overshoots(rest, y), rest + y, rest)

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        return Fmod().partials(result, x, y)


class FloorDivide(Elementwise, stored_as="floor_divide"):
    """Division that rounds down, as with Python's `//`."""

    arity, dtypes, numpy, domain = 2, NUMBERS, np.floor_divide, (-9.0, 9.0)
    flat = True

    def decompose(self, x: Value, y: Value) -> Value:
        rest = fmod(x, y)
        if x.dtype.kind != "f":
            return truncate_divide(x, y) - _overshoots(rest, y)
        return where(y == 0, x / y, floor((x - rest) / y + 0.5) - _overshoots(rest, y))


class Power(Elementwise, stored_as="power"):
    """x to the power y. For integers a negative power truncates toward zero."""

    arity, dtypes = 2, NUMBERS
    samples = (
        Sample(lambda x, y: x**y, [(3, 19), (19,)], FLOATS, 0.25, 3.0),
        Sample(lambda x, y: x**y, [(3, 19), (19,)], INTEGERS, -4.0, 9.0),
        Sample(lambda x: [x**2, x**3, x**0, x**1, x**4], [(3, 19)], NUMBERS),
        Sample(lambda x: [x**-1, x**0.5, x**-2], [(3, 19)], FLOATS, 0.25, 3.0),
    )

    def reference(self, x: Array, y: Array) -> Array:
        result: Array = np.power(x, y) if x.dtype.kind != "i" else np.power(x, np.where(y < 0, y & 1, y))
        return result if x.dtype.kind != "i" else np.where((y < 0) & (np.abs(x) != 1), 0, result)

    def shortcut(self, x: Value, y: Value) -> Value | None:
        """Strength reduction: cheaper ops for a constant exponent such as 2 or 0.5, or None for other
        exponents."""
        exponent = scalar_of(y)
        if exponent == 0.5:
            result = where(x == -np.inf, np.inf, sqrt(x) + 0)  # adding 0 turns -0.0 into 0.0
        elif exponent == -1 and x.dtype.kind == "f":
            result = 1 / x
        elif exponent is not None and exponent in range(1, _MAX_UNROLLED_POWER + 1):
            result = x
            for _ in range(int(exponent) - 1):
                result = result * x
        else:
            return None
        return broadcast_together(result, y)[0]

    def partials(self, result: Value, x: Value, y: Value) -> list[Partial]:
        def by_base(d: Value) -> Value:
            exponent = scalar_of(y)
            if exponent is None:
                return d * (y * x ** where((x == 0) & (y == 0), 1, y - 1))
            return zeros_like(d) if exponent == 0 else d * (exponent * x ** (exponent - 1))

        return [by_base, lambda d: d * (result * log(where(x == 0, 1, x)))]


class Sign(Elementwise, stored_as="sign"):
    dtypes, numpy, flat = NUMBERS, np.sign, True

    def decompose(self, x: Value) -> Value:
        return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def _split_ties(d: Value, low: Value, high: Value) -> Value:
    """The gradient of maximum or minimum for one operand: `d` where `low < high`, and half of `d` where they
    tie."""
    return where(low < high, d, where(low == high, 0.5 * d, 0))


def _overshoots(rest: Value, divisor: Value) -> Value:
    """True where truncating division gives one more than floor division: the signs of remainder and divisor
    differ."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


add = binary(Add())
subtract = binary(Subtract())
multiply = binary(Multiply())
divide = binary(Divide())
negative = unary(Negative())
abs = unary(Abs())
maximum = binary(Maximum())
minimum = binary(Minimum())
truncate_divide = binary(TruncateDivide())
fmod = binary(Fmod())
remainder = binary(Remainder())
floor_divide = binary(FloorDivide())
power = binary(Power())
sign = unary(Sign())


def square(x: Value) -> Value:
    return multiply(x, x)


def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = as_value(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)
