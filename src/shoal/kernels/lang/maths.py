"""float32 functions, as branch-free arithmetic on vectors.

The coefficients are weighted minimax fits, lowest power first, each rounded to float32 before the rest were
fitted again. `tests/kernels/test_maths.py` holds every function to its error in units of the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shoal.ir import DType
from shoal.kernels.lang.expr import Expr, Term, as_expr, fma, function, larger, select, settled, smaller

F32, F64, I32, I64 = DType.float32, DType.float64, DType.int32, DType.int64

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves a biased exponent in the low bits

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
INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F  # the first 196 bits after the point
_INVERSE_PI_PIECES = [(INVERSE_PI >> (196 - end) & (2**28 - 1)) * 2.0**-end for end in range(28, 197, 28)]


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _split_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The even and the odd powers side by side, which halves the wait for a long polynomial."""
    square = x * x
    odd, even = polynomial(square, coefficients[1::2]), polynomial(square, coefficients[2::2])
    return fma(fma(even, x, odd), x, coefficients[0])


def exp(x: Expr) -> Expr:
    x = smaller(larger(x, -104), 89)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    # Scaling in two halves reaches the subnormal numbers and infinity.
    exponent = rounded.bits_as(I32) - _bits(_ROUNDER)
    first, second = (((half + 127) << 23).bits_as(F32) for half in (exponent >> 1, (exponent + 1) >> 1))
    return _exp_of_rest(x, rounded) * first * second


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for x <= 0, which gives 0 below about 2**-126."""
    x = larger(x, -88)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    return _exp_of_rest(x, rounded) * _power_of_two(rounded)


def softmax_weight(x: Expr) -> Expr:
    """exp for x <= 0, to within 2**-23 absolutely, which is all that matters beside a weight of 1."""
    return _exp2(larger(x * _LOG2_E, -127))


def log(x: Expr) -> Expr:
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).bits_as(I32)
    exponent = bits - _bits(math.sqrt(0.5)) >> 23
    f = settled((bits - (exponent << 23)).bits_as(F32) - 1)
    scale = exponent.to(F32) - select(tiny, as_expr(23, F32), 0)
    small = fma(f * f, fma(f, polynomial(f, _LOG), -0.5), scale * _LN2_LOW)
    return _with_log_limits(x, fma(scale, _LN2_HIGH, small + f))


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = fma(size * square, polynomial(square, _TANH), size)
    decay = exp_of_nonpositive(size * -2)
    return with_sign(select(size < 0.625, near, 1 - (decay + decay) / (1 + decay)), x)


def erf(x: Expr) -> Expr:
    size = smaller(abs(x), 4)
    near = fma(size, polynomial(size * size, _ERF), size)
    return with_sign(select(size < 0.9375, near, 1 - _exp2(polynomial(size, _LOG2_ERFC))), x)


def gelu(x: Expr) -> Expr:
    """x times the normal distribution. Working from its tail avoids the cancellation in 1 + erf."""
    tail = _exp2(larger(_split_polynomial(smaller(abs(x), 16), _LOG2_NORMAL_TAIL), -127))
    return x * select(x < 0, tail, 1 - tail)


def sin(x: Expr) -> Expr:
    return select(abs(x) < 2.0**-13, x, _sine_of_half_turns(x, 0))


def cos(x: Expr) -> Expr:
    return _sine_of_half_turns(x, 0.5)


def power(x: Expr, y: Expr) -> Expr:
    """C's powf. The logarithm needs more bits than float32 has, so the work is in float64."""
    return with_sign_of_power(_exp64(y.to(F64) * _log64(abs(x).to(F64))).to(F32), x, y)


def with_sign_of_power(magnitude: Expr, x: Expr, y: Expr) -> Expr:
    """x ** y with all of C's special cases, given |x| ** y."""
    result = select(abs(x).eq(1) & y.eq(y), 1, magnitude)
    whole, half = function("floor", y).eq(y), y * 0.5
    result = select(whole & function("floor", half).ne(half), with_sign(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.eq(0) | x.eq(1), 1, result)


def _bits(number: Term) -> Expr:
    return as_expr(number, F32).bits_as(I32)


def with_sign(size: Expr, signed: Expr) -> Expr:
    return (size.bits_as(I32) | signed.bits_as(I32) & -(2**31)).bits_as(F32)


def _power_of_two(rounded: Expr) -> Expr:
    return (rounded.bits_as(I32) << 23).bits_as(F32)


def _whole(rounded: Expr) -> Expr:
    return settled(settled(rounded) - _ROUNDER)


def _exp_of_rest(x: Expr, rounded: Expr) -> Expr:
    whole = _whole(rounded)
    return polynomial(fma(whole, -_LN2_LOW, settled(fma(whole, -_LN2_HIGH, x))), _EXP)


def _exp2(x: Expr) -> Expr:
    """For x from -127, which gives 0, to 127."""
    rounded = x + _ROUNDER
    return polynomial(x - _whole(rounded), _EXP2) * _power_of_two(rounded)


def _with_log_limits(x: Expr, ordinary: Expr) -> Expr:
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), ordinary, edge)


def _log64(x: Expr) -> Expr:
    """Good to about 1e-13, for numbers that were float32."""
    bits = x.bits_as(I64)
    exponent = bits - as_expr(math.sqrt(0.5), F64).bits_as(I64) >> 52
    mantissa = (bits - (exponent << 52)).bits_as(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 17, 2)])
    return _with_log_limits(x, fma(exponent.to(I32).to(F64), math.log(2), series))


def _exp64(x: Expr) -> Expr:
    """Good to about 1e-11, over the range of float32."""
    x, rounder = smaller(larger(x, -200), 200), 1.5 * 2**52 + 1023
    rounded = fma(x, _LOG2_E, rounder)
    series = polynomial(fma(rounded - rounder, -math.log(2), x), [1 / math.factorial(n) for n in range(10)])
    return series * (rounded.bits_as(I64) << 52).bits_as(F64)


def _sine_of_half_turns(x: Expr, start: float) -> Expr:
    """sin(x + start * pi) for any x. Each 28-bit piece of 1/pi times x is exact in float64, and so is
    dropping the whole turns from it."""
    wide, turns, odd = x.to(F64), as_expr(start, F64), as_expr(False, DType.bool)
    for piece in _INVERSE_PI_PIECES:
        part = wide * piece
        turns = turns + fma(function("round", part * 0.5), -2, part)
        whole = function("round", turns)
        turns, odd = turns - whole, odd ^ (whole * 0.5).ne(function("round", whole * 0.5))
    angle = turns * math.pi
    result = fma(angle * angle * angle, polynomial(angle * angle, SINE), angle).to(F32)
    return select(odd, -result, result)
