"""Pooling and its gradients, over any number of spatial axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal import ops
from shoal.ir import Size, Value
from shoal.ir.sizes import product
from shoal.ops.pooling import MaxPool
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converts, wide

_NOWHERE = np.iinfo(np.int32).max


def _batched(x: Value, count: int) -> Value:
    """PyTorch lets the batch axis be left out."""
    return x if x.ndim == count + 2 else x[None]


def _per_axis(count: int, window: Any, stride: Any, *others: Any) -> list[list[int]]:
    listed = ([each] if isinstance(each, int) else list(each) for each in (window, stride or window, *others))
    return [each * count if len(each) == 1 else each for each in listed]


def _max_pool(
    count: int,
    at: FxNodeContext,
    x: Value,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    x = _batched(x, count)
    window, stride, padding, dilation = _per_axis(count, window, stride, padding, dilation)
    result = ops.max_pool(x, window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
    pool = result.op
    assert isinstance(pool, MaxPool)
    windows, taps = pool.windows(x, x.dtype.limits[0]), range(count + 1, 2 * count + 1)
    ranks = _ranks(windows, ops.expand_dims(ops.moveaxis(result, 1, -1), taps), pool.flat_indices(x))
    return [result, ops.moveaxis(_index_of(ranks.min(taps)), -1, 1)]


def _ranks(x: Value, largest: Value, indices: Value) -> Value:
    """Numbers whose minimum is at the element that PyTorch picks: the last NaN, or else the first largest."""
    return ops.where(ops.isnan(x), ~indices, ops.where(x == largest, indices, _NOWHERE))


def _index_of(rank: Value) -> Value:
    return ops.where(rank < 0, ~rank, rank)


def _max_pool_backward(count: int, at: FxNodeContext, d: Value, x: Value, *rest: Any) -> Value:
    def flat(each: Value) -> Value:
        """[batch, places, channels], which is how they lie."""
        each = _batched(each, count)
        return each.reshape(*each.shape[:2], product(each.shape[2:])).swapaxes(1, 2)

    spread = ops.scatter(ops.zeros_like(flat(wide(x))), flat(rest[-1]), flat(wide(d)), 1, "add")
    return spread.swapaxes(1, 2).reshape(x.shape)


def _avg_pool(
    count: int,
    at: FxNodeContext,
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
    window, stride, padding = _per_axis(count, window, stride, padding)
    return ops.avg_pool(
        _batched(x, count),
        window,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_padding=count_padding,
    )


def _avg_pool_backward(count: int, at: FxNodeContext, d: Value, x: Value, *settings: Any) -> list[Value]:
    return at.gradients(lambda x: _avg_pool(count, at, x, *settings), [x], d)


def _adaptive_avg_pool(at: FxNodeContext, x: Value, sizes: Sequence[Size]) -> Value:
    x = wide(x)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        x = _adaptive_mean(x, axis, size)
    return x


def _stretches(x: Value, axis: int, size: Size) -> tuple[Value, Value]:
    """The [size, longest] places of `size` stretches that cover an axis, and which are not mere repeats."""
    length, number = x.shape[axis], ops.arange(x.graph, size)[:, None]
    start, end = number * length // size, ((number + 1) * length + (size - 1)) // size
    places = start + ops.arange(x.graph, length // size + 2)
    return ops.minimum(places, end - 1), places < end


def _adaptive_mean(x: Value, axis: int, size: Size) -> Value:
    if (length := x.shape[axis]) % size == 0:
        return x.reshape(*x.shape[:axis], size, length // size, *x.shape[axis + 1 :]).mean(axis + 1)
    places, counted = _stretches(x, axis, size)
    counted = counted.reshape(*counted.shape, *[1] * (x.ndim - 1 - axis))
    return ops.where(counted, ops.take(x, places, axis), 0).sum(axis + 1) / counted.sum(1)


def _adaptive_max_pool(at: FxNodeContext, x: Value, sizes: Sequence[Size]) -> list[Value]:
    first = x.ndim - len(sizes)
    indices = ops.broadcast_to(
        ops.arange(x.graph, product(x.shape[first:])).reshape(x.shape[first:]), x.shape
    )
    for axis, size in enumerate(sizes, first):
        places = _stretches(x, axis, size)[0]
        taken = ops.take(x, places, axis)
        ranks = _ranks(taken, taken.max(axis + 1, keepdims=True), ops.take(indices, places, axis))
        indices = _index_of(ranks.min(axis + 1))
        x = taken.max(axis + 1)
    return [x, indices]


def _adaptive_avg_pool_backward(count: int, at: FxNodeContext, d: Value, x: Value) -> list[Value]:
    return at.gradients(lambda x: _adaptive_avg_pool(at, x, d.shape[-count:]), [x], d)


def _register(count: int) -> None:
    converts(f"_adaptive_avg_pool{count}d")(_adaptive_avg_pool)
    converts(f"adaptive_max_pool{count}d")(_adaptive_max_pool)
    counting: dict[str, Callable[..., Any]] = {
        f"max_pool{count}d_with_indices": _max_pool,
        f"max_pool{count}d_with_indices_backward adaptive_max_pool{count}d_backward": _max_pool_backward,
        f"avg_pool{count}d": _avg_pool,
        f"avg_pool{count}d_backward": _avg_pool_backward,
        f"_adaptive_avg_pool{count}d_backward": _adaptive_avg_pool_backward,
    }
    for names, converter in counting.items():
        converts(names)(functools.partial(converter, count))


_register(2)
_register(3)
