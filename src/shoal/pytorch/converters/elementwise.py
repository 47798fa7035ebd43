"""Elementwise ops. Operands arrive in the dtype that PyTorch computes the result in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal import ops
from shoal.ir import DType, Value
from shoal.ops import trigonometry
from shoal.ops.activations import Gelu
from shoal.ops.creation import scalar_of
from shoal.ops.operands import Operand
from shoal.pytorch.converters.registry import FxNodeContext, converts


def _truncate(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return _truncate(x / y) if x.dtype.kind == "f" else ops.truncate_divide(x, y)
    return x // y if rounding_mode else x / y


def _power(x: Value, y: Value) -> Value:
    exponent = scalar_of(y) if x.dtype.kind == "f" else None
    if exponent in (0.5, -0.5):
        return ops.sqrt(x) if exponent == 0.5 else ops.rsqrt(x)
    return 1 / (x * x) if exponent == -2 else ops.power(x, y)


def _logarithm(base: int, x: Value) -> Value:
    """Exact at the powers of the base, where a `floor` or a `ceil` would make a whole step of any error."""
    quotient = ops.log(x) / math.log(base)
    whole = ops.round(quotient)
    near = abs(quotient - whole) < 1e-4  # a subnormal number may be a power that is rounded coarsely
    return ops.where(near & (base**whole == x), whole, quotient)


def _round(x: Value, decimals: int = 0) -> Value:
    scale: float = 10.0 ** abs(decimals)
    if decimals == 0:
        return ops.round(x)
    return ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale


def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return ops.where(x > 0, x, trigonometry.expm1(x * input_scale) * alpha) * scale


def _silu_backward(d: Value, x: Value) -> Value:
    step = ops.sigmoid(x)
    return d * step * (1 + x * (1 - step))


_NAMED_ALIKE = """abs bitwise_and bitwise_or bitwise_xor ceil cos erf exp floor floor_divide fmod gelu log
    log1p relu remainder rsqrt sigmoid silu sin sqrt tanh"""
_INVERTED = "sin cos tan tan2 sinh cosh tanh"
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _NAMED_ALIKE.split()},
    "mul": ops.multiply,
    "div true_divide": _divide,
    "neg": ops.negative,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "maximum max.other clamp_min": ops.maximum,
    "minimum min.other clamp_max": ops.minimum,
    "fmax": lambda x, y: ops.where((x > y) | ops.isnan(y), x, y),
    "fmin": lambda x, y: ops.where((x < y) | ops.isnan(y), x, y),
    "clamp": ops.clip,
    "sign": lambda x: x if x.dtype is DType.bool else ops.where(ops.isnan(x), 0, ops.sign(x)),
    "round": _round,
    "trunc": _truncate,
    "bitwise_not": ops.invert,
    "bitwise_left_shift __lshift__": ops.left_shift,
    "bitwise_right_shift __rshift__": ops.right_shift,
    "prims.fma": lambda x, y, z: x * y + z,
    "exp2": lambda x: 2**x,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    **{name: getattr(trigonometry, name) for name in ("tan", "sinh", "cosh", "expm1")},
    **{f"a{name}": getattr(trigonometry, f"arc{name}") for name in _INVERTED.split()},
    "hardtanh": lambda x, low=-1, high=1: ops.clip(x, low, high),
    "leaky_relu": lambda x, slope=0.01: ops.where(x > 0, x, x * slope),
    "elu": _elu,
    "silu_backward": _silu_backward,
    "sigmoid_backward": lambda d, y: d * (1 - y) * y,
    "tanh_backward": lambda d, y: d * (1 - y * y),
    "threshold_backward": lambda d, x, threshold: ops.where(x <= threshold, 0, d),
    "gelu_backward": lambda d, x, approximate="none": Gelu(approximate == "tanh").partials(x, x)[0](d),
}
_COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
_LOGIC: dict[str, Callable[..., Value]] = {
    "logical_and": ops.bitwise_and,
    "logical_or": ops.bitwise_or,
    "logical_xor": ops.bitwise_xor,
    "logical_not": ops.invert,
}


def _compute(function: Callable[..., Value], at: FxNodeContext, *operands: Any, **options: Any) -> Value:
    return function(*(x if x is None else at.value(x) for x in operands), **options)


def _compare(function: Callable[..., Value], at: FxNodeContext, x: Any, y: Any) -> Value:
    dtype = at.operands.common_dtype()
    return function(at.value(x, dtype), at.value(y, dtype))


for _names, _function in (_ARITHMETIC | _LOGIC).items():
    converts(_names)(functools.partial(_compute, _function))
for _names, _function in _COMPARISONS.items():
    converts(_names)(functools.partial(_compare, _function))


def scaled(at: FxNodeContext, x: Any, factor: Any) -> Value:
    return at.value(x) if isinstance(factor, int | float) and factor == 1 else at.value(x) * at.value(factor)


@converts("add")
def _add(at: FxNodeContext, x: Any, y: Any, alpha: Any = 1) -> Value:
    return at.value(x) + scaled(at, y, alpha)


@converts("sub")
def _subtract(at: FxNodeContext, x: Any, y: Any, alpha: Any = 1) -> Value:
    return at.value(x) - scaled(at, y, alpha)


@converts("addcdiv")
def _add_quotient(at: FxNodeContext, x: Value, dividend: Value, divisor: Value, value: Any = 1) -> Value:
    """Eager mode scales before it divides. PyTorch's decomposition divides first, which may overflow."""
    return at.value(x) + scaled(at, dividend, value) / at.value(divisor)


@converts("ldexp")
def _ldexp(at: FxNodeContext, x: Value, exponent: Value) -> Value:
    """A float times 2 to an integer is exact in eager mode, even where that power is out of range."""
    result, rest = at.value(x), at.value(exponent)
    if x.dtype.kind != "f" or exponent.dtype.kind == "f":
        return result * 2**rest
    # Three normal powers span the whole range. With the largest last, a subnormal result is rounded once.
    limit, steps = -np.finfo(result.dtype.numpy).minexp, []
    for _ in range(3):
        steps.append(ops.clip(rest, -limit, limit))
        rest = rest - steps[-1]
    for step in reversed(steps):
        result = result * 2**step
    return result


@converts("where.self")
def _where(at: FxNodeContext, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, at.value(x, at.dtype), at.value(y, at.dtype))


@converts("isnan")
def _isnan(at: FxNodeContext, x: Value) -> Value:
    return ops.isnan(x)


@converts("isinf")
def _isinf(at: FxNodeContext, x: Value) -> Value:
    return ops.isinf(x)
