"""The float32 functions that a CPU works out in float64, which GPUs either lack or are slow at."""

from __future__ import annotations

import math
from collections.abc import Callable

from shoal.ir import DType
from shoal.kernels.lang import elementwise, maths
from shoal.kernels.lang.expr import Expr, as_expr, fma, function, larger, select, settled, smaller

F32, I32, I64, U64 = DType.float32, DType.int32, DType.int64, DType.uint64
_LN2 = math.log(2)
_REMAINDER_BITS = 40
"""What a 24-bit number can be shifted by within 64 bits."""


def sin(x: Expr) -> Expr:
    return _times_sign(select(abs(x) < 1.5, _small_sine(abs(x)), _sine_of_half_turns(x, 0)), x)


def cos(x: Expr) -> Expr:
    return _sine_of_half_turns(x, 1 << 62)


def power(x: Expr, y: Expr) -> Expr:
    """With |x| = m * 2**e, the product y * e is kept exact. The error grows by about |y| / 2 ULP."""
    size = abs(x)
    exponent = size.bits_as(I32) - as_expr(math.sqrt(0.5), F32).bits_as(I32) >> 23
    rest = settled(y * maths.log((size.bits_as(I32) - (exponent << 23)).bits_as(F32)))
    high = (y.bits_as(I32) & -(1 << 12)).bits_as(F32)
    scaled = settled(high * exponent.to(F32))
    whole = function("round", fma(rest, 1 / _LN2, scaled))
    fraction = fma(settled(y - high), exponent.to(F32), settled(scaled - whole))
    ordinary = (size >= 2.0**-126) & (size < math.inf) & (abs(whole) < 200)
    exact = _scaled(maths.exp(fma(fraction, _LN2, rest)), select(ordinary, whole, 0).to(I32))
    return maths.with_sign_of_power(select(ordinary, exact, maths.exp(y * maths.log(size))), x, y)


def fmod(x: Expr, y: Expr) -> Expr:
    """Exact, by long division of the mantissas."""
    (remainder, high), (divisor, low) = _parts(x), _parts(y)
    gap = larger(high - low, 0)
    for _ in range(0, 254, _REMAINDER_BITS):
        step = smaller(gap, _REMAINDER_BITS)
        remainder, gap = function("rem", remainder << step.to(U64), larger(divisor, 1)), gap - step
    result = select(abs(x) < abs(y), x, maths.with_sign(_scaled(remainder.to(F32), low), x))
    return select((abs(x) < math.inf) & divisor.ne(0) & y.eq(y), result, math.nan)


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """Whole numbers m and e, with |x| = m * 2**e."""
    bits = x.bits_as(I32)
    biased, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    return select(biased > 0, fraction | 1 << 23, fraction).to(U64), larger(biased, 1) - 150


def _scaled(x: Expr, exponent: Expr) -> Expr:
    first, second = (((half + 127) << 23).bits_as(F32) for half in (exponent >> 1, (exponent + 1) >> 1))
    return settled(x * first) * second


def _times_sign(x: Expr, signed: Expr) -> Expr:
    return (x.bits_as(I32) ^ signed.bits_as(I32) & -(2**31)).bits_as(F32)


def _small_sine(angle: Expr) -> Expr:
    return fma(angle * angle * angle, maths.polynomial(angle * angle, maths.SINE), angle)


def _sine_of_half_turns(x: Expr, start: int) -> Expr:
    """sin(|x| + start * pi / 2**63). The angle is a 64-bit fraction of a turn, so whole turns overflow."""
    mantissa, exponent = _parts(x)
    # The window is the 64 bits of 1/pi that end at bit `exponent + 63` after the point.
    end = larger(exponent + 63, 0)
    words = [as_expr(maths.INVERSE_PI >> (196 - 64 * n) & (2**64 - 1), U64) for n in range(4)]
    upper, lower = (select(end < 64, a, select(end < 128, b, c)) for a, b, c in (words[:3], words[1:]))
    shift = (end & 63).to(U64)
    turns = mantissa * (upper << shift | lower >> 1 >> (63 - shift)) + start
    size = _small_sine(abs((turns << 1).to(I64).to(F32)) * (math.pi * 2.0**-64))
    return select(abs(x) < math.inf, select(turns.to(I64) < 0, -size, size), math.nan)


def _for_float32(name: str, narrow: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *xs: (narrow if xs[0].dtype is F32 else elementwise.PRIMITIVES[name])(*xs)


PRIMITIVES = elementwise.PRIMITIVES | {
    each.__name__: _for_float32(each.__name__, each) for each in (sin, cos, power, fmod)
}
