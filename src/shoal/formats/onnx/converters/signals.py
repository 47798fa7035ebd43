"""Fourier transforms, and the windows and filter banks that go with them."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx import dynamic_axes
from shoal.formats.onnx.registry import Setting, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_of
from shoal.ir import DType, Size, Value, apply
from shoal.ops.host_ops import FFT
from shoal.ops.operands import one_axis
from shoal.ops.trigonometry import expm1


@converts("DFT")
def transform(
    call: NodeContext,
    x: Value,
    length: Size | None = None,
    axis: Setting | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    def along(signal: Value, place: int) -> Value:
        size = signal.shape[place]
        usual = 2 * (size - 1) if inverse and onesided else size
        op = FFT(usual if length is None else length, bool(inverse), bool(onesided))
        return ops.moveaxis(apply(op, ops.moveaxis(signal, place, -2)), -2, place)

    known = (1 if call.opset < 20 else -2) if axis is None else call.known(axis)[0]
    if axis is None or known is not None:
        require((known := one_axis("DFT", known, x.ndim)) < x.ndim - 1, "the last axis is not the signal's")
        return along(x, known)
    result = along(x.reshape(*dynamic_axes.around(call, x.shape[:-1], axis, x.ndim), x.shape[-1]), 1)
    shape = ops.where(dynamic_axes.marked(axis, x.ndim)[:-1], result.shape[1], call.vector(x.shape[:-1]))
    return result.reshape(*call.sizes(shape), result.shape[-1])


@converts("STFT")
def short_transforms(
    call: NodeContext,
    x: Value,
    step: Size,
    window: Value | None = None,
    length: Size | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports it
    require(x.ndim == 3, f"the signal must be [batch, samples, 1 or 2], and it is {x.type}")
    length = (x.shape[1] if window is None else window.size) if length is None else length
    call.require_nonnegative(step - 1, "frame_step must be positive")
    starts = ops.arange(call.graph, (x.shape[1] - length) // step + 1) * step
    frames = ops.take(x, starts[:, None] + ops.arange(call.graph, length), 1)
    frames = frames if window is None else frames * window[:, None]
    return apply(FFT(length, False, bool(onesided)), frames)


@converts("HannWindow", "BlackmanWindow")
def cosine_window(call: NodeContext, size: Size, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    angles = _angles(call, size, periodic)
    hann = 0.5 - 0.5 * ops.cos(angles)
    result = hann if call.op_type == "HannWindow" else hann - 0.08 + 0.08 * ops.cos(2 * angles)
    return result.astype(dtype_of(output_datatype))


@converts("HammingWindow")
def hamming_window(
    call: NodeContext,
    size: Size,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    alpha, beta = (alpha, beta) if call.opset >= 29 else (25 / 46, 21 / 46)
    return (alpha - beta * ops.cos(_angles(call, size, periodic))).astype(dtype_of(output_datatype))


def _angles(call: NodeContext, size: Size, periodic: int) -> Value:
    return ops.arange(call.graph, size).astype(DType.float64) * math.tau / (size if periodic else size - 1)


@converts("MelWeightMatrix")
def mel_filters(
    call: NodeContext,
    bands: Size,
    length: Size,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    low, high = (ops.log1p(edge.astype(DType.float64).reshape(()) / 700) for edge in (lowest, highest))
    hertz = 700 * expm1(low + ops.arange(call.graph, bands + 2) * ((high - low) / (bands + 2)))
    edges = ops.floor(hertz * (length + 1) / rate.reshape(()))
    left, peak, right = (edges[start : bands + start] for start in range(3))
    bins = ops.arange(call.graph, length // 2 + 1)[:, None]
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return ops.where(bins == peak, 1, ops.maximum(slopes, 0)).astype(dtype_of(output_datatype))
