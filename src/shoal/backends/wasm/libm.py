"""The float64 functions for which a processor's kernels call the C library, in the kernel language.

Each is exact at the special values of C, and within a few units of the last place elsewhere. A pair such as
`high, low` stands for their sum, and has about twice the bits.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable

from shoal.ir import DType
from shoal.kernels.lang.builder import Builder, Function
from shoal.kernels.lang.expr import INDEX, Expr, Term, as_expr, function, larger, select, smaller
from shoal.kernels.lang.maths import polynomial

F64 = DType.float64

_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_LIMB, _WINDOW, _LIMBS = 28, 7, 46
"""1/2pi is held in limbs of so many bits. A window of them decides an angle, wherever it lies among all."""


def build(name: str) -> Function:
    """A function that takes and returns the bits of float64s."""
    k, write = Builder(), _FUNCTIONS[name]
    operands = [
        k.scalar_parameter().bits_as(F64) for _ in range(len(inspect.signature(write).parameters) - 1)
    ]
    k.finish(write(k, *operands).bits_as(INDEX))
    return k.function


def _exp(high: Expr, low: Term = 0) -> Expr:
    inside = smaller(larger(high, -746), 710)
    exponent, rest, tail = _reduced(inside, select(inside.eq(high), as_expr(low, F64), 0))
    leading, error = _ordered_sum(as_expr(1, F64), rest)
    # Scaling in two halves reaches the subnormal numbers and infinity.
    return (leading + (error + tail)) * _two_to(exponent >> 1) * _two_to((exponent + 1) >> 1)


def _reduced(high: Expr, low: Term) -> tuple[Expr, Expr, Expr]:
    """n, a and b such that the exponential is 2**n * (1 + a + b)."""
    whole = function("round", high * math.log2(math.e))
    rest, error = _sum(high - whole * _LN2_HIGH, low - whole * _LN2_LOW)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(2, 15)])
    return whole.to(INDEX), rest, error + rest * (error + rest * series)


def _log(x: Expr) -> tuple[Expr, Expr]:
    """As a pair, from the series of atanh."""
    tiny = x < 2.0**-1022
    bits = select(tiny, x * 2.0**54, x).bits_as(INDEX)
    exponent = bits - as_expr(math.sqrt(0.5), F64).bits_as(INDEX) >> 52
    f = (bits - (exponent << 52)).bits_as(F64) - 1
    scale = (exponent - select(tiny, 54, 0)).to(F64)
    divisor, divisor_low = _ordered_sum(as_expr(2, F64), f)
    ratio = f / divisor
    product, product_low = _product(ratio, divisor)
    ratio_low = (f - product - product_low - ratio * divisor_low) / divisor
    square = ratio * ratio
    tail = 2 * ratio_low * (1 + square) + ratio * square * polynomial(
        square, [2 / n for n in range(3, 27, 2)]
    )
    leading, error = _sum(scale * _LN2_HIGH, 2 * ratio)
    high, low = _ordered_sum(leading, error + (tail + scale * _LN2_LOW))
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), high, edge), low


def _pow(k: Builder, x: Expr, y: Expr) -> Expr:
    logarithm, logarithm_low = _log(abs(x))
    high, low = _product(y, logarithm)
    result = select(abs(x).eq(1) & y.eq(y), 1, _exp(high, low + y * logarithm_low))
    whole, half = function("floor", y).eq(y), y * 0.5
    result = select(whole & function("floor", half).ne(half), _with_sign(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.eq(0) | x.eq(1), 1, result)


def _tanh(k: Builder, x: Expr) -> Expr:
    exponent, rest, tail = _reduced(smaller(abs(x), 20) * 2, 0)
    less_one = (_two_to(exponent) - 1) + _two_to(exponent) * (rest + tail)
    return _with_sign(less_one / (less_one + 2), x)


def _erf(k: Builder, x: Expr) -> Expr:
    return select(abs(x) < 0.5, _erf_near_zero(x), _with_sign(1 - _erfc_far_out(abs(x)), x))


def _erfc(k: Builder, x: Expr) -> Expr:
    tail = _erfc_far_out(abs(x))
    return select(abs(x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def _erf_near_zero(x: Expr) -> Expr:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return x * polynomial(x * x, terms)


def _erfc_far_out(x: Expr) -> Expr:
    """The trapezoidal rule on its integral, in steps of a half, and the residue of the integrand's pole."""
    x = smaller(x, 28)
    square, square_low = _product(x, x)
    terms = [math.exp(-n * n / 4) / (square + n * n / 4) for n in range(13, 0, -1)]
    total = functools.reduce(Expr.__add__, terms) + 0.5 / square
    pole = select(x < 2 * math.pi, 2 / (1 - _exp(x * (4 * math.pi))), 0)
    return x * total / math.pi * _exp(-square, -square_low) + pole


def _sine(k: Builder, x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2)."""
    quadrant, angle = k.variable(0), k.variable(abs(x))
    with k.when(abs(x) > math.pi / 4):
        for variable, value in zip((quadrant, angle), _quadrant_and_angle(k, abs(x))):
            variable.set(value)
    turn, a = quadrant.get() + quarter_turns, angle.get()
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(2, 20)]
    sine, cosine = (
        a + a * (a * a) * polynomial(a * a, series[1::2]),
        1 + a * a * polynomial(a * a, series[::2]),
    )
    size = select((turn & 1).eq(0), sine, cosine)
    result = select((turn & 2).eq(0), size, -size) + (x - x)
    return result if quarter_turns else select(x.bits_as(INDEX) < 0, -result, result)


def _quadrant_and_angle(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction: multiply by only those bits of 1/2pi that reach the fraction of a turn."""
    table, mask = k.local_array(INDEX, _LIMBS), (1 << _LIMB) - 1
    for place, limb in enumerate(_turn_limbs()):
        k.store(table, place, limb)
    bits = x.bits_as(INDEX)
    mantissa, first = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) + (2 * _LIMB - 1075)
    limbs = [k.load(table, first // _LIMB + n) for n in range(_WINDOW + 1)]
    window = [(a << _LIMB | b) >> (_LIMB - first % _LIMB) & mask for a, b in itertools.pairwise(limbs)]
    digits, carry = list[Expr](), as_expr(0)
    for place in reversed(range(_WINDOW - 1)):
        total = (mantissa & mask) * window[place] + (mantissa >> _LIMB) * window[place + 1] + carry
        digits.insert(0, total & mask)
        carry = total >> _LIMB
    quadrant = digits[0] + (1 << _LIMB - 3) >> _LIMB - 2
    digits[0] = digits[0] - (quadrant << _LIMB - 2)
    parts = [digit.to(F64) * 2.0 ** (-_LIMB * place) for place, digit in enumerate(digits, 1)]
    return quadrant, functools.reduce(Expr.__add__, parts) * math.tau


def _turn_limbs() -> list[int]:
    """The bits of 1/2pi by Machin's formula, after two limbs of zeros."""
    bits = _LIMB * (_LIMBS - 2)
    one = 1 << bits + 64

    def arccotangent(n: int) -> int:
        return sum((-1) ** (odd // 2) * (one // n**odd // odd) for odd in range(1, bits // 2, 2))

    turns = (one << bits) // (32 * arccotangent(5) - 8 * arccotangent(239))
    return [turns >> _LIMB * place & (1 << _LIMB) - 1 for place in reversed(range(_LIMBS))]


def _fmod(k: Builder, x: Expr, y: Expr) -> Expr:
    """Long division, in which every subtraction is exact."""
    with k.when(~((abs(x) < math.inf) & (abs(y) > 0))):
        k.finish(as_expr(math.nan, F64).bits_as(INDEX))
    rest, step = k.variable(abs(x)), k.variable(abs(y))
    with k.when(abs(x) >= abs(y)):
        with k.repeat():
            with k.when(step.get() * 2 > abs(x)):
                k.leave()
            step.set(step.get() * 2)
        with k.repeat():
            rest.set(select(rest.get() >= step.get(), rest.get() - step.get(), rest.get()))
            with k.when(step.get().eq(abs(y))):
                k.leave()
            step.set(step.get() * 0.5)
    return _with_sign(rest.get(), x)


def _two_to(exponent: Expr) -> Expr:
    return (exponent + 1023 << 52).bits_as(F64)


def _with_sign(size: Expr, signed: Expr) -> Expr:
    return (size.bits_as(INDEX) | signed.bits_as(INDEX) & -(2**63)).bits_as(F64)


def _ordered_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    total = large + small
    return total, small - (total - large)


def _sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Dekker's, with each factor cut in two by a mask, which cannot overflow."""
    a1, b1 = ((x.bits_as(INDEX) & -(1 << 27)).bits_as(F64) for x in (a, b))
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
