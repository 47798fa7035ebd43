"""Reshaping, slicing, joining and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from shoal import ops
from shoal.formats.onnx import dynamic_axes
from shoal.formats.onnx.broadcasting import stretched_along
from shoal.formats.onnx.registry import Integers, Setting, Sizes, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, sizes
from shoal.ops.concat import fold_index
from shoal.ops.cumulative import cumsum
from shoal.ops.operands import many_axes, one_axis
from shoal.ops.views import narrow, slice_axis

_FAR = 2**31 - 1
"""Exporters write a bound of at least this magnitude to mean "all the way"."""
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""In ONNX Runtime these ends mean "all the way" even when the step is negative."""


@converts("Reshape")
def reshape(call: NodeContext, x: Value, shape: Setting, *, allowzero: int = 0) -> Value:
    wanted = _integers(call, shape, "shape")
    if not allowzero:
        require(0 not in wanted[x.ndim :], f"a 0 in {wanted} has no size of {x.type} to copy")
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if None in wanted:
        if not allowzero:
            shape = ops.where(shape == 0, call.vector([*x.shape, *[0] * len(wanted)][: len(wanted)]), shape)
        rest = ops.prod(ops.where(shape == -1, 1, shape))
        wanted = _filled_in(call, wanted, ops.where(shape == -1, call.vector([x.size]) // rest, shape))
    return ops.reshape(x, wanted)


def _integers(call: NodeContext, operand: Value, name: str) -> list[Any]:
    require(operand.dtype.kind in "iu", f"{name!r} must hold integers, and it is {operand.type}")
    return call.known(operand)


def _filled_in(call: NodeContext, known: Sequence[Size | None], computed: Value) -> list[Size]:
    """The sizes that are known, with a run's for the rest."""
    places = [place for place, size in enumerate(known) if size is None]
    measured = iter(call.sizes(ops.take(computed, places)))
    return [next(measured) if size is None else size for size in known]


@converts("Flatten")
def flatten(call: NodeContext, x: Value, *, axis: int = 1) -> Value:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for {x.type}")
    return x.reshape(sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:]))


@converts("Squeeze")
def squeeze(call: NodeContext, x: Value, axes: Setting | None = None) -> Value:
    if axes is None or call.is_known(axes):
        return ops.squeeze(x, None if axes is None else call.known(axes) or None)
    kept = ~dynamic_axes.marked(axes, x.ndim)
    return x.reshape(
        call.sizes(dynamic_axes.compacted(call.vector(x.shape), kept, x.ndim - dynamic_axes.count(axes)))
    )


@converts("Unsqueeze")
def unsqueeze(call: NodeContext, x: Value, axes: Setting) -> Value:
    if call.is_known(axes):
        return ops.expand_dims(x, call.known(axes))
    added = dynamic_axes.marked(axes, x.ndim + dynamic_axes.count(axes))
    source = ops.where(added, 0, cumsum((~added).astype(DType.int64), 0))
    return x.reshape(call.sizes(ops.take(call.vector([1, *x.shape]), source, 0)))


@converts("Transpose")
def transpose(call: NodeContext, x: Value, *, perm: Integers | None = None) -> Value:
    return ops.transpose(x, perm)


@converts("Expand")
def expand(call: NodeContext, x: Value, shape: Value) -> Value:
    """Both ways: a 1 in `shape` keeps the operand's size."""
    wanted = _integers(call, shape, "shape")
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    ahead, behind = own[: len(own) - len(wanted)], own[len(own) - len(wanted) :]
    result = [size if target == 1 else target for size, target in zip(behind, wanted)]
    if None in result:
        result = _filled_in(call, result, ops.where(shape == 1, call.vector(behind), shape))
        # A fixed size other than 1 stays as it is, and is worth more than its new name.
        for place, old in enumerate(behind):
            if isinstance(old, int) and old != 1 and old != result[place]:
                call.require_zero(result[place] - old, f"{x.type} does not broadcast to {tuple(result)}")
                result[place] = old
    whole = (*ahead, *result)
    for axis in range(-x.ndim, 0):
        x = stretched_along(call, x, axis, whole[axis])
    return ops.broadcast_to(x, whole)


@converts("Tile")
def tile(call: NodeContext, x: Value, repeats: Sizes) -> Value:
    require(len(repeats) == x.ndim, f"{x.type} needs a number of repeats per axis, and got {repeats}")
    for axis, count in enumerate(repeats):
        if count != 1:
            outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = ops.broadcast_to(ops.expand_dims(x, axis), (*outer, count, size, *inner))
            x = copies.reshape((*outer, count * size, *inner))
    return x


@converts("Concat")
def concatenate(call: NodeContext, first: Value, *rest: Value, axis: int) -> Value:
    return ops.concatenate([first, *rest], axis) if rest else first


@converts("Split")
def split_up(
    call: NodeContext, x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = one_axis("Split", axis, x.ndim), call.output_count
    require(count and num_outputs in (None, count), f"num_outputs is {num_outputs}, with {count} outputs")
    if not split:
        part = sizes.ceil_divide(x.shape[axis], count)
        split = [*[part] * (count - 1), x.shape[axis] - part * (count - 1)]
    require(len(split) == count, f"it has {count} outputs, and {len(split)} sizes")
    return split_by_lengths(call, x, axis, split)


def split_by_lengths(call: NodeContext, x: Value, axis: int, lengths: Sizes) -> list[Value]:
    call.require_nonnegative(sizes.total(lengths) - x.shape[axis], "the parts do not cover the axis")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths)]


@converts("Slice")
def slice_axes(
    call: NodeContext,
    x: Value,
    starts: Setting,
    ends: Setting,
    axes: Setting | None = None,
    steps: Value | None = None,
) -> Value:
    count = dynamic_axes.count(starts)
    axes = call.vector(range(count)) if axes is None else axes
    steps = call.vector([1] * count) if steps is None else steps
    require(ends.size == axes.size == steps.size == count, "starts, ends, axes and steps differ in length")
    if not call.is_known(axes):
        defaults = zip((starts, ends, steps), (0, _FAR, 1))
        starts, ends, steps = (dynamic_axes.spread(given, axes, x.ndim, other) for given, other in defaults)
        axes = call.vector(range(x.ndim))
    given = {"starts": starts, "ends": ends, "steps": steps}
    known = zip(*(_integers(call, operand, name) for name, operand in given.items()))
    chosen, late = many_axes("Slice", call.known(axes), x.ndim), {}
    for place, (axis, (start, end, step)) in enumerate(zip(chosen, known)):
        if start is None or end is None or not isinstance(step, int):
            late[place] = axis
            continue
        sliced = _sliced_backwards if step < 0 else _sliced_forwards
        x = sliced(x, axis, start, end, max(-_FAR, min(step, _FAR)))
    if not late:
        return x
    plain = all(call.known(steps)[place] == 1 for place in late)
    start, end, step = (ops.take(each.astype(DType.int64), list(late)) for each in given.values())
    return _sliced_at_run_time(call, x, list(late.values()), start, end, None if plain else step)


def _sliced_at_run_time(
    call: NodeContext, x: Value, axes: Sequence[int], start: Value, end: Value, step: Value | None
) -> Value:
    """Steps of 1 give a view, and others a gather. A step of 0 gives a count that the run refuses."""
    size = call.vector([x.shape[axis] for axis in axes])
    is_open = (end == _OPEN_ENDS[0]) | (end == _OPEN_ENDS[1])
    start, end = (ops.where(bound < 0, bound + size, bound) for bound in (start, end))
    if step is None:
        start = ops.clip(start, 0, size)
        measured = call.sizes(ops.concatenate([start, ops.clip(end, start, size) - start]))
        for axis, first, count in zip(axes, measured, measured[len(axes) :]):
            x = narrow(x, axis, first, count)
        return x
    backwards = (step < 0).astype(DType.int64)
    end = ops.where((step < 0) & is_open, -1, end)
    start, end = ops.clip(start, 0, size - backwards), ops.clip(end, -backwards, size - backwards)
    counts = call.sizes(ops.where(step == 0, -1, ops.maximum(-((start - end) // step), 0)))
    for place, (axis, count) in enumerate(zip(axes, counts)):
        x = ops.take(x, ops.arange(call.graph, count) * step[place] + start[place], axis)
    return x


def _sliced_forwards(x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    """As Python slices, with the far bounds left open so that dynamic sizes stay plain."""
    if (isinstance(start, int) and start >= _FAR) or (isinstance(end, int) and end <= -_FAR):
        return slice_axis(x, axis, slice(0, 0, step))
    from_first = isinstance(start, int) and start <= -_FAR
    to_last = end == x.shape[axis] or (isinstance(end, int) and end >= _FAR)
    return slice_axis(x, axis, slice(0 if from_first else start, None if to_last else end, step))


def _sliced_backwards(x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    """A start before the first element is moved to that element, where Python would give nothing."""
    size = x.shape[axis]

    def clamped(bound: Size, lowest: int) -> Size:
        if isinstance(bound, int) and abs(bound) >= _FAR:
            return size - 1 if bound > 0 else sizes.minimum(lowest, size - 1)
        is_negative = sizes.minimum(sizes.maximum(-bound, 0), 1)
        return sizes.minimum(sizes.maximum(bound + size * is_negative, lowest), size - 1)

    first, stop = clamped(start, 0), -1 if end in _OPEN_ENDS else clamped(end, -1)
    return narrow(x, axis, first, sizes.maximum(sizes.ceil_divide(first - stop, -step), 0), step)


@converts("Pad")
def pad(
    call: NodeContext,
    x: Value,
    pads: Setting,
    value: Setting | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    choose("mode", mode, dict.fromkeys(["constant", "edge", "reflect", "wrap"]))
    if axes is not None and not call.is_known(axes):
        sides = ops.split(pads, 2)
        pads, axes = ops.concatenate([dynamic_axes.spread(side, axes, x.ndim, 0) for side in sides]), None
    chosen = many_axes("Pad", None if axes is None else call.known(axes), x.ndim)
    given, count = _integers(call, pads, "pads"), len(chosen)
    require(len(given) == 2 * count, f"it needs two widths for each of {count} axes, and got {given}")
    fill = call.graph.constant(0) if value is None or value.size == 0 else value.reshape(())
    known: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    late = {}
    for place, axis in enumerate(chosen):
        if None in given[place::count]:
            late[axis] = pads[place], pads[place + count]
        else:
            known[axis] = given[place], given[place + count]
    x = _padded(x, known, mode, fill.astype(x.dtype))
    lengths = call.sizes(ops.stack([a + b + x.shape[axis] for axis, (a, b) in late.items()])) if late else []
    for (axis, widths), length in zip(late.items(), lengths):
        x = _padded_at_run_time(x, axis, widths, length, mode, fill.astype(x.dtype))
    return x


def _padded(x: Value, given: Sequence[tuple[Size, Size]], mode: str, fill: Value) -> Value:
    widths = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in given]

    def cropped(x: Value, lengths: Sequence[Size]) -> Value:
        for axis, ((before, _), length) in enumerate(zip(given, lengths)):
            x = narrow(x, axis, sizes.maximum(-before, 0), length)
        return x

    lengths = [size + before + after for size, (before, after) in zip(x.shape, given)]
    if mode != "constant":
        return ops.pad(
            cropped(x, [length - sum(pair) for length, pair in zip(lengths, widths)]), widths, mode
        )
    # Cropping comes last here, since a negative width may cut into the other side's padding.
    return cropped(ops.pad(x, widths, mode, fill), lengths) if x.ndim else x


def _padded_at_run_time(
    x: Value, axis: int, widths: tuple[Value, Value], length: Size, mode: str, fill: Value
) -> Value:
    size, place = x.shape[axis], ops.arange(x.graph, length) - widths[0]
    if mode == "constant":
        x = ops.pad(x, [(0, int(other == axis)) for other in range(x.ndim)], mode, fill)
        return ops.take(x, ops.where((place >= 0) & (place < size), place, size), axis)
    front, back = (ops.maximum(-width, 0) for width in widths)
    return ops.take(x, fold_index(place - front, size - front - back, mode) + front, axis)


@converts("CenterCropPad")
def crop_or_pad(call: NodeContext, x: Value, shape: Sizes, *, axes: Integers | None = None) -> Value:
    chosen = many_axes("CenterCropPad", axes, x.ndim)
    require(len(shape) == len(chosen), f"it needs a size for each of {len(chosen)} axes, and got {shape}")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, wanted in zip(chosen, shape):
        kept = sizes.minimum(x.shape[axis], wanted)
        x = narrow(x, axis, (x.shape[axis] - kept) // 2, kept)
        widths[axis] = (wanted - kept) // 2, wanted - kept - (wanted - kept) // 2
    return ops.pad(x, widths)


@converts("DepthToSpace")
def depth_to_space(call: NodeContext, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(x.ndim == 4 and blocksize > 0, f"it takes images and a positive blocksize, and got {x.type}")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@converts("SpaceToDepth")
def space_to_depth(call: NodeContext, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(x.ndim == 4 and blocksize > 0, f"it takes images and a positive blocksize, and got {x.type}")
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize).transpose(order)
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)
