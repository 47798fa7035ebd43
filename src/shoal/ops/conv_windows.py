"""The sliding-window machinery that convolution and pooling share: im2col views, col2im and padding."""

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
from shoal.ops.promotion import argument_error, integer
from shoal.ops.transform_rules import sum_of
from shoal.ops.views import Slice, Windows, broadcast_to, fixed, moveaxis, narrow

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[Size | Sequence[Size]]

_MAX_TILES = 16
"""The most stride-sized tiles per window for the one-pass col2im, since each tile is a load in its kernel."""


@dataclass(frozen=True)
class WindowOp(Op):
    """An op that slides a window over [batch, channels, *spatial], padded by `before` and `after`."""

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
        """Checks the input's shape, and returns the number of window positions along each spatial axis."""
        check.that(x.ndim > 2, "the input must be [batch, channels, *spatial]")
        check.that(
            len(self.before) == len(self.after) == x.ndim - 2, "it needs padding for each spatial axis"
        )
        for width in self.before + self.after:
            check.at_least(width, 0, "the padding is negative")
        return self.view.positions(check, tuple(map(total, zip(self.before, x.shape[2:], self.after))))

    def windows(self, x: Value, fill: Scalar | Value) -> Value:
        """An im2col view of `x`: [batch, *positions, *window, channels]. Channels are last so that kernels
        vectorise along them."""
        padded = pad(x, [(0, 0), (0, 0), *zip(self.before, self.after)], constant_values=fill)
        every = apply(self.view, padded)
        return every.transpose(0, *range(2, every.ndim), 1)

    def col2im(self, windows: Value, x: Value) -> Value:
        """col2im, the transpose of `windows`: each element of `x` gets the sum of the window elements that
        cover it.

        The window axes of `windows` may have size 1, and are then broadcast.
        """
        lengths, rank = tuple(map(total, zip(self.before, x.shape[2:], self.after))), len(self.window)
        tiles = [-(-taps // stride) for taps, stride in zip(self.window, self.strides)]
        if max(self.dilations) == 1 and math.prod(tiles) <= _MAX_TILES:
            padded = self._tiled_col2im(windows, tiles, lengths)
        else:
            whole = broadcast_to(windows, (*windows.shape[: 1 + rank], *self.window, windows.shape[-1]))
            padded = self.view.col2im(whole, 1, lengths)
        return crop_like(moveaxis(padded, -1, 1), self.before, x)

    def _tiled_col2im(self, windows: Value, tiles: Sequence[int], lengths: Shape) -> Value:
        """col2im for small windows, in one pass. The result is [batch, *spatial, channels], at least as large
        as `lengths`.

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

        # Group the tiles by their extent: the last tile along an axis may be shorter than the stride.
        by_extent = defaultdict(list)
        for tile in itertools.product(*map(range, tiles)):
            by_extent[self._extent(tile)].append(part(tile))
        sums = []
        for extent, parts in by_extent.items():
            exists = np.zeros((*self.strides, 1), bool)
            exists[tuple(map(slice, extent))] = True
            sums.append(sum_of(parts) if exists.all() else where(exists, sum_of(parts), 0))
        return depth_to_space(broadcast_to(sum_of(sums), (batch, *covering, *self.strides, channels)))

    def _extent(self, tile: Sequence[int]) -> tuple[int, ...]:
        return tuple(min(step, taps - n * step) for n, taps, step in zip(tile, self.window, self.strides))

    def _tile(self, x: Value, tile: Sequence[int]) -> Value:
        """Slices one stride-sized tile out of [..., *window, channels]. A short tile is padded, or broadcast
        if of size 1."""
        first = x.ndim - 1 - len(tile)
        for axis, (number, count, stride) in enumerate(zip(tile, self._extent(tile), self.strides), first):
            if x.shape[axis] != 1:
                missing = stride - count if count > 1 else 0
                x = narrow(x, axis, number * stride, count)
                x = pad(x, [(0, missing if each == axis else 0) for each in range(x.ndim)])
        return x

    def reference_windows(self, x: Array, fill: Scalar) -> Array:
        """The sliding windows of a padded NumPy array, as [batch, channels, *positions, *window]."""
        widths = [(0, 0), (0, 0), *zip(fixed(self.before), fixed(self.after))]
        return self.view.reference(np.pad(x, widths, constant_values=np.array(fill, x.dtype)))


def depth_to_space(tiles: Value) -> Value:
    """Depth-to-space: rearranges [batch, *positions, *strides, channels] into an image [batch, *spatial,
    channels]."""
    rank = tiles.ndim // 2 - 1
    order = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
    lengths = [tiles.shape[i] * tiles.shape[rank + i] for i in range(1, rank + 1)]
    return tiles.transpose(0, *order, -1).reshape(tiles.shape[0], *lengths, tiles.shape[-1])


def crop_like(padded: Value, before: Sequence[Size], x: Value) -> Value:
    """Crops `padded` to the shape of `x`, starting at the offsets `before` along its spatial axes."""
    return (
        padded if padded.shape == x.shape else apply(Slice((0, 0, *before), x.shape, (1,) * x.ndim), padded)
    )


def fold_batch(op: WindowOp, x: Value, *weights: Value) -> Value:
    """The vmap rule of a window op: folds the leading axis of [examples, batch, channels, *spatial] into the
    batch."""
    result = apply(op, x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), *weights)
    return result.reshape(*x.shape[:2], *result.shape[1:])


def settings(
    op: str, x: Value, window: Any, stride: PerAxis, dilation: PerAxis, padding: Padding
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], Shape, Shape]:
    """Checks a user's window, stride, dilation and padding, and expands them to the per-axis fields of a
    `WindowOp`."""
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
