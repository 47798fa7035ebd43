"""Products of dequantised bytes. Quantisers write them as float ops between DequantizeLinear and
QuantizeLinear, and mean them to run on the bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from shoal.ir import DType, Size, Value
from shoal.ir.sizes import product
from shoal.ops.creation import Constant
from shoal.ops.int8 import BYTES, integer_conv, integer_matmul

_DEEPEST = 2**31 // 255**2
"""No sum of so many products leaves int32."""


class Dequantized(NamedTuple):
    """(codes - zero) * scale, where the last two broadcast against the first."""

    codes: Value
    scale: Value
    zero: Value

    def varies_only_along(self, axis: int) -> bool:
        wanted = (1,) * axis + (self.codes.shape[axis],) + (1,) * (self.codes.ndim - 1 - axis)
        return all(x.shape in ((), wanted) for x in (self.scale, self.zero))


Sources: TypeAlias = Mapping[Value, Dequantized]
"""What each result of DequantizeLinear was made from."""


def matmul(sources: Sources, x: Value, y: Value, transposed: bool = False) -> Value:
    """`x @ y`, or `x @ y.T`."""
    if y.ndim == 2 and (found := _bytes_of(sources, x, y, 0 if transposed else 1, y.shape[transposed])):
        left, right = found
        codes, scale, zero = (each.T if transposed else each for each in right)
        sums = integer_matmul(left.codes, codes, left.zero, zero)
        return sums.astype(x.dtype) * (left.scale * scale.reshape(scale.shape[-1:]))
    return x @ (y.T if transposed else y)


def conv(sources: Sources, x: Value, weights: Value, **settings: Any) -> Value | None:
    if x.ndim != weights.ndim or not (found := _bytes_of(sources, x, weights, 0, product(weights.shape[1:]))):
        return None
    left, (codes, scale, zero) = found
    sums = integer_conv(left.codes, codes, left.zero, zero.reshape(zero.shape[:1]), **settings)
    return sums.astype(x.dtype) * (left.scale * scale.reshape(scale.shape[:-1]))


def _bytes_of(
    sources: Sources, x: Value, weights: Value, axis: int, depth: Size
) -> tuple[Dequantized, Dequantized] | None:
    left, right = map(sources.get, (x, weights))
    if left is None or right is None or not isinstance(depth, int) or depth > _DEEPEST:
        return None
    simple = not left.scale.ndim and not left.zero.ndim and right.varies_only_along(axis)
    are_bytes = all(each.codes.dtype is each.zero.dtype in BYTES for each in (left, right))
    is_weight = isinstance(right.codes.op, Constant) and x.dtype is weights.dtype is DType.float32
    return (left, right) if simple and are_bytes and is_weight else None
