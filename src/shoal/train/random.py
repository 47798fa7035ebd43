"""`Random`: uniform and normal draws and dropout inside a graph, from the generator in `ops.random`."""

from __future__ import annotations

import math
from typing import Any

from shoal import ops
from shoal.ir import DType, Graph, Value
from shoal.ir.sizes import as_shape
from shoal.ops.operands import argument_error, as_value
from shoal.ops.random import random_bits
from shoal.train.validation import checked_number

KEY_INPUT = "random_key"
_FRACTION_BITS = 24


class Random:
    """A source of draws, each independent of those before it.

    Given a graph, it declares the optional input `random_key`, which a `Trainer` sets afresh for each batch.
    It may instead be given an integer key: a scalar, or one for each index of the draws' leading axes.
    """

    def __init__(self, source: Graph | Value) -> None:
        if isinstance(source, Graph):
            source = source.input(KEY_INPUT, (), DType.int64)
            source.graph.defaults[KEY_INPUT] = 0
        if not isinstance(source, Value) or source.dtype.kind not in "iu":
            raise argument_error("Random", f"it takes a Graph or an integer Value, and got {source!r}")
        self._key = source.astype(DType.int64)
        self._draws = 0

    def uniform(self, shape: Any) -> Value:
        """float32 values from 0 up to, and never reaching, 1."""
        return self._fractions(shape).astype(DType.float32) * 2.0**-_FRACTION_BITS

    def normal(self, shape: Any) -> Value:
        """float32 values with mean 0 and variance 1. Devices agree on them as far as on `log` and `cos`."""
        radius = ops.sqrt(-2 * ops.log(1 - self.uniform(shape)))
        return radius * ops.cos(2 * math.pi * self.uniform(shape))

    def dropout(self, x: Value, rate: float) -> Value:
        """`x` with a share `rate` of its elements set to zero, and the rest scaled up to keep the mean."""
        x = as_value(x)
        if checked_number("dropout", "rate", rate, below=1) == 0:
            return x
        return ops.where(self._fractions(x.shape) >= round(rate * 2**_FRACTION_BITS), x * (1 / (1 - rate)), 0)

    def _fractions(self, shape: Any) -> Value:
        """int32 values below 2**24, which float32 holds exactly."""
        sizes, key = as_shape(shape), self._key
        if sizes[: key.ndim] != key.shape:
            raise argument_error(
                "Random", f"the keys are {key.type}, so a draw cannot have the shape {sizes}"
            )
        self._draws += 1
        return random_bits(key, self._draws, sizes, _FRACTION_BITS)
