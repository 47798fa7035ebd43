"""Integer matmuls by weights, restated for a kernel that multiplies bytes and knows nothing of zero points.

With x = a + p and y = w + q, where a and w are what the kernel reads and p and q are plain numbers, the zero
points become p' = x_zero - p and q' = y_zero - q, and the result is

    a @ w - p' * (the sum of each column of y - y_zero) - q' * (the sum of each row of a)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pack_weights import PreparedWeight, invariant_values
from shoal.ir import Array, Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ir.sizes import ceil_divide, evaluate, round_up
from shoal.ops.concat import pad
from shoal.ops.creation import Constant
from shoal.ops.int8 import IntegerMatmul, centred
from shoal.ops.linalg import Matmul
from shoal.ops.reductions import Sum
from shoal.ops.views import View

I32 = DType.int32
_NARROW = 64
"""Pairs of products of bytes are added in 16 bits, which weights up to this size cannot saturate."""


@dataclass(frozen=True)
class Int8Panels(Op):
    """Weights less `shift`, as int8 [..., panels, depth, width]. Within a panel, each `group` of a column's
    weights lies together, to meet one word of the left operand."""

    shift: int
    group: int
    width: int

    moves_data = True

    def infer(self, check: Checks, y: TensorType) -> TensorType:
        *batch, depth, columns = y.shape
        shape = (*batch, ceil_divide(columns, self.width), round_up(depth, self.group), self.width)
        return TensorType(DType.int8, shape)

    def reference(self, y: Array) -> Array:
        *batch, depth, columns = y.shape
        signed = y.view(np.uint8) - np.uint8(self.shift % 256)
        padded = np.pad(
            signed, [*[(0, 0)] * len(batch), (0, -depth % self.group), (0, -columns % self.width)]
        )
        cut = padded.reshape(*batch, -1, self.group, padded.shape[-1] // self.width, self.width)
        panels = np.moveaxis(cut, (-2, -4, -1, -3), (-4, -3, -2, -1))
        return panels.reshape(*batch, -1, padded.shape[-2], self.width).view(np.int8)


@dataclass(frozen=True)
class ColumnSums(Op):
    """The sum of each column's distances from its zero point."""

    moves_data = True

    def infer(self, check: Checks, y: TensorType, zero: TensorType) -> TensorType:
        return TensorType(I32, (*y.shape[:-2], 1, y.shape[-1]))

    def reference(self, y: Array, zero: Array) -> Array:
        return np.asarray(y.sum(-2, np.int32, keepdims=True) - y.shape[-2] * zero.astype(np.int32))


@dataclass(frozen=True)
class Int8Matmul(Op):
    """uint8, int8 or int16 by `Int8Panels`, in int32."""

    columns: int

    def infer(self, check: Checks, x: TensorType, panels: TensorType) -> TensorType:
        right = TensorType(I32, (*panels.shape[:-3], panels.shape[-2], self.columns))
        return Matmul().infer(check, TensorType(I32, x.shape), right)


def keep_integers(graph: Graph, capabilities: Capabilities) -> Graph:
    if not capabilities.int8_dot or not any(isinstance(node.op, IntegerMatmul) for node in graph.nodes):
        return graph
    fixed = invariant_values(graph)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        weights = node.inputs[1::2]
        if not all(x.type.is_static and x.size != 0 and _behind_views(x) in fixed for x in weights):
            return None
        x, y, x_zero, y_zero = (translation[value] for value in node.inputs)
        shift, saturates, is_centred = _placing(y, y_zero, capabilities.int8_dot == "pairs")
        dtype = DType.int8 if capabilities.int8_dot == "quads" else DType.int16 if saturates else DType.uint8
        left, left_zero = _as_left(x, x_zero, dtype)
        group = I32.itemsize // dtype.itemsize
        panels = apply(PreparedWeight(), apply(Int8Panels(shift, group, capabilities.panel_width(I32)), y))
        padded = pad(left, [*[(0, 0)] * (x.ndim - 1), (0, -y.shape[-2] % group)])
        result = apply(Int8Matmul(evaluate(y.shape[-1], {})), padded, panels)
        if left_zero is not None:
            result = result - left_zero * apply(PreparedWeight(), apply(ColumnSums(), y, y_zero))
        if not is_centred:
            result = result - (y_zero.astype(I32) - shift) * apply(Sum((x.ndim - 1,)), left.astype(I32))
        return result

    return rewrite(graph, rule, IntegerMatmul)


def _as_left(x: Value, zero: Value, dtype: DType) -> tuple[Value, Value | None]:
    """`x` in the dtype that the kernel reads, and any zero point that it still has, as int32."""
    if dtype is DType.int16:
        return centred(x, zero).astype(dtype), None
    if x.dtype is not dtype:
        x, zero = ((each.astype(DType.uint8) ^ 128).astype(dtype) for each in (x, zero))
    return x, zero.astype(I32)


def _placing(y: Value, zero: Value, in_pairs: bool) -> tuple[int, bool, bool]:
    """What to take from the weights to make them int8, whether pairs of products could then saturate, and
    whether it is their zero point. That is best, and the middle of their range is next."""
    (low, high), (least_zero, most_zero) = _range_of(y), _range_of(zero)
    middle, is_narrow = (low + high + 1) // 2, in_pairs and high - low <= 2 * _NARROW
    saturates = in_pairs and not is_narrow
    lowest, highest = (-_NARROW, _NARROW) if is_narrow else DType.int8.limits
    if least_zero == most_zero and lowest <= low - least_zero and high - least_zero <= highest:
        return least_zero, saturates, True
    return middle, saturates, False


def _range_of(value: Value) -> tuple[int, int]:
    """A param may be set to anything, so only a constant has less than its dtype's range."""
    low, high = value.dtype.limits
    if isinstance(source := _behind_views(value).op, Constant):
        low, high = source.value.array.min(), source.value.array.max()
    return int(low), int(high)


def _behind_views(value: Value) -> Value:
    while isinstance(value.op, View) and not value.op.dimensions:
        (value,) = value.operands
    return value
