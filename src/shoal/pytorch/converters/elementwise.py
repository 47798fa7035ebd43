"""Converters for elementwise ops. Operands are first cast to the dtype that PyTorch computes the op in."""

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
from shoal.ops.promotion import Operand
from shoal.pytorch.converters.registry import FxContext, converts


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
    """Compute log2 or log10, exactly at powers of the base, where a later `floor` could be off by one."""
    quotient = ops.log(x) / math.log(base)
    nearest = ops.round(quotient)
    # Subnormals are so coarse that `base**nearest` can round to an `x` that is far from that power.
    near = abs(quotient - nearest) < 1e-4
    return ops.where(near & (base**nearest == x), nearest, quotient)


def _round(x: Value, decimals: int = 0) -> Value:
    scale: float = 10.0 ** abs(decimals)
    if decimals == 0:
        return ops.round(x)
    return ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale


def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return ops.where(x > 0, x, trigonometry.expm1(x * input_scale) * alpha) * scale


def _silu_backward(grad: Value, x: Value) -> Value:
    sigmoid = ops.sigmoid(x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


_SAME_NAME = """abs bitwise_and bitwise_or bitwise_xor ceil cos erf exp floor floor_divide fmod gelu log
    log1p relu remainder rsqrt sigmoid silu sin sqrt tanh"""
_INVERSE_TRIG = "sin cos tan tan2 sinh cosh tanh"
_POINTWISE: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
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
    **{f"logical_{name}": getattr(ops, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "bitwise_not logical_not": ops.invert,
    "bitwise_left_shift __lshift__": ops.left_shift,
    "bitwise_right_shift __rshift__": ops.right_shift,
    "prims.fma": lambda x, y, z: x * y + z,
    "exp2": lambda x: 2**x,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    **{name: getattr(trigonometry, name) for name in ("tan", "sinh", "cosh", "expm1")},
    **{f"a{name}": getattr(trigonometry, f"arc{name}") for name in _INVERSE_TRIG.split()},
    "hardtanh": lambda x, low=-1, high=1: ops.clip(x, low, high),
    "leaky_relu": lambda x, slope=0.01: ops.where(x > 0, x, x * slope),
    "elu": _elu,
    "silu_backward": _silu_backward,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: ops.where(x <= threshold, 0, grad),
    "gelu_backward": lambda grad, x, approximate="none": Gelu(approximate == "tanh").partials(x, x)[0](grad),
}


def _pointwise(function: Callable[..., Value], ctx: FxContext, *operands: Any, **kwargs: Any) -> Value:
    return function(*(x if x is None else ctx.value(x) for x in operands), **kwargs)


for _names, _function in _POINTWISE.items():
    converts(_names, _function)(_pointwise)


@converts("eq", ops.equal)
@converts("ne", ops.not_equal)
@converts("lt", ops.less)
@converts("le", ops.less_equal)
@converts("gt", ops.greater)
@converts("ge", ops.greater_equal)
def _compare(function: Callable[..., Value], ctx: FxContext, x: Any, y: Any) -> Value:
    dtype = ctx.promoted_dtype()
    return function(ctx.value(x, dtype), ctx.value(y, dtype))


def scale_by(ctx: FxContext, x: Any, factor: Any) -> Value:
    value = ctx.value(x)
    return value if isinstance(factor, int | float) and factor == 1 else value * ctx.value(factor)


@converts("add", ops.add)
@converts("sub", ops.subtract)
def _add_or_subtract(function: Callable[..., Value], ctx: FxContext, x: Any, y: Any, alpha: Any = 1) -> Value:
    return function(ctx.value(x), scale_by(ctx, y, alpha))


@converts("addcdiv")
def _addcdiv(ctx: FxContext, x: Value, dividend: Value, divisor: Value, value: Any = 1) -> Value:
    """Scale and then divide, as eager mode does. PyTorch's decomposition divides first, and may overflow."""
    return ctx.value(x) + scale_by(ctx, dividend, value) / ctx.value(divisor)


@converts("ldexp")
def _ldexp(ctx: FxContext, x: Value, exponent: Value) -> Value:
    """Compute `x * 2**exponent`. As in eager mode, an integer exponent works even if the power overflows."""
    result, rest = ctx.value(x), ctx.value(exponent)
    if x.dtype.kind != "f" or exponent.dtype.kind == "f":
        return result * 2**rest
    # The exponent is split into three steps, each a power of two that is a normal float. The largest step is
    # applied last, so that a subnormal result is rounded only once.
    limit, steps = -np.finfo(result.dtype.numpy).minexp, []
    for _ in range(3):
        steps.append(ops.clip(rest, -limit, limit))
        rest = rest - steps[-1]
    for step in reversed(steps):
        result = result * 2**step
    return result


@converts("where.self")
def _where(ctx: FxContext, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, ctx.value(x, ctx.dtype), ctx.value(y, ctx.dtype))


@converts("isnan", ops.isnan)
@converts("isinf", ops.isinf)
def _classify(function: Callable[..., Value], ctx: FxContext, x: Value) -> Value:
    return function(x)
