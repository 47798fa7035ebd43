"""Data-dependent shapes: ops that turn numbers computed during a run into dynamic dimensions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shoal.ir import Array, Checks, Dim, DType, Sample, Scalar, TensorType, Value
from shoal.ir.dtypes import INTEGERS, NUMBERS
from shoal.ir.op import RuleName
from shoal.ir.sizes import named
from shoal.ir.types import MAX_ELEMENTS
from shoal.ops.control_flow import HostOp, HostOpError
from shoal.ops.creation import arange


@dataclass(frozen=True)
class DataDependentShape(HostOp):
    """A host op whose result shapes introduce the data-dependent dimensions `names`."""

    names: tuple[str, ...]

    missing_rules: ClassVar[Mapping[RuleName, str]] = {"batch": "each example would have a shape of its own"}

    @property
    def defined_dims(self) -> tuple[str, ...]:
        return self.names

    def only_dimension(self, check: Checks) -> Dim:
        check.that(len(self.names) == 1, "it decides one dimension")
        return named(self.names[0])


def sample_name(x: Value) -> str:
    """A dimension name for a test sample, unique within the sample's graph."""
    return f"decided_{len(x.graph.nodes)}"


@dataclass(frozen=True)
class ValuesToDims(DataDependentShape, stored_as="measure"):
    """Defines a dimension for each element of an int64 vector. Each result is an empty [0, dimension] tensor,
    whose shape carries the value."""

    samples = (
        Sample(
            lambda x: arange(x.graph, values_to_dims(x, [sample_name(x)])[0] + 3).sum(),
            [(1,)],
            INTEGERS,
            0,
            9,
        ),
    )

    def infer(self, check: Checks, numbers: TensorType) -> tuple[TensorType, ...]:
        check.that(self.names, "it needs a name")
        check.that(numbers == TensorType(DType.int64, (len(self.names),)), "it takes an int64 for each name")
        return tuple(TensorType(DType.bool, (0, named(name))) for name in self.names)

    def reference(self, numbers: Array) -> tuple[Array, ...]:
        if numbers.min() < 0 or numbers.max() > MAX_ELEMENTS:
            raise HostOpError(f"sizes must be from 0 to 2**48, and they are {numbers.tolist()}")
        return tuple(np.empty((0, number), bool) for number in numbers.tolist())


def values_to_dims(numbers: Value, names: Sequence[str]) -> list[Dim]:
    """Turns the elements of `numbers` into dimensions, which nodes added to the graph afterwards may use."""
    numbers.graph.apply(ValuesToDims(tuple(names)), numbers.astype(DType.int64).reshape(len(names)))
    return [named(name) for name in names]


@dataclass(frozen=True)
class MeasureRange(DataDependentShape, stored_as="measure_range"):
    """The length of the range from `start` to `limit` in steps of `delta` becomes a dimension.

    The length is computed on the host, since it needs float64, which some devices lack. The result is an
    empty [0, dimension] tensor.
    """

    samples = (
        Sample(
            lambda x: arange(x.graph, measure_range(x, x + 9, x, sample_name(x))).sum(), [()], NUMBERS, 1, 9
        ),
    )

    def infer(self, check: Checks, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        check.dtype(NUMBERS, start, limit, delta)
        check.that(start.size == limit.size == delta.size == 1, "the operands must be scalars")
        return TensorType(DType.bool, (0, self.only_dimension(check)))

    def reference(self, start: Array, limit: Array, delta: Array) -> Array:
        bounds = start.item(), limit.item(), delta.item()
        if (length := range_length(*bounds)) is None:
            raise HostOpError(f"a range must have at most 2**48 elements, and its operands are {bounds}")
        return np.empty((0, length), bool)


def range_length(start: Scalar, limit: Scalar, delta: Scalar) -> int | None:
    """The length of a range, or None if it is endless or too long. Integers count exactly, and floats in
    float64."""
    if delta == 0:
        return None
    steps = (limit - start) / delta if isinstance(delta, float) else -((start - limit) // delta)
    return math.ceil(max(steps, 0)) if steps <= MAX_ELEMENTS else None


def measure_range(start: Value, limit: Value, delta: Value, name: str) -> Dim:
    start.graph.apply(MeasureRange((name,)), start, limit, delta)
    return named(name)
