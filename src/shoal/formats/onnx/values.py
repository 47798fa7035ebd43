"""What an ONNX name can stand for. Only tensors of Shoal's dtypes reach the graph as themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Value


@dataclass(frozen=True, eq=False)
class LowPrecision:
    """A tensor of a dtype such as int4 or float8e5m2, as the bits of each element in a uint8."""

    codes: Value
    dtype: str


@dataclass(frozen=True, eq=False)
class Tensors:
    """A sequence, whose length is known at import."""

    members: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence whose length is dynamic. Its members have one shape, and lie along a first axis."""

    members: Value


@dataclass(frozen=True, eq=False)
class Growing:
    """In a loop's body: the sequence that is carried in at `place`, and then the members of this turn."""

    place: int
    added: tuple[Value, ...] = ()


class Absent:
    """An optional that holds nothing. One that holds something is just that."""


Item: TypeAlias = Value | LowPrecision | Tensors | Stacked | Growing | Absent


def describe(item: Item) -> str:
    match item:
        case Value():
            return str(item.type)
        case LowPrecision():
            return f"a tensor of the dtype {item.dtype}"
        case Tensors():
            return "a sequence"
        case Stacked():
            return "a sequence of a dynamic length"
        case Growing():
            return "a sequence that a loop carries"
    return "empty"


def with_values(item: Item, change: Callable[[Value], Value]) -> Item:
    match item:
        case Value():
            return change(item)
        case LowPrecision():
            return LowPrecision(change(item.codes), item.dtype)
        case Tensors():
            return Tensors(tuple(map(change, item.members)))
        case Stacked():
            return Stacked(change(item.members))
        case Growing():
            return Growing(item.place, tuple(map(change, item.added)))
    return item


def tensor(item: Item, role: str) -> Value:
    if not isinstance(item, Value):
        raise ShoalError(f"{role} is {describe(item)}, which is not supported there")
    return item
