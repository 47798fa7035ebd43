"""The integer keys by which the CPU's and the GPU's sort kernels order elements."""

from __future__ import annotations

from shoal.ir import DType
from shoal.kernels.lang.expr import Expr, select

_LARGEST = 2**31 - 1
_INFINITY_BITS = 0x7F800000


def sort_keys(x: Expr, descending: bool) -> Expr:
    """Map float32 or int32 elements to int32 keys that ascend in the requested order. +0.0 and -0.0 get the
    same key, and NaN counts as greater than every number."""
    if x.dtype.kind == "f":
        bits = x.bitcast(DType.int32)
        magnitude = bits & _LARGEST
        x = select(magnitude > _INFINITY_BITS, _LARGEST, select(bits < 0, -magnitude, magnitude))
    return ~x if descending else x
