"""Products, convolution and norms, each kept whole, with its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal import ops
from shoal.ir import Shape, Size, Value
from shoal.ir.sizes import product
from shoal.ops.convolution import conv_transpose
from shoal.ops.normalization import LayerNorm, RmsNorm
from shoal.pytorch.converters.elementwise import scaled
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converts, wide


@converts("mm.default bmm.default mv dot")
def _matmul(at: FxNodeContext, x: Value, y: Value) -> Value:
    return wide(x) @ wide(y)


@converts("addmm.default baddbmm.default addmv")
def _add_matmul(at: FxNodeContext, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    result = scaled(at, _matmul(at, x, y), alpha)
    return result if isinstance(beta, int | float) and beta == 0 else result + scaled(at, bias, beta)


@converts("_trilinear")
def _trilinear(at: FxNodeContext, *arguments: Any) -> Value:
    """Three tensors, the axes to add to each, and the axes along which to sum their product."""
    x, y, z = (ops.expand_dims(wide(each), axes) for each, axes in zip(arguments[:3], arguments[3:6]))
    return (x * y * z).sum(arguments[6])


def _per_channel(vector: Value, x: Value) -> Value:
    return wide(vector).reshape(vector.size, *[1] * (x.ndim - 2))


def _all_but_channels(x: Value) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _convolve(x: Value, weights: Value, shape: Shape, *settings: Any) -> Value:
    """`shape` is that of the result."""
    *steps, transposed, _, groups = settings
    stride, padding, dilation = (list(each) * (x.ndim - 2) if len(each) == 1 else each for each in steps)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return conv_transpose(x, weights, shape[2:], **options) if transposed else ops.conv(x, weights, **options)


@converts("convolution")
def _convolution(at: FxNodeContext, x: Value, weights: Value, bias: Value | None, *settings: Any) -> Value:
    if x.dtype.kind != "f":
        raise Unsupported("on integers")
    result = _convolve(wide(x), wide(weights), at.shape, *settings)
    return result if bias is None else result + _per_channel(bias, x)


@converts("convolution_backward")
def _convolution_backward(at: FxNodeContext, d: Value, x: Value, weights: Value, *rest: Any) -> list[Value]:
    _bias_shape, *settings, _wanted = rest
    found = at.gradients(lambda x, weights: _convolve(x, weights, d.shape, *settings), [x, weights], d)
    return [*found, wide(d).sum(_all_but_channels(d))]


def _last_axes(x: Value, shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape), x.ndim))


def _affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    x = x if weight is None else x * wide(weight)
    return x if bias is None else x + wide(bias)


@converts("native_layer_norm")
def _layer_norm(
    at: FxNodeContext, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    x, axes = wide(x), _last_axes(x, shape)
    result = _affine(ops.layer_norm(x, axis=axes, eps=eps), weight, bias)
    return [result, ops.mean(x, axes, keepdims=True), LayerNorm(axes, eps).statistics(x)[1]]


@converts("native_layer_norm_backward")
def _layer_norm_backward(
    at: FxNodeContext,
    d: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    inverse: Value,
    weight: Value | None,
    *_: Any,
) -> list[Value]:
    d, normal, rows = wide(d), (wide(x) - wide(mean)) * wide(inverse), range(x.ndim - len(shape))
    by_input = LayerNorm(_last_axes(x, shape), 0).projected(_affine(d, weight), normal) * wide(inverse)
    return [by_input, (d * normal).sum(rows), d.sum(rows)]


@converts("_fused_rms_norm")
def _rms_norm(
    at: FxNodeContext, x: Value, shape: Sequence[Size], weight: Value | None, eps: float | None
) -> list[Value]:
    x, axes = wide(x), _last_axes(x, shape)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return [_affine(ops.rms_norm(x, axis=axes, eps=eps), weight), RmsNorm(axes, eps).statistics(x)[1]]


@converts("_weight_norm_interface")
def _weight_norm(at: FxNodeContext, direction: Value, length: Value, axis: int = 0) -> list[Value]:
    """PyTorch's decomposition would round the norms to float16, whose range they may leave."""
    x = wide(direction)
    norms = ops.sqrt((x * x).sum([n for n in range(x.ndim) if n != axis % x.ndim], keepdims=True))
    return [x * (wide(length).reshape(norms.shape) / norms), norms]


@converts("_weight_norm_interface_backward")
def _weight_norm_backward(
    at: FxNodeContext, d: Value, direction: Value, length: Value, norms: Value, axis: int
) -> list[Value]:
    d, direction = wide(d), wide(direction)
    along = (d * direction).sum([n for n in range(d.ndim) if n != axis % d.ndim], keepdims=True)
    length, norms = (wide(x).reshape(along.shape) for x in (length, norms))
    return [length / norms * (d - direction * (along / (norms * norms))), along / norms]


def _channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(x, *(each if each is None else _per_channel(each, x) for each in (weight, bias)))


@converts("native_group_norm")
def _group_norm(
    at: FxNodeContext, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> list[Value]:
    *_, groups, eps = settings
    grouped = wide(x).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    axes = tuple(range(2, grouped.ndim))
    result = _channel_affine(ops.layer_norm(grouped, axis=axes, eps=eps).reshape(x.shape), weight, bias)
    return [result, ops.mean(grouped, axes, keepdims=True), LayerNorm(axes, eps).statistics(grouped)[1]]


def _normalised(x: Value, mean: Value, inverse: Value, weight: Value | None, bias: Value | None) -> Value:
    scale = _affine(inverse, weight)
    return _channel_affine(wide(x) - _per_channel(mean, x), scale, bias)


@converts("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    at: FxNodeContext,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    _: float,
    eps: float,
) -> list[Value]:
    result = _normalised(x, mean, ops.rsqrt(wide(var) + eps), weight, bias)
    return [result, *(at.filled(0, unused) for unused in at.types[1:3])]


@converts("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def _batch_norm(
    at: FxNodeContext, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value]:
    """The results end with the new running statistics, if there are any."""
    *running, training, momentum, eps = rest
    if not training:
        return [*_frozen_batch_norm(at, x, weight, bias, running[0], running[1], momentum, eps), *running]
    x, axes = wide(x), _all_but_channels(x)
    mean, var = ops.mean(x, axes), ops.var(x, axes)
    inverse, count = ops.rsqrt(var + eps), at.value(product(x.shape[axis] for axis in axes))
    seen = (mean, var * (count / (count - 1)))
    updated = [wide(old) * (1 - momentum) + new * momentum for old, new in zip(running, seen)]
    return [_normalised(x, mean, inverse, weight, bias), mean, inverse, *updated]
