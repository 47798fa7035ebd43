"""Arithmetic, maths, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from shoal import ops
from shoal.formats.onnx import low_precision, values
from shoal.formats.onnx.broadcasting import stretched
from shoal.formats.onnx.registry import Setting, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_name, dtype_of
from shoal.formats.onnx.values import Item, LowPrecision
from shoal.ir import DType, Value, apply
from shoal.ops import trigonometry
from shoal.ops.host_ops import Bitcast

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.abs,
    "Acos": trigonometry.arccos,
    "Acosh": trigonometry.arccosh,
    "Asin": trigonometry.arcsin,
    "Asinh": trigonometry.arcsinh,
    "Atan": trigonometry.arctan,
    "Atanh": trigonometry.arctanh,
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": trigonometry.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": trigonometry.expm1,
    "Floor": ops.floor,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": trigonometry.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Tan": trigonometry.tan,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": lambda x, y: x / y if x.dtype.kind == "f" else ops.truncate_divide(x, y),
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
_VARIADIC = {"Max": ops.maximum, "Mean": ops.add, "Min": ops.minimum, "Sum": ops.add}


def widened(x: Value) -> Value:
    """`x` in the dtype for a formula of several steps, so that a 16-bit float is rounded only once."""
    return ops.cast(x, x.dtype.widened)


@converts(*_UNARY)
def unary(call: NodeContext, x: Value) -> Value:
    return ops.cast(_UNARY[call.op_type](x), x.dtype)


@converts(*_BINARY)
def binary(call: NodeContext, x: Value, y: Value) -> Value:
    require(x.dtype is y.dtype, f"the operands' dtypes differ: {x.type} and {y.type}")
    return _BINARY[call.op_type](*stretched(call, x, y))


@converts(*_VARIADIC)
def variadic(call: NodeContext, first: Value, *rest: Value) -> Value:
    result = functools.reduce(_VARIADIC[call.op_type], stretched(call, first, *rest))
    return result / (1 + len(rest)) if call.op_type == "Mean" else result


@converts("Pow")
def power(call: NodeContext, x: Value, exponent: Value) -> Value:
    x, exponent = stretched(call, x, exponent)
    if x.dtype.kind == "f":
        dtype = x.dtype if exponent.dtype is x.dtype else x.dtype.widened
    else:
        dtype = DType.float64 if exponent.dtype.kind == "f" else x.dtype
    return ops.cast(ops.cast(x, dtype) ** ops.cast(exponent, dtype), x.dtype)


@converts("Mod")
def modulo(call: NodeContext, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return choose("fmod", fmod, {0: ops.remainder, 1: ops.fmod})(*stretched(call, x, y))


@converts("BitShift")
def bit_shift(call: NodeContext, x: Value, count: Value, *, direction: str) -> Value:
    return choose("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})(x, count)


@converts("Clip")
def clip(call: NodeContext, x: Value, min: Setting | None = None, max: Setting | None = None) -> Value:
    return ops.clip(x, *(None if bound is None else bound.astype(x.dtype) for bound in (min, max)))


@converts("Where")
def where(call: NodeContext, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(*stretched(call, condition, x, y))


@converts("IsNaN")
def is_nan(call: NodeContext, x: Value) -> Value:
    return ops.isnan(x)


@converts("IsInf")
def is_infinite(call: NodeContext, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return ops.isinf(x)
    if detect_negative or detect_positive:
        return ops.equal(x, math.inf if detect_positive else -math.inf)
    return ops.zeros_like(x, DType.bool)


@converts("Identity")
def identity(call: NodeContext, item: Item) -> Item:
    return item


@converts("Cast")
def cast(call: NodeContext, x: Item, *, to: int, saturate: int = 1, round_mode: str = "up") -> Item:
    return as_dtype(numbers_of(x), dtype_name(to), saturate, round_mode)


@converts("CastLike")
def cast_like(call: NodeContext, x: Item, target: Item, *, saturate: int = 1, round_mode: str = "up") -> Item:
    return as_dtype(numbers_of(x), dtype_name_of(target), saturate, round_mode)


@converts("BitCast")
def bit_cast(call: NodeContext, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if "f" not in (dtype.kind, x.dtype.kind) and dtype.itemsize == x.dtype.itemsize:
        return x.astype(dtype)
    return apply(Bitcast(dtype), x)


def numbers_of(x: Item) -> Value:
    return low_precision.decode(x) if isinstance(x, LowPrecision) else values.tensor(x, "the operand")


def dtype_name_of(x: Item) -> str:
    return x.dtype if isinstance(x, LowPrecision) else values.tensor(x, "the operand").dtype


def as_dtype(x: Value, name: str, saturate: int = 1, round_mode: str = "up") -> Item:
    """`saturate` and `round_mode` concern only the 8-bit floats."""
    choose("round_mode", round_mode, dict.fromkeys(["up", "down", "nearest"]))
    if name in low_precision.FORMATS:
        return low_precision.encode(x, name, bool(saturate), round_mode)
    require(name in DType.__members__, f"the dtype {name} is not supported")
    return x.astype(name)
