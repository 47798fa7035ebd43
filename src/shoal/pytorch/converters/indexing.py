"""Reading and writing at indices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal import ops
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import product
from shoal.ops.cumulative import cumsum
from shoal.ops.indexing import ScatterMode
from shoal.ops.views import narrow
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converts
from shoal.pytorch.converters.shapes import pasted

BAD_INDEX = -(2**62)
"""Stands for an index that PyTorch refuses and that Shoal's own check would let through."""

_MODES: dict[str | None, ScatterMode] = {
    None: "set",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _from_the_front(indices: Value) -> Value:
    """Only subscripts may count from the end."""
    return ops.where(indices < 0, BAD_INDEX, ops.cast(indices, DType.int64))


def _with_an_axis(x: Value) -> Value:
    return x if x.ndim else x[None]


def _cut_like(x: Value, indices: Value, but: int | None = None) -> Value:
    for axis, size in enumerate(indices.shape):
        x = x if axis == but else narrow(x, axis, 0, size)
    return x


@converts("embedding")
def _embedding(at: FxNodeContext, table: Value, indices: Value, *_: object) -> Value:
    return ops.take(table, _from_the_front(indices), 0)


@converts("index_select")
def _index_select(at: FxNodeContext, x: Value, axis: int, indices: Value) -> Value:
    return ops.take(_with_an_axis(x), _from_the_front(indices), axis)


@converts("gather")
def _gather(at: FxNodeContext, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, indices = _with_an_axis(x), _with_an_axis(indices)
    return ops.take_along_axis(_cut_like(x, indices, axis % x.ndim), _from_the_front(indices), axis)


@converts("scatter scatter_reduce")
def _scatter(
    at: FxNodeContext,
    x: Value,
    axis: int,
    indices: Value,
    new: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if 0 in indices.shape:
        return x
    x, indices = _with_an_axis(at.value(x)), _from_the_front(_with_an_axis(indices))
    axis, new, mode = axis % x.ndim, at.value(new), _MODES[reduce]
    new = _cut_like(new, indices) if new.ndim else new
    start = part = _cut_like(x, indices, axis)
    if not include_self:
        low, high = x.dtype.limits
        nothing = {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[mode]
        start = ops.scatter(part, indices, nothing, axis)
    result = ops.scatter(start, indices, new, axis, mode)
    if reduce == "mean":
        counts = ops.maximum(ops.scatter(ops.full_like(part, int(include_self)), indices, 1, axis, "add"), 1)
        result = result / counts if x.dtype.kind == "f" else result // counts
    for cut in (position for position in range(x.ndim) if position != axis):
        whole = x
        for later in (position for position in range(cut + 1, x.ndim) if position != axis):
            whole = narrow(whole, later, 0, result.shape[later])
        result = pasted(whole, result, cut, 0)
    return result


@converts("scatter_add")
def _scatter_add(at: FxNodeContext, x: Value, axis: int, indices: Value, new: Value) -> Value:
    return _scatter(at, x, axis, indices, new, "add")


@converts("masked_scatter")
def _masked_scatter(at: FxNodeContext, x: Value, mask: Value, source: Value) -> Value:
    if 0 in source.shape:
        raise Unsupported("from an empty tensor")
    mask = ops.broadcast_to(mask, at.shape)
    earlier = cumsum(ops.cast(mask, DType.int64).reshape(mask.size), 0, exclusive=True).reshape(mask.shape)
    return ops.where(mask, ops.take(source, ops.where(mask, earlier, 0)), x)


@converts("histc")
def _histogram(at: FxNodeContext, x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    """Mixtures of experts count their tokens with it."""
    if not isinstance(min, int | float) or not isinstance(max, int | float) or not min < max:
        raise Unsupported("without a fixed range")
    x = at.value(x).reshape(x.size)
    inside = (x >= min) & (x <= max)
    places = ops.minimum(
        ops.cast(ops.where(inside, (x - min) * bins / (max - min), 0), DType.int64), bins - 1
    )
    counts = ops.broadcast_to(at.value(0, DType.int64), at.shape)
    return ops.scatter(counts, places, ops.cast(inside, DType.int64), 0, "add")


class _Subscript(NamedTuple):
    """Index tensors on several axes as one, on a tensor with those axes joined."""

    order: list[int]
    """The tensor's axes, with the indexed ones together where PyTorch puts their result."""
    joined: Value
    axis: int
    indices: Value


def _subscript(x: Value, given: Sequence[Value | None]) -> _Subscript:
    chosen = {axis: indices for axis, indices in enumerate(given) if indices is not None}
    if any(indices.dtype in (DType.bool, DType.uint8) for indices in chosen.values()):
        raise Unsupported("with a mask")
    axes = list(chosen)
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [axis for axis in range(x.ndim) if axis not in chosen]
    order[place:place] = axes
    sizes, moved = [x.shape[axis] for axis in axes], ops.transpose(x, order)
    joined = moved.reshape(*moved.shape[:place], product(sizes), *moved.shape[place + len(axes) :])
    indices = [ops.cast(each, DType.int64) for each in chosen.values()]
    return _Subscript(order, joined, place, indices[0] if len(axes) == 1 else _flat_index(indices, sizes))


def _flat_index(indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    indices = [ops.where(each < 0, each + size, each) for each, size in zip(indices, sizes)]
    inside = functools.reduce(operator.and_, ((each >= 0) & (each < n) for each, n in zip(indices, sizes)))
    flat = indices[0]
    for each, size in zip(indices[1:], sizes[1:]):
        flat = flat * size + each
    return ops.where(inside, flat, BAD_INDEX)


@converts("index.Tensor _unsafe_index")
def _index(at: FxNodeContext, x: Value, given: Sequence[Value | None]) -> Value:
    _, joined, axis, indices = _subscript(x, given)
    return ops.take(joined, indices, axis)


@converts("index_put _unsafe_index_put")
def _index_put(
    at: FxNodeContext, x: Value, given: Sequence[Value | None], new: Value, accumulate: bool = False
) -> Value:
    x, new = (at.value(each, None if accumulate else at.dtype) for each in (x, new))
    *skipped, mask = given
    if mask is not None and mask.dtype is DType.bool and new.size == 1 and all(n is None for n in skipped):
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
        return ops.where(mask, x + new.reshape(()) if accumulate else new.reshape(()), x)
    order, joined, axis, indices = _subscript(x, given)
    ahead, behind = joined.shape[:axis], joined.shape[axis + 1 :]
    shape = (*ahead, *indices.shape, *behind)
    new = ops.broadcast_to(new.reshape(new.shape[max(new.ndim - len(shape), 0) :]), shape)
    new, mode = new.reshape(*ahead, indices.size, *behind), _MODES["add" if accumulate else None]
    result = ops.scatter(joined, indices.reshape(indices.size), new, axis, mode)
    return ops.moveaxis(result.reshape([x.shape[axis] for axis in order]), range(x.ndim), order)
