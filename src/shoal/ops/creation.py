"""Ops without operands: constants, dynamic sizes as scalars, and ranges."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.errors import ArgumentError, ShoalError, user_line
from shoal.ir import Array, Checks, Dim, DType, Graph, Op, Sample, Scalar, Size, TensorType, Value
from shoal.ir.dtypes import ALL, NUMBERS, as_array, as_dtype
from shoal.ir.sizes import as_size
from shoal.ir.tracing import TRACED, traced_within


class ConstantData:
    """The immutable array of a constant, which is hashed and compared by its contents."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        return self.array.dtype, self.array.shape, hashlib.blake2b(self.array.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantData) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return str(self.array.tolist()) if self.array.size <= 8 else "..."


@dataclass(frozen=True)
class Constant(Op, stored_as="constant"):
    value: ConstantData

    moves_data = True
    samples = (Sample(lambda x: x + x.graph.constant([[1], [0]], x.dtype), [(2, 5)], ALL),)

    def infer(self, check: Checks) -> TensorType:
        return TensorType(as_dtype(self.value.array.dtype), self.value.array.shape)

    def reference(self) -> Array:
        return self.value.array


@dataclass(frozen=True)
class SizeOf(Op, stored_as="size_of"):
    """A dynamic size as an int64 scalar."""

    size: Size

    samples = (Sample(lambda x: x + x.graph.apply(SizeOf(x.shape[0] * 2 + 1))[0], [(3, 2)], NUMBERS),)

    def infer(self, check: Checks) -> TensorType:
        return TensorType(DType.int64, ())

    def reference(self) -> Array:
        return np.array(self.size)


@dataclass(frozen=True)
class Iota(Op, stored_as="iota"):
    """The int64 vector 0, 1, ..., size - 1."""

    size: Size

    samples = (Sample(lambda x: x + arange(x.graph, x.shape[0])[:, None], [(19, 3)], NUMBERS),)

    def infer(self, check: Checks) -> TensorType:
        return TensorType(DType.int64, (self.size,))

    def reference(self) -> Array:
        assert isinstance(self.size, int)
        return np.arange(self.size)


def constant(graph: Graph, value: Any, dtype: Any = None) -> Value:
    if isinstance(value, Dim):
        return size_of(graph, value).astype(DType.int64 if dtype is None else dtype)
    array = np.array(as_array(value, None if dtype is None else as_dtype(dtype), "a constant"), order="C")
    array.flags.writeable = False
    return graph.apply(Constant(ConstantData(array)))[0]


def size_of(graph: Graph, size: Size) -> Value:
    return graph.apply(SizeOf(size))[0] if isinstance(size, Dim) else constant(graph, size, DType.int64)


def arange(graph: Graph | Size | str | None = None, size: Size | str | None = None) -> Value:
    """The int64 values 0 to size - 1. The size may be dynamic. A traced function may omit the graph."""
    if size is None and not isinstance(graph, Graph):
        graph, size = None, graph
    if size is None or not isinstance(graph, Graph | None):
        raise ArgumentError(
            "arange: it takes a Graph and then a size, or in a traced function just a size: write "
            f"start + step * arange(graph, size) for any other range ({user_line()})"
        )
    if (graph := graph or TRACED.get()) is None:
        raise ShoalError(
            f"arange: no function is being traced, so write arange(graph, {size!r}) ({user_line()})"
        )
    # Add the op to the branch being traced, so that a negative size is an error only if that branch runs.
    return traced_within(graph).apply(Iota(as_size(size)))[0]


def scalar_of(value: Value) -> Scalar | None:
    """The Python number in `value` if it is a constant with one element, and otherwise None."""
    if isinstance(value.op, Constant) and value.op.value.array.size == 1:
        number: Scalar = value.op.value.array.item()
        return number
    return None
