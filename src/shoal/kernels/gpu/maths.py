"""GPU versions of the float32 maths functions that the CPU computes in float64. GPUs either lack float64 or
run it slowly."""

from __future__ import annotations

import math
from collections.abc import Callable

from shoal.ir import DType
from shoal.kernels.lang import elementwise, maths
from shoal.kernels.lang.expr import Expr, as_expr, fma, fp_fence, function, select, vmax, vmin

F32, I32, I64, U64 = DType.float32, DType.int32, DType.int64, DType.uint64
_LN2 = math.log(2)
_REMAINDER_BITS = 40
"""How many bits each step of fmod's long division shifts by: the most that keep a 24-bit mantissa
in 64 bits."""


def sin(x: Expr) -> Expr:
    return _flip_sign_by(select(abs(x) < 1.5, _small_sine(abs(x)), _shifted_sine(x, 0)), x)


def cos(x: Expr) -> Expr:
    return _shifted_sine(x, 1 << 62)


def power(x: Expr, y: Expr) -> Expr:
    """Compute `x ** y` without float64. With |x| = m * 2**e, the product y * e is kept exact, and the error
    grows by about |y| / 2 ULP."""
    magnitude = abs(x)
    exponent = magnitude.bitcast(I32) - as_expr(math.sqrt(0.5), F32).bitcast(I32) >> 23
    rest = fp_fence(y * maths.log((magnitude.bitcast(I32) - (exponent << 23)).bitcast(F32)))
    high = (y.bitcast(I32) & -(1 << 12)).bitcast(F32)
    scaled = fp_fence(high * exponent.to(F32))
    integer = function("round", fma(rest, 1 / _LN2, scaled))
    fraction = fma(fp_fence(y - high), exponent.to(F32), fp_fence(scaled - integer))
    ordinary = (magnitude >= 2.0**-126) & (magnitude < math.inf) & (abs(integer) < 200)
    exact = _ldexp(maths.exp(fma(fraction, _LN2, rest)), select(ordinary, integer, 0).to(I32))
    return maths.with_pow_special_cases(select(ordinary, exact, maths.exp(y * maths.log(magnitude))), x, y)


def fmod(x: Expr, y: Expr) -> Expr:
    """Compute C's fmod exactly, by integer long division of the mantissas."""
    (remainder, high), (divisor, low) = _mantissa_and_exponent(x), _mantissa_and_exponent(y)
    gap = vmax(high - low, 0)
    for _ in range(0, 254, _REMAINDER_BITS):
        step = vmin(gap, _REMAINDER_BITS)
        remainder, gap = function("rem", remainder << step.to(U64), vmax(divisor, 1)), gap - step
    result = select(abs(x) < abs(y), x, maths.copysign(_ldexp(remainder.to(F32), low), x))
    return select((abs(x) < math.inf) & divisor.ne(0) & y.eq(y), result, math.nan)


def _mantissa_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Split a float32 into integers m and e such that |x| = m * 2**e."""
    bits = x.bitcast(I32)
    biased, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    return select(biased > 0, fraction | 1 << 23, fraction).to(U64), vmax(biased, 1) - 150


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    first, second = maths.exp2_factors(exponent)
    return fp_fence(x * first) * second


def _flip_sign_by(x: Expr, signed: Expr) -> Expr:
    return (x.bitcast(I32) ^ signed.bitcast(I32) & -(2**31)).bitcast(F32)


def _small_sine(angle: Expr) -> Expr:
    return fma(angle * angle * angle, maths.polynomial(angle * angle, maths.SINE), angle)


def _shifted_sine(x: Expr, phase: int) -> Expr:
    """Compute `sin(|x| + phase * pi / 2**63)`, with a Payne-Hanek range reduction in integers. The angle is a
    64-bit fraction of a full period, so whole periods overflow and drop out."""
    mantissa, exponent = _mantissa_and_exponent(x)
    # Only 64 bits of 1/pi affect the reduced angle: those that end at fractional bit `exponent + 63`.
    end = vmax(exponent + 63, 0)
    words = [as_expr(maths.INVERSE_PI >> (196 - 64 * n) & (2**64 - 1), U64) for n in range(4)]
    upper, lower = (select(end < 64, a, select(end < 128, b, c)) for a, b, c in (words[:3], words[1:]))
    shift = (end & 63).to(U64)
    angle = mantissa * (upper << shift | lower >> 1 >> (63 - shift)) + phase
    magnitude = _small_sine(abs((angle << 1).to(I64).to(F32)) * (math.pi * 2.0**-64))
    return select(abs(x) < math.inf, select(angle.to(I64) < 0, -magnitude, magnitude), math.nan)


def _for_float32(name: str, implementation: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *xs: (implementation if xs[0].dtype is F32 else elementwise.PRIMITIVES[name])(*xs)


PRIMITIVES = elementwise.PRIMITIVES | {
    each.__name__: _for_float32(each.__name__, each) for each in (sin, cos, power, fmod)
}
