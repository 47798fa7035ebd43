"""Views, and ops that join or pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from shoal import ops
from shoal.ir import DType, Size, Value, apply
from shoal.ir.sizes import maximum, minimum
from shoal.ops.views import Windows, narrow, spread
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converts


@converts("view.default _unsafe_view squeeze unsqueeze")
def _reshape(at: FxNodeContext, x: Value, *_: object) -> Value:
    return x.reshape(at.shape)


@converts("expand")
def _expand(at: FxNodeContext, x: Value, *_: object, implicit: bool = False) -> Value:
    return ops.broadcast_to(x, at.shape)


@converts("prims.broadcast_in_dim")
def _broadcast_in_dim(at: FxNodeContext, x: Value, shape: object, kept: Sequence[int]) -> Value:
    return _expand(at, ops.expand_dims(x, [axis for axis in range(len(at.shape)) if axis not in kept]))


@converts("permute")
def _permute(at: FxNodeContext, x: Value, axes: Sequence[int]) -> Value:
    return ops.transpose(x, axes)


@converts("t transpose.int")
def _transpose(at: FxNodeContext, x: Value, first: int = 0, second: int = -1) -> Value:
    return x.swapaxes(first, second) if x.ndim else x


@converts("flip prims.rev")
def _flip(at: FxNodeContext, x: Value, axes: Sequence[int]) -> Value:
    return ops.flip(x, axes) if x.ndim else x


def _position(at: FxNodeContext, size: Size, given: Size | None) -> Size:
    """Where a slice starts."""
    if given is None:
        return 0
    return maximum(given + size, 0) if at.is_negative(given) else minimum(given, size)


@converts("slice.Tensor")
def _slice(
    at: FxNodeContext, x: Value, axis: int = 0, start: Size | None = None, end: Any = None, step: Any = 1
) -> Value:
    axis %= x.ndim
    return narrow(x, axis, _position(at, x.shape[axis], start), at.shape[axis], fixed(step))


@converts("select.int")
def _select(at: FxNodeContext, x: Value, axis: int, index: Size) -> Value:
    return narrow(x, axis % x.ndim, index + x.shape[axis] if at.is_negative(index) else index, 1)


@converts("split.Tensor split_with_sizes")
def _split(at: FxNodeContext, x: Value, sizes: object, axis: int = 0) -> list[Value]:
    counts = [part.shape[axis] for part in at.types]
    starts = itertools.accumulate(counts, initial=0)
    return [narrow(x, axis % x.ndim, start, count) for start, count in zip(starts, counts)]


@converts("unfold")
def _unfold(at: FxNodeContext, x: Value, axis: int, size: Size, step: Size) -> Value:
    if x.ndim == 0:
        return x
    windows = apply(Windows((fixed(size),), (fixed(step),), (1,)), ops.moveaxis(x, axis, -1))
    return ops.moveaxis(windows, -2, axis % x.ndim)


@converts("diagonal")
def _diagonal(at: FxNodeContext, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    x = ops.moveaxis(x, (first, second), (-2, -1))
    places = ops.arange(x.graph, at.shape[-1]) * (x.shape[-1] + 1)
    start = offset if offset >= 0 else -offset * x.shape[-1]
    return ops.take(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), places + start, -1)


@converts("diagonal_scatter")
def _diagonal_scatter(
    at: FxNodeContext, x: Value, new: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    x = ops.moveaxis(x, (first, second), (-2, -1))
    start = offset if offset >= 0 else -offset * x.shape[-1]
    places = ops.arange(x.graph, new.shape[-1]) * (x.shape[-1] + 1) + start
    flat = ops.scatter(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), places, new, -1)
    return ops.moveaxis(flat.reshape(x.shape), (-2, -1), (first, second))


@converts("as_strided")
def _as_strided(at: FxNodeContext, x: Value, shape: Any, strides: Any, offset: Size | None = None) -> Value:
    memory = ops.transpose(x, at.operands.storage_order()).reshape(x.size)
    shape, strides = [*map(fixed, shape)], [*map(fixed, strides)]
    return strided(narrow(memory, 0, offset or 0, span_of(shape, strides)), shape, strides)


@converts("as_strided_scatter")
def _as_strided_scatter(
    at: FxNodeContext, x: Value, new: Value, shape: Any, strides: Any, offset: Size | None = None
) -> Value:
    order = at.operands.storage_order()
    stored, places = ops.transpose(x, order), at.value(offset or 0, DType.int64)
    for size, stride in zip(shape, strides):
        places = places[..., None] + ops.arange(x.graph, size) * stride
    memory = ops.scatter(
        stored.reshape(x.size), places.reshape(new.size), at.value(new, x.dtype).reshape(new.size)
    )
    return ops.moveaxis(memory.reshape(stored.shape), range(x.ndim), order)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a tensor's to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def strided(memory: Value, shape: Sequence[int], strides: Sequence[int]) -> Value:
    """A tensor with any strides, as a view of its span. Each axis slides a window over the ones within it."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -strides[axis])
    for axis in order:
        inner = fixed(memory.shape[-1]) - (shape[axis] - 1) * strides[axis]
        memory = apply(Windows((inner,), (strides[axis],), (1,)), memory)
    ordered = ops.transpose(ops.squeeze(memory, -1), [order.index(axis) for axis in moving])
    held = [size if axis in moving else 1 for axis, size in enumerate(shape)]
    return ops.broadcast_to(ordered.reshape(held), tuple(shape))


def fixed(number: object) -> int:
    if not isinstance(number, int):
        raise Unsupported("with these dynamic sizes")
    return number


@converts("cat")
def _concatenate(at: FxNodeContext, parts: Sequence[Value], axis: int = 0) -> Value:
    return ops.concatenate([at.value(part, at.dtype) for part in parts if 0 not in part.shape], axis)


@converts("repeat")
def _repeat(at: FxNodeContext, x: Value, repeats: Sequence[Size]) -> Value:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = x.reshape([size for length in shape for size in (1, length)])
    return ops.broadcast_to(spaced, [size for pair in zip(repeats, shape) for size in pair]).reshape(at.shape)


def _widths(x: Value, widths: Sequence[Size]) -> list[tuple[Size, Size]]:
    """A pair for each axis, from PyTorch's list, which starts at the last."""
    pairs = list(zip(widths[::2], widths[1::2]))[::-1]
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs


@converts("constant_pad_nd")
def _pad(at: FxNodeContext, x: Value, widths: Sequence[Size], fill: Any = 0) -> Value:
    """A negative width cuts."""
    pairs = _widths(x, widths)
    x = ops.pad(x, [[maximum(n, 0) for n in pair] for pair in pairs], "constant", at.value(fill, x.dtype))
    for axis, (before, _) in enumerate(pairs):
        x = narrow(x, axis, maximum(-before, 0), at.shape[axis])
    return x


@converts("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _edge_pad_backward(at: FxNodeContext, d: Value, x: Value, widths: Sequence[Size]) -> list[Value]:
    return at.gradients(lambda x: ops.pad(x, _widths(x, widths), "edge"), [x], d)


@converts("slice_scatter")
def _slice_scatter(
    at: FxNodeContext,
    x: Value,
    new: Value,
    axis: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    axis %= x.ndim
    return pasted(x, ops.cast(new, x.dtype), axis, _position(at, x.shape[axis], start), fixed(step))


def pasted(x: Value, new: Value, axis: int, start: Size, step: int = 1) -> Value:
    """`x` with `new` in place of a slice along one axis."""
    size, count = x.shape[axis], new.shape[axis]
    if count == size:
        return new
    if step == 1:
        parts = [narrow(x, axis, 0, start), new, narrow(x, axis, start + count, size - start - count)]
        return narrow(ops.concatenate([part for part in parts if part.shape[axis] != 0], axis), axis, 0, size)
    starts = [start if position == axis else 0 for position in range(x.ndim)]
    steps = [step if position == axis else 1 for position in range(x.ndim)]
    taken = spread(ops.ones_like(new, "bool", [count]), [start], [step], (size,))
    return ops.where(taken.reshape(size, *[1] * (x.ndim - 1 - axis)), spread(new, starts, steps, x.shape), x)
