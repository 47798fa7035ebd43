"""Converters for the signal-processing ops: Fourier transforms, window functions and the mel filter bank."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx import dynamic_axes
from shoal.formats.onnx.registry import ValueOrAttr, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, apply
from shoal.ops.promotion import one_axis
from shoal.ops.trigonometry import expm1
from shoal.ops.without_kernels import FFT


@converts("DFT")
def dft(
    ctx: NodeContext,
    x: Value,
    length: Size | None,
    axis: ValueOrAttr | None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    def dft_along(signal: Value, dim: int) -> Value:
        size = signal.shape[dim]
        default_length = 2 * (size - 1) if inverse and onesided else size
        op = FFT(default_length if length is None else length, inverse, onesided)
        return ops.moveaxis(apply(op, ops.moveaxis(signal, dim, -2)), -2, dim)

    static_axis = (1 if ctx.opset < 20 else -2) if axis is None else ctx.folded(axis)[0]
    if axis is None or static_axis is not None:
        require((dim := one_axis("DFT", static_axis, x.ndim)) < x.ndim - 1, "axis cannot be the last axis")
        return dft_along(x, dim)
    shape = x.shape[:-1]  # the last axis holds the real and imaginary parts
    result = dft_along(x.reshape(*dynamic_axes.split_at_axis(ctx, shape, axis, x.ndim), x.shape[-1]), 1)
    sizes = ops.where(dynamic_axes.axis_mask(axis, x.ndim)[:-1], result.shape[1], ctx.from_sizes(shape))
    return result.reshape(*ctx.to_sizes(sizes), result.shape[-1])


@converts("STFT")
def stft(
    ctx: NodeContext,
    x: Value,
    step: Size,
    window: Value | None,
    length: Size | None,
    *,
    onesided: bool = True,
) -> Value:
    x = x[..., None] if x.ndim == 2 else x  # PyTorch exports a real signal without the last axis
    require(x.ndim == 3, f"the signal must be [batch, samples, 1 or 2], and it is {x.type}")
    length = (x.shape[1] if window is None else window.size) if length is None else length
    ctx.require_nonnegative(step - 1, "frame_step must be positive")
    starts = ctx.arange((x.shape[1] - length) // step + 1) * step
    frames = ops.take(x, starts[:, None] + ctx.arange(length), 1)
    frames = frames if window is None else frames * window[:, None]
    return apply(FFT(length, False, onesided), frames)


@converts("HannWindow", "BlackmanWindow")
def cosine_window(
    ctx: NodeContext, size: Size, *, output_datatype: DType = DType.float32, periodic: bool = True
) -> Value:
    angles = _angles(ctx, size, periodic)
    hann = 0.5 - 0.5 * ops.cos(angles)
    result = hann if ctx.op_type == "HannWindow" else hann - 0.08 + 0.08 * ops.cos(2 * angles)
    return result.astype(output_datatype)


@converts("HammingWindow")
def hamming_window(
    ctx: NodeContext,
    size: Size,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = DType.float32,
    periodic: bool = True,
) -> Value:
    alpha, beta = (alpha, beta) if ctx.opset >= 29 else (25 / 46, 21 / 46)
    return (alpha - beta * ops.cos(_angles(ctx, size, periodic))).astype(output_datatype)


def _angles(ctx: NodeContext, size: Size, periodic: bool) -> Value:
    return ctx.arange(size).astype(DType.float64) * math.tau / (size if periodic else size - 1)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    ctx: NodeContext,
    bands: Size,
    length: Size,
    rate: Value,
    low_hertz: Value,
    high_hertz: Value,
    *,
    output_datatype: DType = DType.float32,
) -> Value:
    low, high = (ops.log1p(edge.astype(DType.float64).reshape(()) / 700) for edge in (low_hertz, high_hertz))
    hertz = 700 * expm1(low + ctx.arange(bands + 2) * ((high - low) / (bands + 2)))
    edges = ops.floor(hertz * (length + 1) / rate.reshape(()))
    left, peak, right = (edges[start : bands + start] for start in range(3))
    bins = ctx.arange(length // 2 + 1)[:, None]
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return ops.where(bins == peak, 1, ops.maximum(slopes, 0)).astype(output_datatype)
