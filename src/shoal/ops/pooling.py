"""Max pooling and average pooling."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from shoal.ir import Array, Checks, DType, RuleContext, Sample, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS, NUMBERS
from shoal.ir.sizes import ceil_divide, maximum, minimum, product
from shoal.ops.concat import pad
from shoal.ops.conv_windows import Padding, PerAxis, WindowOp, fold_batch, settings
from shoal.ops.creation import arange
from shoal.ops.logic import isnan, where
from shoal.ops.promotion import as_value, promoted
from shoal.ops.transform_rules import Linear
from shoal.ops.views import expand_dims, moveaxis, ones_like

Pool = TypeVar("Pool", bound=WindowOp)


class MaxPool(WindowOp, stored_as="max_pool"):
    samples = (
        Sample(lambda x: max_pool(x, 3, stride=2, padding=1), [(2, 9, 7, 8)], NUMBERS),
        Sample(lambda x: max_pool(x, 2, dilation=2, ceil_mode=True), [(1, 3, 12)]),
    )

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return TensorType(check.dtype(NUMBERS, x), (*x.shape[:2], *self.positions(check, x)))

    def reference(self, x: Array) -> Array:
        windows = self.reference_windows(x, DType(x.dtype.name).limits[0])
        return np.asarray(windows.max(tuple(range(x.ndim, windows.ndim))))

    def decompose(self, x: Value) -> Value:
        windows = self.windows(x, x.dtype.limits[0])
        return moveaxis(windows.max(range(x.ndim - 1, windows.ndim - 1)), -1, 1)

    def vjp(self, at: RuleContext, d: Value) -> list[Value]:
        return [self.col2im(where(self._chosen(at), _per_window(d), 0), *at.operands)]

    def jvp(self, at: RuleContext, dx: Value) -> Value:
        chosen = where(self._chosen(at), self.windows(dx, 0), 0)
        return moveaxis(chosen.sum(range(dx.ndim - 1, chosen.ndim - 1)), -1, 1)

    def batch(self, at: RuleContext, x: Value) -> Value:
        return fold_batch(self, x)

    def flat_indices(self, x: Value) -> Value:
        """The flat index into the image of each element of each pooling window. Padding gets the largest
        int32."""
        indices = arange(x.graph, product(x.shape[2:])).astype(DType.int32)
        return self.windows(indices.reshape(1, 1, *x.shape[2:]), DType.int32.limits[1])

    def _chosen(self, at: RuleContext) -> Value:
        """A mask of the first maximum in each pooling window. Padding is ordered last, so it loses a tie at
        -inf."""
        (x,), last = at.operands, DType.int32.limits[1]
        if all(width == 0 for width in self.before + self.after):
            order = arange(x.graph, product(self.window)).astype(DType.int32).reshape(*self.window, 1)
        else:
            order = self.flat_indices(x)
        windows = self.windows(x, x.dtype.limits[0])
        largest = where((windows == _per_window(at.result)) | isnan(windows), order, last)
        return order == largest.min(range(x.ndim - 1, windows.ndim - 1), keepdims=True)


class SumPool(WindowOp, Linear, stored_as="sum_pool"):
    samples = (
        Sample(lambda x: avg_pool(x, 3, stride=2, padding=1, count_padding=False), [(2, 9, 7, 8)]),
        Sample(lambda x: avg_pool(x, 2, padding=1, ceil_mode=True), [(1, 2, 5, 4, 3)]),
    )

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return TensorType(check.dtype(FLOATS, x), (*x.shape[:2], *self.positions(check, x)))

    def reference(self, x: Array) -> Array:
        windows = self.reference_windows(x, 0)
        return np.asarray(windows.sum(tuple(range(x.ndim, windows.ndim))))

    def decompose(self, x: Value) -> Value:
        windows = self.windows(x, 0)
        return moveaxis(windows.sum(range(x.ndim - 1, windows.ndim - 1)), -1, 1)

    def vjp(self, at: RuleContext, d: Value) -> list[Value]:
        return [self.col2im(_per_window(d), *at.operands)]

    def batch(self, at: RuleContext, x: Value) -> Value:
        return fold_batch(self, x)


def _per_window(pooled: Value) -> Value:
    """Reshapes a pooling result [batch, channels, *positions] so that it broadcasts against its windows."""
    return expand_dims(moveaxis(pooled, 1, -1), range(pooled.ndim - 1, 2 * pooled.ndim - 3))


def max_pool(
    x: Value,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window of [batch, channels, *spatial]. The default stride is the window."""
    x = as_value(x)
    op = MaxPool(*settings("max_pool", x, window, window if stride is None else stride, dilation, padding))
    return apply(_rounded_up(op, x) if ceil_mode else op, x)


def sum_pool(
    x: Value, window: PerAxis, *, stride: PerAxis, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> Value:
    op = SumPool(*settings("sum_pool", x, window, stride, dilation, padding))
    return apply(_rounded_up(op, x) if ceil_mode else op, x)


def avg_pool(
    x: Value,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Value:
    """The mean of each window. Padding counts as zeros, or with `count_padding=False` not at all."""
    (given,) = promoted(x, floating=True)
    x = given.astype(given.dtype.widened)
    plain = SumPool(*settings("avg_pool", x, window, window if stride is None else stride, dilation, padding))
    op = _rounded_up(plain, x) if ceil_mode else plain
    if op == plain and (count_padding or all(width == 0 for width in op.before + op.after)):
        return (apply(op, x) / product(op.window)).astype(given.dtype)
    counted = ones_like(x, shape=(1, 1, *x.shape[2:]))
    counted = pad(counted, [(0, 0), (0, 0), *zip(op.before, plain.after)], constant_values=int(count_padding))
    overhang = tuple(wide - narrow for wide, narrow in zip(op.after, plain.after))
    counts = apply(replace(op, before=(0,) * len(overhang), after=overhang), counted)
    return (apply(op, x) / counts).astype(given.dtype)


def _rounded_up(op: Pool, x: Value) -> Pool:
    """Implements `ceil_mode`: adds padding for a last, partial window, if that window starts inside the
    input."""
    after = []
    for length, front, back, reach, stride in zip(
        x.shape[2:], op.before, op.after, op.view.reach, op.strides
    ):
        last = minimum(ceil_divide(front + length + back - reach, stride), (front + length - 1) // stride)
        after.append(maximum(last * stride + reach - front - length, 0))
        after[-1] = maximum(after[-1], minimum(back, after[-1] + stride - 1))
    return replace(op, after=tuple(after))
