"""Convolution and pooling."""

from __future__ import annotations

from typing import Any

from shoal import ops
from shoal.formats.onnx import qdq
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.converters.indexing import along, arange_along
from shoal.formats.onnx.registry import Attributes, Integers, Sizes, bind, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, sizes
from shoal.ops.convolution import conv_transpose
from shoal.ops.pooling import MaxPool, sum_pool
from shoal.ops.views import fixed, narrow
from shoal.ops.window import same_padding

_DIRECTIONS = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": -1}


@converts("Conv")
def conv(
    call: NodeContext, x: Value, weights: Value, bias: Value | None = None, *, others: Attributes
) -> Value:
    given = bind(call, conv_settings, others, x, weights)
    result = qdq.conv(call.scope.importer.dequantised, x, weights, **given)
    return ops.conv(x, weights, bias, **given) if result is None else with_bias(result, bias)


@converts("ConvTranspose")
def transposed_conv(
    call: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window = window_of(weights, kernel_shape)
    same = choose("auto_pad", auto_pad, _DIRECTIONS)
    given = settings(x, window, "NOTSET", dilations, pads, strides)
    extras, wanted = output_padding or [0] * len(window), output_shape[-len(window) :]
    fits = len(extras) == len(window) and len(wanted) in (0, len(window))
    require(fits, f"output_padding and output_shape must match the spatial axes of {x.type}")
    lengths, padding = [], []
    for axis, (before, after) in enumerate(given["padding"]):
        size, stride = x.shape[axis + 2], given["stride"][axis]
        whole = (size - 1) * stride + (window[axis] - 1) * given["dilation"][axis] + 1 + extras[axis]
        lengths.append(wanted[axis] if wanted else size * stride if same else whole - before - after)
        if wanted or same:
            spare = sizes.maximum(whole - lengths[-1], 0)
            before = spare // 2 if same > 0 else spare - spare // 2
        padding.append((before, 0))
    given["padding"] = padding
    return with_bias(conv_transpose(x, weights, tuple(lengths), groups=group, **given), bias)


@converts("CausalConvWithState")
def causal_conv(
    call: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    require(x.ndim == weights.ndim == 3 and dilation > 0, "it takes three axes and a positive dilation")
    channels, _, taps = weights.shape
    history = (taps - 1) * dilation
    joined = ops.pad(x, [(0, 0), (0, 0), (history, 0)]) if past is None else ops.concatenate([past, x], 2)
    require(isinstance(channels, int), f"the channels of {weights.type} are dynamic")
    state = narrow(joined, 2, x.shape[2], history)
    if x.shape[2] == 0:
        return [x, state]
    result = ops.conv(widened(joined), weights, bias, dilation=dilation, groups=fixed((channels,))[0])
    gated = choose("activation", activation, {"none": False, "silu": True, "swish": True})
    return [(ops.silu(result) if gated else result).astype(x.dtype), state]


@converts("Col2Im")
def overlay(
    call: NodeContext,
    x: Value,
    image_shape: Sizes,
    block_shape: Sizes,
    *,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    """Adds each element where it belongs. Those that fall on the padding go to a spare place at the end."""
    require(x.ndim == 3, f"it takes [batch, channels * block, blocks], and got {x.type}")
    image, count = ops.zeros_like(x, shape=(1, 1, *image_shape)), len(image_shape)
    given = settings(image, [1] * len(block_shape), "NOTSET", dilations, pads, strides)
    place, inside = call.graph.constant(0), call.graph.constant(True)
    for axis, (size, taps) in enumerate(zip(image_shape, block_shape)):
        stride, dilation, (before, after) = (given[name][axis] for name in ("stride", "dilation", "padding"))
        blocks = (before + size + after - (taps - 1) * dilation - 1) // stride + 1
        tap = arange_along(call, axis, taps, 2 * count)
        block = arange_along(call, count + axis, blocks, 2 * count)
        at = block * stride + tap * dilation - before
        place, inside = place * size + at, inside & (at >= 0) & (at < size)
    batch, channels = x.shape[0], x.shape[1] // sizes.product(block_shape)
    places = ops.where(inside, place, image.size).reshape(place.size)
    sums = ops.zeros_like(x, shape=(batch, channels, image.size + 1))
    sums = ops.scatter(sums, places, x.reshape(batch, channels, place.size), 2, "add")
    return narrow(sums, 2, 0, image.size).reshape(batch, channels, *image_shape)


@converts("MaxPool")
def max_pool(call: NodeContext, x: Value, *, storage_order: int = 0, others: Attributes) -> list[Value]:
    result = ops.max_pool(x, **bind(call, _pool_settings, others, x))
    if call.output_count < 2:
        return [result]
    pool, spatial = result.op, range(2, x.ndim)
    assert isinstance(pool, MaxPool)
    # Windows are walked in row-major order, so the first largest element has the lowest such number.
    numbers = ops.arange(call.graph, x.size).reshape(x.shape)
    windows, taps = pool.windows(x, x.dtype.limits[0]), range(x.ndim - 1, 2 * x.ndim - 3)
    largest = (windows == windows.max(taps, keepdims=True)) | ops.isnan(windows)
    last = DType.int64.limits[1]
    first = ops.moveaxis(ops.where(largest, pool.windows(numbers, last), last).min(taps), -1, 1)
    if choose("storage_order", storage_order, {0: False, 1: True}):
        turned = numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *spatial[::-1])
        first = ops.take(turned, first)
    return [result, first]


@converts("MaxUnpool")
def unpool(
    call: NodeContext,
    x: Value,
    indices: Value,
    output_shape: Sizes = (),
    *,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    given = settings(x, kernel_shape, "NOTSET", (), pads, strides)
    spatial = zip(x.shape[2:], given["stride"], kernel_shape, given["padding"])
    shape = output_shape or [
        *x.shape[:2],
        *((n - 1) * step + taps - sum(ends) for n, step, taps, ends in spatial),
    ]
    zeros = ops.zeros_like(x, shape=(sizes.product(shape),))
    return ops.scatter(zeros, indices.reshape(x.size), x.reshape(x.size)).reshape(shape)


@converts("LpPool")
def norm_pool(call: NodeContext, x: Value, *, p: int = 2, others: Attributes) -> Value:
    require(p > 0, f"p must be positive, and it is {p}")
    sums = sum_pool(abs(widened(x)) ** p, **bind(call, _pool_settings, others, x))
    return (sums ** (1 / p)).astype(x.dtype)


@converts("AveragePool")
def average_pool(call: NodeContext, x: Value, *, count_include_pad: int = 0, others: Attributes) -> Value:
    given = bind(call, _pool_settings, others, x)
    # ONNX's own test case for this and ONNX Runtime give different answers.
    disputed = given["ceil_mode"] and count_include_pad and any(step > 1 for step in given["dilation"])
    require(not disputed, "ceil_mode with both count_include_pad and dilations is not supported")
    return ops.avg_pool(x, count_padding=bool(count_include_pad), **given)


@converts("GlobalAveragePool")
def global_average_pool(call: NodeContext, x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(call: NodeContext, x: Value) -> Value:
    return ops.max(x, range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def global_norm_pool(call: NodeContext, x: Value, *, p: int = 2) -> Value:
    require(p > 0, f"p must be positive, and it is {p}")
    return (ops.sum(abs(widened(x)) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)).astype(x.dtype)


def with_bias(x: Value, bias: Value | None) -> Value:
    """Add a number to each channel."""
    return x if bias is None else x + bias.reshape(along(1, bias.size, x.ndim))


def conv_settings(
    call: NodeContext,
    x: Value,
    weights: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> dict[str, Any]:
    """The attributes of Conv and ConvInteger, as keywords of `ops.conv`."""
    window = window_of(weights, kernel_shape)
    return settings(x, window, auto_pad, dilations, pads, strides) | {"groups": group}


def _pool_settings(
    call: NodeContext,
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> dict[str, Any]:
    """The attributes that the pooling ops share, as keywords of `ops.max_pool`."""
    given = settings(x, kernel_shape, auto_pad, dilations, pads, strides)
    return given | {"window": kernel_shape, "ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET"}


def window_of(weights: Value, kernel_shape: Integers) -> tuple[int, ...]:
    window = weights.shape[2:]
    require(all(isinstance(size, int) for size in window), f"the window of {weights.type} is dynamic")
    require(tuple(kernel_shape) in ((), window), f"kernel_shape {kernel_shape} differs from {weights.type}")
    return fixed(window)


def settings(
    x: Value, window: Integers, auto_pad: str, dilations: Integers, pads: Integers, strides: Integers
) -> dict[str, Any]:
    """The keywords that Shoal's sliding ops share."""
    count = x.ndim - 2
    dilations, strides, pads = dilations or [1] * count, strides or [1] * count, pads or [0] * 2 * count
    fits = len(window) == len(dilations) == len(strides) == count and len(pads) == 2 * count
    require(fits, f"the window, strides, dilations and pads must match the spatial axes of {x.type}")
    require(all(stride > 0 for stride in strides), "the strides must be positive")
    direction = choose("auto_pad", auto_pad, _DIRECTIONS)
    require(auto_pad == "NOTSET" or not any(pads), "it has both pads and auto_pad")
    padding: list[tuple[Size, ...]] = list(zip(pads, pads[count:]))
    if direction:
        reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]
        padding = [pair[::direction] for pair in map(same_padding, x.shape[2:], reach, strides)]
    return {"stride": strides, "dilation": dilations, "padding": padding}
