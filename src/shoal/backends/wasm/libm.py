"""A float64 libm in the kernel language, for WebAssembly modules, which have no C library to call.

Each function matches C at the special values, and is within a few ulps elsewhere. A pair such as `high, low`
is a double-double: it stands for their sum, and has about twice the precision.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from shoal.ir import DType
from shoal.kernels.lang.builder import Builder, Function
from shoal.kernels.lang.expr import INDEX, Expr, Term, as_expr, function, select, vmax, vmin
from shoal.kernels.lang.maths import polynomial

F64 = DType.float64

_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_LIMB, _WINDOW, _TABLE_LIMBS = 28, 7, 46
"""The constant 1/(2*pi) is stored as `_TABLE_LIMBS` limbs of `_LIMB` bits. Reducing any one angle needs only
`_WINDOW` consecutive limbs, which its exponent selects."""


def build(name: str) -> Function:
    """Build the named libm function. Its arguments and result are the bits of float64s, passed as int64s."""
    k, emit = Builder(), _FUNCTIONS[name]
    operands = [k.scalar_parameter().bitcast(F64) for _ in range(2 if name in ("pow", "fmod") else 1)]
    k.ret(emit(k, *operands).bitcast(INDEX))
    return k.function


def _exp(high: Expr, low: Term = 0) -> Expr:
    inside = vmin(vmax(high, -746), 710)
    exponent, rest, tail = _exp_range_reduce(inside, select(inside.eq(high), as_expr(low, F64), 0))
    leading, error = _fast_two_sum(as_expr(1, F64), rest)
    # The power of two is applied in two halves, so that the result can be subnormal or infinite.
    return (leading + (error + tail)) * _exp2(exponent >> 1) * _exp2((exponent + 1) >> 1)


def _exp_range_reduce(high: Expr, low: Term) -> tuple[Expr, Expr, Expr]:
    """Return n, a and b such that exp(high + low) = 2**n * (1 + a + b)."""
    whole = function("round", high * math.log2(math.e))
    rest, error = _two_sum(high - whole * _LN2_HIGH, low - whole * _LN2_LOW)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(2, 15)])
    return whole.to(INDEX), rest, error + rest * (error + rest * series)


def _log(x: Expr) -> tuple[Expr, Expr]:
    """The natural logarithm as a double-double, from the series for atanh."""
    tiny = x < 2.0**-1022
    bits = select(tiny, x * 2.0**54, x).bitcast(INDEX)
    exponent = bits - as_expr(math.sqrt(0.5), F64).bitcast(INDEX) >> 52
    f = (bits - (exponent << 52)).bitcast(F64) - 1
    scale = (exponent - select(tiny, 54, 0)).to(F64)
    divisor, divisor_low = _fast_two_sum(as_expr(2, F64), f)
    ratio = f / divisor
    product, product_low = _two_product(ratio, divisor)
    ratio_low = (f - product - product_low - ratio * divisor_low) / divisor
    square = ratio * ratio
    series = polynomial(square, [2 / n for n in range(3, 27, 2)])
    tail = 2 * ratio_low * (1 + square) + ratio * square * series
    leading, error = _two_sum(scale * _LN2_HIGH, 2 * ratio)
    high, low = _fast_two_sum(leading, error + (tail + scale * _LN2_LOW))
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), high, edge), low


def _pow(k: Builder, x: Expr, y: Expr) -> Expr:
    logarithm, logarithm_low = _log(abs(x))
    high, low = _two_product(y, logarithm)
    result = select(abs(x).eq(1) & y.eq(y), 1, _exp(high, low + y * logarithm_low))
    whole, half = function("floor", y).eq(y), y * 0.5
    result = select(whole & function("floor", half).ne(half), _or_sign(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.eq(0) | x.eq(1), 1, result)


def _tanh(k: Builder, x: Expr) -> Expr:
    exponent, rest, tail = _exp_range_reduce(vmin(abs(x), 20) * 2, 0)
    expm1 = (_exp2(exponent) - 1) + _exp2(exponent) * (rest + tail)
    return _or_sign(expm1 / (expm1 + 2), x)


def _erf(k: Builder, x: Expr) -> Expr:
    return select(abs(x) < 0.5, _erf_near_zero(x), _or_sign(1 - _erfc_tail(abs(x)), x))


def _erfc(k: Builder, x: Expr) -> Expr:
    tail = _erfc_tail(abs(x))
    return select(abs(x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def _erf_near_zero(x: Expr) -> Expr:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return x * polynomial(x * x, terms)


def _erfc_tail(x: Expr) -> Expr:
    """erfc(x) for x >= 0.5: the trapezoidal rule with step 1/2 on its integral, plus a pole's residue."""
    x = vmin(x, 28)
    square, square_low = _two_product(x, x)
    terms = [math.exp(-n * n / 4) / (square + n * n / 4) for n in range(13, 0, -1)]
    total = functools.reduce(Expr.__add__, terms) + 0.5 / square
    pole = select(x < 2 * math.pi, 2 / (1 - _exp(x * (4 * math.pi))), 0)
    return x * total / math.pi * _exp(-square, -square_low) + pole


def _sine(k: Builder, x: Expr, quadrant_offset: int) -> Expr:
    """Compute sin(x + quadrant_offset * pi / 2), so that an offset of 1 gives the cosine."""
    quadrant, angle = k.variable(0), k.variable(abs(x))
    with k.when(abs(x) > math.pi / 4):
        for variable, value in zip((quadrant, angle), _quadrant_and_angle(k, abs(x))):
            variable.set(value)
    shifted, a = quadrant.get() + quadrant_offset, angle.get()
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(2, 20)]
    sine = a + a * (a * a) * polynomial(a * a, series[1::2])
    cosine = 1 + a * a * polynomial(a * a, series[::2])
    magnitude = select((shifted & 1).eq(0), sine, cosine)
    result = select((shifted & 2).eq(0), magnitude, -magnitude) + (x - x)
    return result if quadrant_offset else select(x.bitcast(INDEX) < 0, -result, result)


def _quadrant_and_angle(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Payne-Hanek range reduction: split x into a count of quadrants and an angle within pi/4 of zero.

    It multiplies x by only those bits of 1/(2*pi) that affect the fractional part of the product.
    """
    table, mask = k.local_array(INDEX, _TABLE_LIMBS), (1 << _LIMB) - 1
    for index, limb in enumerate(_inverse_two_pi_limbs()):
        k.store(table, index, limb)
    bits = x.bitcast(INDEX)
    mantissa, first = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) + (2 * _LIMB - 1075)
    limbs = [k.load(table, first // _LIMB + n) for n in range(_WINDOW + 1)]
    window = [(a << _LIMB | b) >> (_LIMB - first % _LIMB) & mask for a, b in itertools.pairwise(limbs)]
    digits, carry = list[Expr](), as_expr(0)
    for index in reversed(range(_WINDOW - 1)):
        total = (mantissa & mask) * window[index] + (mantissa >> _LIMB) * window[index + 1] + carry
        digits.insert(0, total & mask)
        carry = total >> _LIMB
    quadrant = digits[0] + (1 << _LIMB - 3) >> _LIMB - 2
    digits[0] = digits[0] - (quadrant << _LIMB - 2)
    parts = [digit.to(F64) * 2.0 ** (-_LIMB * index) for index, digit in enumerate(digits, 1)]
    return quadrant, functools.reduce(Expr.__add__, parts) * math.tau


def _inverse_two_pi_limbs() -> list[int]:
    """The bits of 1/(2*pi), computed by Machin's formula, as limbs that begin with two zeros."""
    bits = _LIMB * (_TABLE_LIMBS - 2)
    one = 1 << bits + 64

    def arccotangent(n: int) -> int:
        return sum((-1) ** (odd // 2) * (one // n**odd // odd) for odd in range(1, bits // 2, 2))

    scaled = (one << bits) // (32 * arccotangent(5) - 8 * arccotangent(239))
    return [scaled >> _LIMB * index & (1 << _LIMB) - 1 for index in reversed(range(_TABLE_LIMBS))]


def _fmod(k: Builder, x: Expr, y: Expr) -> Expr:
    """C's fmod by binary long division, in which every subtraction is exact."""
    with k.when(~((abs(x) < math.inf) & (abs(y) > 0))):
        k.ret(as_expr(math.nan, F64).bitcast(INDEX))
    rest, step = k.variable(abs(x)), k.variable(abs(y))
    with k.when(abs(x) >= abs(y)):
        with k.repeat():
            with k.when(step.get() * 2 > abs(x)):
                k.break_()
            step.set(step.get() * 2)
        with k.repeat():
            rest.set(select(rest.get() >= step.get(), rest.get() - step.get(), rest.get()))
            with k.when(step.get().eq(abs(y))):
                k.break_()
            step.set(step.get() * 0.5)
    return _or_sign(rest.get(), x)


def _exp2(exponent: Expr) -> Expr:
    return (exponent + 1023 << 52).bitcast(F64)


def _or_sign(magnitude: Expr, signed: Expr) -> Expr:
    return (magnitude.bitcast(INDEX) | signed.bitcast(INDEX) & -(2**63)).bitcast(F64)


def _fast_two_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its exact rounding error, provided that `large` has the larger magnitude."""
    total = large + small
    return total, small - (total - large)


def _two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Knuth's TwoSum: the rounded sum of any two numbers, and its exact rounding error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _two_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Dekker's product: the rounded product and its error. A bit mask splits the factors without overflow."""
    a1, b1 = ((x.bitcast(INDEX) & -(1 << 27)).bitcast(F64) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a * b
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": lambda k, x: _exp(x),
    "log": lambda k, x: _log(x)[0],
    "pow": _pow,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "sin": lambda k, x: _sine(k, x, 0),
    "cos": lambda k, x: _sine(k, x, 1),
    "fmod": _fmod,
}
