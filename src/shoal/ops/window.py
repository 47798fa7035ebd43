"""What convolution and pooling share: a window that slides over padded spatial axes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shoal.ir import Array, Checks, Factor, Node, Op, Scalar, Shape, Size, TensorType, Value, apply
from shoal.ir.sizes import as_shape, ceil_divide, maximum, total
from shoal.ops.concat import pad
from shoal.ops.logic import where
from shoal.ops.operands import argument_error, integer
from shoal.ops.rule_helpers import sum_of
from shoal.ops.views import Slice, Windows, broadcast_to, fixed, moveaxis, narrow

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[Size | Sequence[Size]]

_MOST_TILES = 16
"""Each tile of a window is a load in the kernel that overlays them."""


@dataclass(frozen=True)
class WindowOp(Op):
    """An op over the windows of [batch, channels, *spatial]."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def view(self) -> Windows:
        return Windows(self.window, self.strides, self.dilations)

    def sharding(self, node: Node) -> list[Factor]:
        return [Factor(0, [0]), Factor(1, [1])]

    def positions(self, check: Checks, x: TensorType) -> Shape:
        """The result's spatial shape."""
        check.that(x.ndim > 2, "the input must be [batch, channels, *spatial]")
        check.that(
            len(self.before) == len(self.after) == x.ndim - 2, "it needs padding for each spatial axis"
        )
        for width in self.before + self.after:
            check.at_least(width, 0, "the padding is negative")
        return self.view.positions(check, tuple(map(total, zip(self.before, x.shape[2:], self.after))))

    def windows(self, x: Value, fill: Scalar | Value) -> Value:
        """[batch, *positions, *window, channels]. With channels last, vectors run along them."""
        padded = pad(x, [(0, 0), (0, 0), *zip(self.before, self.after)], constant_values=fill)
        every = apply(self.view, padded)
        return every.transpose(0, *range(2, every.ndim), 1)

    def overlaid(self, windows: Value, x: Value) -> Value:
        """The transpose of `windows`: each element of `x` gets the sum of all that stand in its place.

        The windows may broadcast along their taps.
        """
        lengths, rank = tuple(map(total, zip(self.before, x.shape[2:], self.after))), len(self.window)
        tiles = [-(-taps // stride) for taps, stride in zip(self.window, self.strides)]
        if max(self.dilations) == 1 and math.prod(tiles) <= _MOST_TILES:
            padded = self._overlaid_by_tiles(windows, tiles, lengths)
        else:
            whole = broadcast_to(windows, (*windows.shape[: 1 + rank], *self.window, windows.shape[-1]))
            padded = self.view.overlaid(whole, 1, lengths)
        return cropped(moveaxis(padded, -1, 1), self.before, x)

    def _overlaid_by_tiles(self, windows: Value, tiles: Sequence[int], lengths: Shape) -> Value:
        """Overlays small windows in one pass, as [batch, *at least `lengths`, channels].

        A window is cut into tiles that are one stride long. The same tile of every window covers the image
        without overlap, and the next tile does so one position further on.
        """
        rank, batch, channels = len(tiles), windows.shape[0], windows.shape[-1]
        positions, covering = windows.shape[1 : 1 + rank], list(map(ceil_divide, lengths, self.strides))
        border = [(n - 1, maximum(wanted - given, 0)) for n, wanted, given in zip(tiles, covering, positions)]
        padded = pad(windows, [(0, 0), *border, *[(0, 0)] * (rank + 1)])

        def part(tile: Sequence[int]) -> Value:
            moved = padded
            for axis, (count, number, size) in enumerate(zip(tiles, tile, covering), 1):
                moved = narrow(moved, axis, count - 1 - number, size)
            return self._tile(moved, tile)

        # The tiles by how many taps they have along each axis: the last may have fewer than a stride.
        by_extent = defaultdict(list)
        for tile in itertools.product(*map(range, tiles)):
            by_extent[self._extent(tile)].append(part(tile))
        sums = []
        for extent, parts in by_extent.items():
            exists = np.zeros((*self.strides, 1), bool)
            exists[tuple(map(slice, extent))] = True
            sums.append(sum_of(parts) if exists.all() else where(exists, sum_of(parts), 0))
        return interleaved(broadcast_to(sum_of(sums), (batch, *covering, *self.strides, channels)))

    def _extent(self, tile: Sequence[int]) -> tuple[int, ...]:
        return tuple(min(step, taps - n * step) for n, taps, step in zip(tile, self.window, self.strides))

    def _tile(self, x: Value, tile: Sequence[int]) -> Value:
        """One tile of [..., *window, channels]. It broadcasts to the strides, whatever its extent."""
        first = x.ndim - 1 - len(tile)
        for axis, (number, count, stride) in enumerate(zip(tile, self._extent(tile), self.strides), first):
            if x.shape[axis] != 1:
                missing = stride - count if count > 1 else 0
                x = narrow(x, axis, number * stride, count)
                x = pad(x, [(0, missing if each == axis else 0) for each in range(x.ndim)])
        return x

    def reference_windows(self, x: Array, fill: Scalar) -> Array:
        """[batch, channels, *positions, *window]."""
        widths = [(0, 0), (0, 0), *zip(fixed(self.before), fixed(self.after))]
        return self.view.reference(np.pad(x, widths, constant_values=np.array(fill, x.dtype)))


def interleaved(tiles: Value) -> Value:
    """[batch, *positions, *strides, channels] as the image that they tile: [batch, *spatial, channels]."""
    rank = tiles.ndim // 2 - 1
    order = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
    lengths = [tiles.shape[i] * tiles.shape[rank + i] for i in range(1, rank + 1)]
    return tiles.transpose(0, *order, -1).reshape(tiles.shape[0], *lengths, tiles.shape[-1])


def cropped(padded: Value, before: Sequence[Size], x: Value) -> Value:
    """The part of `padded` that is shaped like `x`, and lies so far along its spatial axes."""
    return (
        padded if padded.shape == x.shape else apply(Slice((0, 0, *before), x.shape, (1,) * x.ndim), padded)
    )


def each_image(op: WindowOp, x: Value, *weights: Value) -> Value:
    """`op` on [examples, batch, channels, *spatial]."""
    result = apply(op, x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), *weights)
    return result.reshape(*x.shape[:2], *result.shape[1:])


def settings(
    op: str, x: Value, window: Any, stride: PerAxis, dilation: PerAxis, padding: Padding
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], Shape, Shape]:
    """The fields of a `WindowOp`, from the short forms that users write."""
    count = x.ndim - 2
    if count < 1:
        raise argument_error(op, f"the input must be [batch, channels, *spatial], and it is {x.type}")

    def per_axis(what: str, given: Any) -> list[Any]:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        items = list(given) if isinstance(given, Sequence) else [given] * count
        if len(items) != count:
            raise argument_error(op, f"{what} {given!r} does not match the {count} spatial axes of {x.type}")
        return items

    window, strides, dilations = (
        tuple(integer(op, what, number) for number in per_axis(what, given))
        for what, given in (("the window", window), ("the stride", stride), ("the dilation", dilation))
    )
    if min(window + strides + dilations) < 1:
        raise argument_error(op, "window sizes, strides and dilations must be positive")
    if isinstance(padding, str) and padding == "same":
        pairs = map(same_padding, x.shape[2:], Windows(window, strides, dilations).reach, strides)
        padding = list(pairs)
    elif isinstance(padding, str):
        if padding != "valid":
            raise argument_error(op, f"padding must be widths, 'same' or 'valid', and it is {padding!r}")
        padding = 0
    widths = [as_shape(width) for width in per_axis("the padding", padding)]
    if any(len(width) not in (1, 2) for width in widths):
        raise argument_error(op, f"the padding of an axis is one width or two, and it is {padding!r}")
    return window, strides, dilations, tuple(w[0] for w in widths), tuple(w[-1] for w in widths)


def same_padding(length: Size, reach: int, stride: int) -> tuple[Size, Size]:
    """The padding that gives ceil(length / stride) positions, with any odd element at the end."""
    missing = maximum((ceil_divide(length, stride) - 1) * stride + reach - length, 0)
    return missing // 2, missing - missing // 2
