"""The kinds of value that an ONNX name can refer to, and small helpers on them that converters share.

A Shoal graph has only tensors of Shoal's dtypes, so the other kinds are represented by such tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Value


@dataclass(eq=False)
class LowPrecision:
    """A tensor of a dtype that Shoal lacks, such as int4 or float8e5m2. Each element's bits fill a uint8."""

    codes: Value
    dtype: str


@dataclass(eq=False)
class StaticSequence:
    """An ONNX sequence whose length is known at import time."""

    elements: tuple[Value, ...]
    description = "a sequence"


@dataclass(eq=False)
class DynamicSequence:
    """An ONNX sequence of a dynamic length, whose elements have one shape and are stacked along axis 0."""

    stacked: Value
    description = "a sequence of a dynamic length"


@dataclass(eq=False)
class CarriedSequence:
    """A loop-carried sequence as the loop's body sees it. The body can only append to it."""

    index: int
    """The sequence's position among the loop-carried values."""
    appended: tuple[Value, ...] = ()
    description = "a sequence that a loop carries"


class EmptyOptional:
    """An ONNX optional that has no element. An optional that has one is represented by the element itself."""

    description = "an empty optional"


OnnxValue: TypeAlias = (
    Value | LowPrecision | StaticSequence | DynamicSequence | CarriedSequence | EmptyOptional
)


def describe(value: OnnxValue) -> str:
    """Say what kind of value this is, for an error message."""
    if isinstance(value, Value):
        return str(value.type)
    if isinstance(value, LowPrecision):
        return f"a tensor of the dtype {value.dtype}"
    return value.description


def map_tensors(value: OnnxValue, function: Callable[[Value], Value]) -> OnnxValue:
    """Apply a function to every tensor inside a value, keeping the value's structure."""
    match value:
        case Value():
            return function(value)
        case LowPrecision(codes, dtype):
            return LowPrecision(function(codes), dtype)
        case StaticSequence(elements):
            return StaticSequence(tuple(map(function, elements)))
        case DynamicSequence(stacked):
            return DynamicSequence(function(stacked))
        case CarriedSequence(index, appended):
            return CarriedSequence(index, tuple(map(function, appended)))
    return value


def as_tensor(value: OnnxValue, role: str) -> Value:
    """Return a value that must be an ordinary tensor. `role` names it in the error."""
    if not isinstance(value, Value):
        raise ShoalError(f"{role} is {describe(value)}, which is not supported there")
    return value


def widened(x: Value) -> Value:
    """Upcast a 16-bit float to float32, so that a formula of several steps rounds to 16 bits only once."""
    return x.astype(x.dtype.widened)


def along_axis(vector: Value, axis: int, ndim: int) -> Value:
    """Reshape a vector to `ndim` axes, with its elements along `axis` and size 1 elsewhere, to broadcast."""
    return vector.reshape([vector.size if other == axis else 1 for other in range(ndim)])
