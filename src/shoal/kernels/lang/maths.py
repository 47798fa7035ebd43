"""Vectorised float32 maths functions (exp, log, tanh and others), written without branches.

The polynomial coefficients are weighted minimax fits, lowest power first, each rounded to float32 before the
rest were refitted. `tests/kernels/test_maths.py` checks each function's error bound in ULPs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shoal.ir import DType
from shoal.kernels.lang.expr import Expr, Term, as_expr, fma, fp_fence, function, select, vmax, vmin

F32, F64, I32, I64 = DType.float32, DType.float64, DType.int32, DType.int64

_LOG2_E = math.log2(math.e)
# The high part of ln 2 has so few bits that its product with any float32 exponent is exact (Cody-Waite).
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this constant rounds a float32 to an integer n, and leaves 2**n's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127

_EXP = (1, 1, 0.49999994, 0.16666521, 0.04166827, 0.008368681, 0.0013820464)
_EXP2 = (1, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)
_LOG = (0.3333333, -0.2500082, 0.20001242, -0.16623409, 0.1420158, -0.1315961, 0.12762217, -0.07636439)
_TANH = (-0.3333328, 0.13331406, -0.053736515, 0.020628165, -0.0056922906)
SINE = (-0.1666666, 0.008333069, -0.00019809778, 2.6061032e-06)
_ERF = (0.12837915, -0.3761248, 0.1128162, -0.026758704, 0.0049809534, -0.0005926703)
_LOG2_ERFC = (0, -1.6280937, -0.9171757, -0.15182401, 0.032999817, -0.00463093, 0.00030783613)
_LOG2_NORMAL_TAIL = (
    *(-1, -1.1511112, -0.4591414, -0.052732013, 0.0074370303),
    *(-0.00043721034, -6.006962e-05, 1.32019095e-05, -7.274634e-07),
)
# The first 196 fractional bits of 1/pi, for the range reduction of sin and cos.
INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F
_INVERSE_PI_PIECES = [(INVERSE_PI >> (196 - end) & (2**28 - 1)) * 2.0**-end for end in range(28, 197, 28)]


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The coefficients come lowest power first."""
    result = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _even_odd_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial's even and odd powers as two independent FMA chains, which halves the latency."""
    square = x * x
    odd, even = polynomial(square, coefficients[1::2]), polynomial(square, coefficients[2::2])
    return fma(fma(even, x, odd), x, coefficients[0])


def exp(x: Expr) -> Expr:
    x = vmin(vmax(x, -104), 89)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    first, second = exp2_factors(rounded.bitcast(I32) - _bits(_ROUNDER))
    return _exp_of_remainder(x, rounded) * first * second


def exp2_factors(exponent: Expr) -> list[Expr]:
    """Split 2**exponent into two float32 factors. Multiplying by each in turn can reach subnormal results and
    infinity, which a single exponent field cannot."""
    return [((half + 127) << 23).bitcast(F32) for half in (exponent >> 1, (exponent + 1) >> 1)]


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for x <= 0, which flushes results below about 2**-126 to zero."""
    x = vmax(x, -88)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    return _exp_of_remainder(x, rounded) * _power_of_two(rounded)


def softmax_weight(x: Expr) -> Expr:
    """A fast exp for x <= 0, with an absolute error within 2**-23. That is enough for a softmax, whose
    largest term is exp(0) = 1."""
    return _exp2(vmax(x * _LOG2_E, -127))


def log(x: Expr) -> Expr:
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).bitcast(I32)
    exponent = bits - _bits(math.sqrt(0.5)) >> 23
    f = fp_fence((bits - (exponent << 23)).bitcast(F32) - 1)
    scale = exponent.to(F32) - select(tiny, as_expr(23, F32), 0)
    small = fma(f * f, fma(f, polynomial(f, _LOG), -0.5), scale * _LN2_LOW)
    return _with_log_special_cases(x, fma(scale, _LN2_HIGH, small + f))


def tanh(x: Expr) -> Expr:
    magnitude, square = abs(x), x * x
    near = fma(magnitude * square, polynomial(square, _TANH), magnitude)
    decay = exp_of_nonpositive(magnitude * -2)
    return copysign(select(magnitude < 0.625, near, 1 - (decay + decay) / (1 + decay)), x)


def erf(x: Expr) -> Expr:
    magnitude = vmin(abs(x), 4)
    near = fma(magnitude, polynomial(magnitude * magnitude, _ERF), magnitude)
    return copysign(select(magnitude < 0.9375, near, 1 - _exp2(polynomial(magnitude, _LOG2_ERFC))), x)


def gelu(x: Expr) -> Expr:
    """Exact GELU: x times the normal CDF. Computing the CDF's tail directly avoids cancellation in 1
    + erf."""
    tail = _exp2(vmax(_even_odd_polynomial(vmin(abs(x), 16), _LOG2_NORMAL_TAIL), -127))
    return x * select(x < 0, tail, 1 - tail)


def sin(x: Expr) -> Expr:
    return select(abs(x) < 2.0**-13, x, _shifted_sine(x, 0))


def cos(x: Expr) -> Expr:
    return _shifted_sine(x, 0.5)


def power(x: Expr, y: Expr) -> Expr:
    """Compute `x ** y` as C's powf does. The logarithm needs more bits than float32 has, so it
    uses float64."""
    return with_pow_special_cases(_exp64(y.to(F64) * _log64(abs(x).to(F64))).to(F32), x, y)


def with_pow_special_cases(magnitude: Expr, x: Expr, y: Expr) -> Expr:
    """Given `|x| ** y`, return `x ** y` with the sign and all the special cases of C's powf."""
    result = select(abs(x).eq(1) & y.eq(y), 1, magnitude)
    integer, half = function("floor", y).eq(y), y * 0.5
    result = select(integer & function("floor", half).ne(half), copysign(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~integer, math.nan, result)
    return select(y.eq(0) | x.eq(1), 1, result)


def _bits(number: Term) -> Expr:
    return as_expr(number, F32).bitcast(I32)


def copysign(magnitude: Expr, signed: Expr) -> Expr:
    """Give `magnitude`, which must be non-negative, the sign bit of `signed`."""
    return (magnitude.bitcast(I32) | signed.bitcast(I32) & -(2**31)).bitcast(F32)


def _power_of_two(rounded: Expr) -> Expr:
    return (rounded.bitcast(I32) << 23).bitcast(F32)


def _nearest_integer(rounded: Expr) -> Expr:
    return fp_fence(fp_fence(rounded) - _ROUNDER)


def _exp_of_remainder(x: Expr, rounded: Expr) -> Expr:
    """Compute `exp(x - n * ln 2)`, where n is the integer nearest to `x / ln 2` and `rounded` encodes it."""
    n = _nearest_integer(rounded)
    return polynomial(fma(n, -_LN2_LOW, fp_fence(fma(n, -_LN2_HIGH, x))), _EXP)


def _exp2(x: Expr) -> Expr:
    """Compute 2**x for x from -127 to 127. The result for -127 is 0."""
    rounded = x + _ROUNDER
    return polynomial(x - _nearest_integer(rounded), _EXP2) * _power_of_two(rounded)


def _with_log_special_cases(x: Expr, ordinary: Expr) -> Expr:
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), ordinary, edge)


def _log64(x: Expr) -> Expr:
    """A float64 natural logarithm with an error of about 1e-13, for arguments that were widened
    from float32."""
    bits = x.bitcast(I64)
    exponent = bits - as_expr(math.sqrt(0.5), F64).bitcast(I64) >> 52
    mantissa = (bits - (exponent << 52)).bitcast(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 17, 2)])
    return _with_log_special_cases(x, fma(exponent.to(I32).to(F64), math.log(2), series))


def _exp64(x: Expr) -> Expr:
    """A float64 exp with a relative error of about 1e-11, for results within the range of float32."""
    x, rounder = vmin(vmax(x, -200), 200), 1.5 * 2**52 + 1023
    rounded = fma(x, _LOG2_E, rounder)
    series = polynomial(fma(rounded - rounder, -math.log(2), x), [1 / math.factorial(n) for n in range(10)])
    return series * (rounded.bitcast(I64) << 52).bitcast(F64)


def _shifted_sine(x: Expr, phase: float) -> Expr:
    """Compute `sin(x + phase * pi)` for any float32 x, with a range reduction in the manner of Payne-Hanek.

    The product of x and each 28-bit piece of 1/pi is exact in float64, and so is dropping its whole periods.
    """
    wide, fraction, odd = x.to(F64), as_expr(phase, F64), as_expr(False, DType.bool)
    for piece in _INVERSE_PI_PIECES:
        part = wide * piece
        fraction = fraction + fma(function("round", part * 0.5), -2, part)
        nearest = function("round", fraction)
        fraction, odd = fraction - nearest, odd ^ (nearest * 0.5).ne(function("round", nearest * 0.5))
    angle = fraction * math.pi
    result = fma(angle * angle * angle, polynomial(angle * angle, SINE), angle).to(F32)
    return select(odd, -result, result)
