"""Converters for elementwise arithmetic, maths functions, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from shoal import ops
from shoal.formats.onnx import low_precision
from shoal.formats.onnx.broadcasting import broadcast_dynamic
from shoal.formats.onnx.registry import ValueOrAttr, choose, converts, one_of, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_name
from shoal.formats.onnx.value_kinds import LowPrecision, OnnxValue, as_tensor
from shoal.ir import DType, Value, apply
from shoal.ops import trigonometry
from shoal.ops.without_kernels import Bitcast

_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Log1p Relu Round Sigmoid Sign Sin Softplus Sqrt Tanh"
"""The unary ONNX ops whose function in `shoal.ops` has the same name in lower case."""
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(ops, name.lower()) for name in _SAME_NAME.split()},
    "Acos": trigonometry.arccos,
    "Acosh": trigonometry.arccosh,
    "Asin": trigonometry.arcsin,
    "Asinh": trigonometry.arcsinh,
    "Atan": trigonometry.arctan,
    "Atanh": trigonometry.arctanh,
    "BitwiseNot": ops.invert,
    "Cosh": trigonometry.cosh,
    "Expm1": trigonometry.expm1,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Sinh": trigonometry.sinh,
    "Tan": trigonometry.tan,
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


@converts(*_UNARY)
def unary(ctx: NodeContext, x: Value) -> Value:
    return ops.cast(_UNARY[ctx.op_type](x), x.dtype)


@converts(*_BINARY)
def binary(ctx: NodeContext, x: Value, y: Value) -> Value:
    require(x.dtype is y.dtype, f"the operands' dtypes differ: {x.type} and {y.type}")
    return _BINARY[ctx.op_type](*broadcast_dynamic(ctx, x, y))


@converts(*_VARIADIC)
def variadic(ctx: NodeContext, first: Value, *rest: Value) -> Value:
    result = functools.reduce(_VARIADIC[ctx.op_type], broadcast_dynamic(ctx, first, *rest))
    return result / (1 + len(rest)) if ctx.op_type == "Mean" else result


@converts("Pow")
def power(ctx: NodeContext, x: Value, exponent: Value) -> Value:
    x, exponent = broadcast_dynamic(ctx, x, exponent)
    if x.dtype.kind == "f":
        dtype = x.dtype if exponent.dtype is x.dtype else x.dtype.widened
    else:
        dtype = DType.float64 if exponent.dtype.kind == "f" else x.dtype
    return (x.astype(dtype) ** exponent.astype(dtype)).astype(x.dtype)


@converts("Mod")
def modulo(ctx: NodeContext, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return choose("fmod", fmod, {0: ops.remainder, 1: ops.fmod})(*broadcast_dynamic(ctx, x, y))


@converts("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    return choose("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})(x, count)


@converts("Clip")
def clip(x: Value, min: ValueOrAttr | None, max: ValueOrAttr | None) -> Value:
    return ops.clip(x, *(None if bound is None else bound.astype(x.dtype) for bound in (min, max)))


@converts("Where")
def where(ctx: NodeContext, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(*broadcast_dynamic(ctx, condition, x, y))


@converts("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.isnan(x)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    if detect_negative and detect_positive:
        return ops.isinf(x)
    if detect_negative or detect_positive:
        return ops.equal(x, math.inf if detect_positive else -math.inf)
    return ops.zeros_like(x, DType.bool)


@converts("Identity")
def identity(x: OnnxValue) -> OnnxValue:
    return x


@converts("Cast")
def cast(x: OnnxValue, *, to: int, saturate: bool = True, round_mode: str = "up") -> OnnxValue:
    return cast_to(decoded(x), dtype_name(to), saturate, round_mode)


@converts("CastLike")
def cast_like(x: OnnxValue, target: OnnxValue, *, saturate: bool = True, round_mode: str = "up") -> OnnxValue:
    return cast_to(decoded(x), dtype_name_of(target), saturate, round_mode)


@converts("BitCast")
def bit_cast(x: Value, *, to: DType) -> Value:
    if "f" not in (to.kind, x.dtype.kind) and to.itemsize == x.dtype.itemsize:
        return x.astype(to)
    return apply(Bitcast(to), x)


def decoded(x: OnnxValue) -> Value:
    """Return a tensor operand's values. A low-precision tensor is decoded to int8 or float32."""
    return low_precision.decode(x) if isinstance(x, LowPrecision) else as_tensor(x, "the operand")


def dtype_name_of(x: OnnxValue) -> str:
    return x.dtype if isinstance(x, LowPrecision) else as_tensor(x, "the operand").dtype


def cast_to(x: Value, name: str, saturate: bool = True, round_mode: str = "up") -> OnnxValue:
    """Cast to the ONNX dtype called `name`. `saturate` and `round_mode` affect only low-precision floats."""
    one_of("round_mode", round_mode, "up", "down", "nearest")
    if name in low_precision.FORMATS:
        return low_precision.encode(x, name, saturate, round_mode)
    require(name in DType.__members__, f"the dtype {name} is not supported")
    return x.astype(name)
