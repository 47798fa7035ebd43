"""Rewrites integer matmuls by weights for the int8 GEMM kernel, which does not handle zero points.

The kernel reads a = x - p and w = y - q, where the shifts p and q bring the operands into its dtypes. With
the remaining zero points p' = x_zero - p and q' = y_zero - q, the result is

    a @ w - p' * (the sum of each column of y - y_zero) - q' * (the sum of each row of a)
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pack_weights import PreparedWeight, invariant_values
from shoal.compiler.passes.pass_driver import replace_nodes
from shoal.ir import Array, Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.sizes import ceil_divide, evaluate, round_up
from shoal.ops.concat import pad
from shoal.ops.creation import Constant
from shoal.ops.int8 import IntegerMatmul, centred
from shoal.ops.linalg import Matmul
from shoal.ops.reductions import Sum
from shoal.ops.views import View

I32 = DType.int32
_MAX_SAFE_WEIGHT = 64
"""x86's pmaddubsw adds pairs of uint8 x int8 products in int16, which weights up to this size cannot
saturate."""


@dataclass(frozen=True)
class Int8Panels(Op):
    """Subtracts `shift` from integer weights and packs them as int8 [..., panels, K, width]. Within a panel,
    each `group` of a column's weights along K is adjacent, to match one 32-bit word of activations."""

    shift: int
    group: int
    width: int

    moves_data = True

    def infer(self, check: Checks, y: TensorType) -> TensorType:
        *batch, size_k, size_n = y.shape
        shape = (*batch, ceil_divide(size_n, self.width), round_up(size_k, self.group), self.width)
        return TensorType(DType.int8, shape)

    def reference(self, y: Array) -> Array:
        *batch, size_k, size_n = y.shape
        signed = y.view(np.uint8) - np.uint8(self.shift % 256)
        padding = [(0, -size_k % self.group), (0, -size_n % self.width)]
        padded = np.pad(signed, [(0, 0)] * len(batch) + padding)
        grouped = padded.reshape(*batch, -1, self.group, padded.shape[-1] // self.width, self.width)
        panels = np.moveaxis(grouped, (-2, -4, -1, -3), (-4, -3, -2, -1))
        return panels.reshape(*batch, -1, padded.shape[-2], self.width).view(np.int8)


@dataclass(frozen=True)
class ColumnSums(Op):
    """For each column of integer weights, the int32 sum over K of the weight minus its zero point."""

    moves_data = True

    def infer(self, check: Checks, y: TensorType, zero: TensorType) -> TensorType:
        return TensorType(I32, (*y.shape[:-2], 1, y.shape[-1]))

    def reference(self, y: Array, zero: Array) -> Array:
        return np.asarray(y.sum(-2, np.int32, keepdims=True) - y.shape[-2] * zero.astype(np.int32))


@dataclass(frozen=True)
class Int8Matmul(Op):
    """A matmul of uint8, int8 or int16 activations by weights packed by `Int8Panels`, with an
    int32 result."""

    size_n: int

    def infer(self, check: Checks, x: TensorType, panels: TensorType) -> TensorType:
        right = TensorType(I32, (*panels.shape[:-3], panels.shape[-2], self.size_n))
        return Matmul().infer(check, TensorType(I32, x.shape), right)


def use_int8_matmul(graph: Graph, capabilities: Capabilities) -> Graph:
    weights_only = functools.cache(lambda: invariant_values(graph))

    def has_fixed_weights(op: IntegerMatmul, node: Node) -> bool:
        weights = node.inputs[1::2]
        return all(x.type.is_static and x.size != 0 and _behind_views(x) in weights_only() for x in weights)

    def build(op: IntegerMatmul, node: Node, x: Value, y: Value, x_zero: Value, y_zero: Value) -> Value:
        shift, saturates, is_centred = _weight_shift(y, y_zero, capabilities.int8_dot == "pairs")
        dtype = DType.int8 if capabilities.int8_dot == "quads" else DType.int16 if saturates else DType.uint8
        left, left_zero = _kernel_activations(x, x_zero, dtype)
        group = I32.itemsize // dtype.itemsize
        panels = apply(PreparedWeight(), apply(Int8Panels(shift, group, capabilities.panel_width(I32)), y))
        padded = pad(left, [*[(0, 0)] * (x.ndim - 1), (0, -y.shape[-2] % group)])
        result = apply(Int8Matmul(evaluate(y.shape[-1], {})), padded, panels)
        if left_zero is not None:
            result = result - left_zero * apply(PreparedWeight(), apply(ColumnSums(), y, y_zero))
        if not is_centred:
            result = result - (y_zero.astype(I32) - shift) * apply(Sum((x.ndim - 1,)), left.astype(I32))
        return result

    return replace_nodes(graph, IntegerMatmul, has_fixed_weights, build) if capabilities.int8_dot else graph


def _kernel_activations(x: Value, zero: Value, dtype: DType) -> tuple[Value, Value | None]:
    """Convert integer activations to the dtype that the int8 kernel reads. Returns them with their remaining
    zero point as int32, or with None if it has been subtracted already."""
    if dtype is DType.int16:
        return centred(x, zero).astype(dtype), None
    if x.dtype is not dtype:
        x, zero = ((each.astype(DType.uint8) ^ 128).astype(dtype) for each in (x, zero))
    return x, zero.astype(I32)


def _weight_shift(y: Value, zero: Value, in_pairs: bool) -> tuple[int, bool, bool]:
    """Choose what to subtract from integer weights so that they fit int8: their zero point if possible, which
    saves a correction term, and otherwise the middle of their range.

    Returns that shift, whether int16 sums of pairs could then saturate, and whether the shift is the zero
    point.
    """
    (low, high), (min_zero, max_zero) = _range_of(y), _range_of(zero)
    middle, is_narrow = (low + high + 1) // 2, in_pairs and high - low <= 2 * _MAX_SAFE_WEIGHT
    saturates = in_pairs and not is_narrow
    lowest, highest = (-_MAX_SAFE_WEIGHT, _MAX_SAFE_WEIGHT) if is_narrow else DType.int8.limits
    if min_zero == max_zero and lowest <= low - min_zero and high - min_zero <= highest:
        return min_zero, saturates, True
    return middle, saturates, False


def _range_of(value: Value) -> tuple[int, int]:
    """The bounds of an integer tensor: a constant's actual minimum and maximum, and otherwise the limits of
    its dtype, since a param may be set to anything."""
    low, high = value.dtype.limits
    if isinstance(source := _behind_views(value).op, Constant):
        low, high = source.value.array.min(), source.value.array.max()
    return int(low), int(high)


def _behind_views(value: Value) -> Value:
    while isinstance(value.op, View) and not value.op.dimensions:
        (value,) = value.operands
    return value
