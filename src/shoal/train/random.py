"""Random numbers inside a graph: uniform and normal samples and dropout, from a counter-based generator."""

from __future__ import annotations

import math
from typing import Any

from shoal import ops
from shoal.ir import DType, Graph, Value
from shoal.ir.sizes import as_shape
from shoal.ops.promotion import argument_error, as_value
from shoal.ops.random import random_bits
from shoal.train.argument_checks import checked_number

KEY_INPUT = "random_key"
_FRACTION_BITS = 24


class Random:
    """A random number generator for graph code. Each call's samples are independent of all earlier ones.

    Given a graph, it declares the optional input `random_key`, which a `Trainer` sets afresh for each batch.
    It may instead be given an integer key: a scalar, or one key for each index of the samples' leading axes.
    """

    def __init__(self, source: Graph | Value) -> None:
        if isinstance(source, Graph):
            source = source.input(KEY_INPUT, (), DType.int64)
            source.graph.defaults[KEY_INPUT] = 0
        if not isinstance(source, Value) or source.dtype.kind not in "iu":
            raise argument_error("Random", f"it takes a Graph or an integer Value, and got {source!r}")
        self._key = source.astype(DType.int64)
        self._counter = 0

    def uniform(self, shape: Any) -> Value:
        """Uniform float32 samples in [0, 1)."""
        return self._random_integers(shape).astype(DType.float32) * 2.0**-_FRACTION_BITS

    def normal(self, shape: Any) -> Value:
        """Standard normal float32 samples. They differ between devices only as much as `log` and `cos` do."""
        radius = ops.sqrt(-2 * ops.log(1 - self.uniform(shape)))
        return radius * ops.cos(2 * math.pi * self.uniform(shape))

    def dropout(self, x: Value, rate: float) -> Value:
        """Set each element of `x` to zero with probability `rate`, and scale up the rest to keep the mean."""
        x = as_value(x)
        if checked_number("dropout", "rate", rate, below=1) == 0:
            return x
        return ops.where(
            self._random_integers(x.shape) >= round(rate * 2**_FRACTION_BITS), x * (1 / (1 - rate)), 0
        )

    def _random_integers(self, shape: Any) -> Value:
        """Uniform int32 samples below 2**24, all of which float32 represents exactly."""
        sizes, key = as_shape(shape), self._key
        if sizes[: key.ndim] != key.shape:
            raise argument_error("Random", f"the shape {sizes} must begin with that of the keys, {key.type}")
        self._counter += 1
        return random_bits(key, self._counter, sizes, _FRACTION_BITS)
