"""Turning matmuls and convolutions in the QDQ format into integer ops.

Quantisers write them as float ops between DequantizeLinear and QuantizeLinear, and expect the runtime to
compute them on the 8-bit operands.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from shoal.ir import DType, Size, Value
from shoal.ir.sizes import product
from shoal.ops.creation import Constant
from shoal.ops.int8 import BYTES, integer_conv, integer_matmul

_MAX_K = 2**31 // 255**2
"""The longest dot product of 8-bit operands that cannot overflow an int32 accumulator."""


class Dequantized(NamedTuple):
    """The operands of a DequantizeLinear, which computes `(codes - zero) * scale` with broadcasting."""

    codes: Value
    scale: Value
    zero: Value

    def varies_only_along(self, axis: int) -> bool:
        """Return whether the scale and the zero point are each per-tensor or per-channel along `axis`."""
        per_channel = (1,) * axis + (self.codes.shape[axis],) + (1,) * (self.codes.ndim - 1 - axis)
        return all(x.shape in ((), per_channel) for x in (self.scale, self.zero))


Sources: TypeAlias = Mapping[Value, Dequantized]
"""A map from each DequantizeLinear result to its operands."""


def matmul(sources: Sources, x: Value, y: Value, transposed: bool = False) -> Value:
    """Compute `x @ y`, or `x @ y.T` if `transposed`, as an integer matmul where the operands allow it."""
    if y.ndim == 2 and (
        operands := _int8_operands(sources, x, y, 0 if transposed else 1, y.shape[transposed])
    ):
        left, right = operands
        codes, scale, zero = (each.T if transposed else each for each in right)
        accumulators = integer_matmul(left.codes, codes, left.zero, zero)
        return accumulators.astype(x.dtype) * (left.scale * scale.reshape(scale.shape[-1:]))
    return x @ (y.T if transposed else y)


def conv(sources: Sources, x: Value, weights: Value, **window_args: Any) -> Value | None:
    """Compute a convolution in integers, or return None if the operands do not allow it."""
    if x.ndim != weights.ndim or not (
        operands := _int8_operands(sources, x, weights, 0, product(weights.shape[1:]))
    ):
        return None
    left, (codes, scale, zero) = operands
    accumulators = integer_conv(left.codes, codes, left.zero, zero.reshape(zero.shape[:1]), **window_args)
    return accumulators.astype(x.dtype) * (left.scale * scale.reshape(scale.shape[:-1]))


def _int8_operands(
    sources: Sources, x: Value, weights: Value, axis: int, k: Size
) -> tuple[Dequantized, Dequantized] | None:
    """Return the quantised forms of `x` and `weights`, or None if an integer op cannot replace the float one.

    `x` must be quantised per tensor, and `weights` must be a constant quantised per tensor or along `axis`.
    `k` is the length of each dot product.
    """
    left, right = map(sources.get, (x, weights))
    if left is None or right is None or not isinstance(k, int) or k > _MAX_K:
        return None
    scales_factor_out = not left.scale.ndim and not left.zero.ndim and right.varies_only_along(axis)
    are_8_bit = all(each.codes.dtype is each.zero.dtype in BYTES for each in (left, right))
    is_weight = isinstance(right.codes.op, Constant) and x.dtype is weights.dtype is DType.float32
    return (left, right) if scales_factor_out and are_8_bit and is_weight else None
