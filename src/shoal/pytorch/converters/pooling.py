"""Converters for 2-D and 3-D max, average and adaptive pooling, and for their backward ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal import ops
from shoal.ir import Size, Value
from shoal.ir.sizes import product
from shoal.ops.pooling import MaxPool
from shoal.pytorch.converters.registry import FxContext, Unsupported, converts, upcast

_NOT_MAX = np.iinfo(np.int32).max


def _spatial_rank(ctx: FxContext) -> int:
    return 3 if "3d" in str(ctx.node.target) else 2


def _batched(ctx: FxContext, x: Value) -> Value:
    """Add a batch axis to a pooling input that has none. PyTorch accepts inputs with and without one."""
    return x if x.ndim == _spatial_rank(ctx) + 2 else x[None]


def _per_axis(rank: int, window: Any, stride: Any, *others: Any) -> list[list[int]]:
    lists = ([item] if isinstance(item, int) else list(item) for item in (window, stride or window, *others))
    return [item * rank if len(item) == 1 else item for item in lists]


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    ctx: FxContext,
    x: Value,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    x, rank = _batched(ctx, x), _spatial_rank(ctx)
    window, stride, padding, dilation = _per_axis(rank, window, stride, padding, dilation)
    result = ops.max_pool(x, window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
    pool = result.op
    assert isinstance(pool, MaxPool)
    windows, taps = pool.windows(x, x.dtype.limits[0]), range(rank + 1, 2 * rank + 1)
    keys = _argmax_keys(windows, ops.expand_dims(ops.moveaxis(result, 1, -1), taps), pool.flat_indices(x))
    return [result, ops.moveaxis(_index_from_key(keys.min(taps)), -1, 1)]


def _argmax_keys(x: Value, largest: Value, indices: Value) -> Value:
    """Encode indices as keys whose minimum is PyTorch's argmax: the last NaN, or else the first maximum."""
    return ops.where(ops.isnan(x), ~indices, ops.where(x == largest, indices, _NOT_MAX))


def _index_from_key(key: Value) -> Value:
    return ops.where(key < 0, ~key, key)


@converts("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
@converts("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _max_pool_backward(ctx: FxContext, grad: Value, x: Value, *rest: Any) -> Value:
    def flat(image: Value) -> Value:
        """Reshape an image to [batch, pixels, channels], which matches its channels-last memory layout."""
        image = _batched(ctx, image)
        return image.reshape(*image.shape[:2], product(image.shape[2:])).swapaxes(1, 2)

    grad_x = ops.scatter(ops.zeros_like(flat(upcast(x))), flat(rest[-1]), flat(upcast(grad)), 1, "add")
    return grad_x.swapaxes(1, 2).reshape(x.shape)


@converts("avg_pool2d avg_pool3d")
def _avg_pool(
    ctx: FxContext,
    x: Value,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor is not None or x.dtype.kind != "f":
        raise Unsupported("on integers or with a divisor")
    x = _batched(ctx, x)
    window, stride, padding = _per_axis(_spatial_rank(ctx), window, stride, padding)
    return ops.avg_pool(
        x, window, stride=stride, padding=padding, ceil_mode=ceil_mode, count_padding=count_padding
    )


@converts("avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(ctx: FxContext, grad: Value, x: Value, *args: Any) -> list[Value]:
    return ctx.vjp(lambda x: _avg_pool(ctx, x, *args), [x], grad)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(ctx: FxContext, x: Value, sizes: Sequence[Size]) -> Value:
    x = upcast(x)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        x = _adaptive_mean(x, axis, size)
    return x


def _adaptive_windows(x: Value, axis: int, size: Size) -> tuple[Value, Value]:
    """Return the input indices of the `size` adaptive pooling windows along an axis, and a validity mask.

    Both have a row per window. A short window is padded by repeating its last index, with False in the mask.
    """
    length, window = x.shape[axis], ops.arange(x.graph, size)[:, None]
    start, end = window * length // size, ((window + 1) * length + (size - 1)) // size
    indices = start + ops.arange(x.graph, length // size + 2)
    return ops.minimum(indices, end - 1), indices < end


def _adaptive_mean(x: Value, axis: int, size: Size) -> Value:
    if (length := x.shape[axis]) % size == 0:
        return x.reshape(*x.shape[:axis], size, length // size, *x.shape[axis + 1 :]).mean(axis + 1)
    indices, valid = _adaptive_windows(x, axis, size)
    valid = valid.reshape(*valid.shape, *[1] * (x.ndim - 1 - axis))
    return ops.where(valid, ops.take(x, indices, axis), 0).sum(axis + 1) / valid.sum(1)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(ctx: FxContext, x: Value, sizes: Sequence[Size]) -> list[Value]:
    first = x.ndim - len(sizes)
    argmax = ops.broadcast_to(ops.arange(x.graph, product(x.shape[first:])).reshape(x.shape[first:]), x.shape)
    for axis, size in enumerate(sizes, first):
        indices = _adaptive_windows(x, axis, size)[0]
        windows = ops.take(x, indices, axis)
        keys = _argmax_keys(windows, windows.max(axis + 1, keepdims=True), ops.take(argmax, indices, axis))
        argmax = _index_from_key(keys.min(axis + 1))
        x = windows.max(axis + 1)
    return [x, argmax]


@converts("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(ctx: FxContext, grad: Value, x: Value) -> list[Value]:
    return ctx.vjp(lambda x: _adaptive_avg_pool(ctx, x, grad.shape[-_spatial_rank(ctx) :]), [x], grad)
