"""The integer ops of int8 models: matmul and convolution with zero points, and the range for dynamic
quantisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.ir import Array, Checks, DType, Op, Sample, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS
from shoal.ir.sizes import product
from shoal.ops.conv_windows import settings
from shoal.ops.convolution import Conv
from shoal.ops.linalg import Matmul
from shoal.ops.promotion import argument_error
from shoal.ops.reductions import Sum
from shoal.ops.views import broadcast_to, moveaxis, squeeze

BYTES = (DType.uint8, DType.int8)


def _constant_weights_sample(x: Value, zero: Value) -> list[Value]:
    """A test sample with constant 7-bit and 8-bit weights, which compile to different instructions."""
    numbers, graph = np.arange(38 * 19).reshape(38, 19) * 37, x.graph
    seven, eight = graph.constant(numbers % 129 - 64, DType.int8), graph.constant(numbers % 256, DType.uint8)
    return [integer_matmul(x, y, zero, y[0] if y is eight else y[0, 12]) for y in (seven, eight)]


@dataclass(frozen=True)
class IntegerMatmul(Op, stored_as="integer_matmul"):
    """(x - x_zero) @ (y - y_zero) in int32, exactly. A zero point broadcasts along the inner axis."""

    samples = (
        Sample(_constant_weights_sample, [(2, 7, 38), ()], BYTES, -128, 255),
        Sample(lambda *xs: apply(IntegerMatmul(), *xs), [(2, 7, 8), (2, 8, 3), (7, 1), ()], BYTES, -128, 255),
    )

    def infer(
        self, check: Checks, x: TensorType, y: TensorType, x_zero: TensorType, y_zero: TensorType
    ) -> TensorType:
        check.dtype(BYTES, x, x_zero)
        check.dtype(BYTES, y, y_zero)
        result = Matmul().infer(check, TensorType(DType.int32, x.shape), TensorType(DType.int32, y.shape))
        check.broadcasts_to(
            x_zero.shape, (*x.shape[:-1], 1), "a zero point must be one per tensor or per row"
        )
        check.broadcasts_to(
            y_zero.shape, (*y.shape[:-2], 1, y.shape[-1]), "a zero point must be one per column"
        )
        return result

    def reference(self, x: Array, y: Array, x_zero: Array, y_zero: Array) -> Array:
        """Computes the integer matmul in float64, which is exact for these sums and lets NumPy use BLAS."""
        return np.asarray((x.astype(np.float64) - x_zero) @ (y.astype(np.float64) - y_zero)).astype(np.int64)

    def decompose(self, x: Value, y: Value, x_zero: Value, y_zero: Value) -> Value:
        return centred(x, x_zero) @ centred(y, y_zero)


def centred(x: Value, zero: Value) -> Value:
    return x.astype(DType.int32) - zero.astype(DType.int32)


def integer_matmul(x: Value, y: Value, x_zero: Value, y_zero: Value) -> Value:
    """`(x - x_zero) @ (y - y_zero)` in int32. As in `matmul`, a vector is a row on the left or a column on
    the right."""
    result = apply(
        IntegerMatmul(), x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y, x_zero, y_zero
    )
    return squeeze(result, [-2] * (x.ndim == 1) + [-1] * (y.ndim == 1))


def integer_conv(
    x: Value, weights: Value, x_zero: Value, weights_zero: Value, *, groups: int, **sliding: Any
) -> Value:
    """An int8 convolution with an int32 result. The input is padded with its zero point, and each filter may
    have its own zero point."""
    window = weights.shape[2:]
    op = Conv(
        *settings("conv", x, window, sliding["stride"], sliding["dilation"], sliding["padding"]), groups
    )
    if groups < 1 or x_zero.ndim:
        raise argument_error("conv", "it needs a positive number of groups, and one zero point for the input")
    windows, taps = op.windows(x, x_zero), product(window)
    leading, filters, channels = windows.shape[: x.ndim - 1], weights.shape[0] // groups, weights.shape[1]
    patches = windows.reshape(product(leading), taps, groups, channels)
    kernels = weights.reshape(groups, filters, channels, taps)
    zeros = broadcast_to(weights_zero, weights.shape[:1]).reshape(groups, 1, filters)
    if channels == 1 and groups > 1:
        factors = centred(kernels.transpose(2, 3, 0, 1), zeros[:, 0])
        result = apply(Sum((1,)), centred(patches, x_zero) * factors)
    else:
        patches = patches.transpose(2, 0, 1, 3).reshape(groups, product(leading), taps * channels)
        kernels = kernels.transpose(0, 3, 2, 1).reshape(groups, taps * channels, filters)
        result = integer_matmul(patches, kernels, x_zero, zeros).transpose(1, 0, 2)
    return moveaxis(result.reshape(*leading, groups * filters), -1, 1)


@dataclass(frozen=True)
class MinMax(Op, stored_as="extremes"):
    """The minimum and the maximum of a whole tensor. It is one op so that both are found in a single pass."""

    samples = (Sample(lambda x: x.graph.apply(MinMax(), x), [(3, 19)]),)

    def infer(self, check: Checks, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(check.dtype(FLOATS, x), ()),) * 2

    def reference(self, x: Array) -> tuple[Array, ...]:
        return x.min(initial=np.inf), x.max(initial=-np.inf)

    def decompose(self, x: Value) -> tuple[Value, ...]:
        if x.ndim < 2:
            return x.min(), x.max()
        return x.min(-1).min(), x.max(-1).max()
