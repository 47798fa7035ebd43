"""Layouts: where each element of a tensor lies in its buffer.

An axis is a list of runs, outermost first, each with a size and a stride. With several runs to an axis, a
reshape of a transposed tensor is still only a layout, and so is a convolution's matrix of patches.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from shoal.ir import Shape, Size
from shoal.ir.sizes import exact_quotient, product


class SubAxis(NamedTuple):
    size: Size
    stride: Size

    def __repr__(self) -> str:
        return f"{self.size}:{self.stride}"


Axis: TypeAlias = tuple[SubAxis, ...]


def axis_of(runs: Iterable[SubAxis]) -> Axis:
    """Runs in their one canonical form: none of size 1, and neighbours joined wherever they can be."""
    joined: list[SubAxis] = []
    for run in runs:
        if run.size == 1:
            continue
        if joined and joined[-1].stride == run.size * run.stride:
            run = SubAxis(joined.pop().size * run.size, run.stride)
        joined.append(run)
    return tuple(joined)


class Layout(NamedTuple):
    axes: tuple[Axis, ...]
    offset: Size = 0

    @staticmethod
    def dense(shape: Sequence[Size], stride: Size = 1, offset: Size = 0) -> Layout:
        """Row-major order. With a stride of 0, one element everywhere."""
        return _dense(tuple(shape), stride, offset)

    @property
    def shape(self) -> Shape:
        return tuple(product(run.size for run in axis) for axis in self.axes)

    @property
    def runs(self) -> list[SubAxis]:
        return [run for axis in self.axes for run in axis]

    def flat(self) -> Layout:
        return Layout((axis_of(self.runs),), self.offset)

    def is_dense(self) -> bool:
        return self.offset == 0 and [run.stride for run in axis_of(self.runs)] in ([], [1])

    def varies(self, axis: int) -> bool:
        return any(run.stride != 0 for run in self.axes[axis])

    def is_contiguous(self, axis: int, lanes: int) -> bool:
        """Whether each aligned group of `lanes` elements along the axis lies side by side in memory."""
        runs = self.axes[axis]
        return not runs or (runs[-1].stride == 1 and self.keeps_groups(axis, lanes))

    def repeats(self, axis: int, lanes: int) -> bool:
        """Whether each aligned group of `lanes` elements along the axis is one element."""
        return not self.varies(axis) or (self.axes[axis][-1].stride == 0 and self.keeps_groups(axis, lanes))

    def contiguous_piece(self, axis: int, lanes: int) -> int:
        """The widest power of two, up to `lanes`, for which `is_contiguous` holds."""
        while lanes > 1 and not self.is_contiguous(axis, lanes):
            lanes //= 2
        return lanes

    def keeps_groups(self, axis: int, lanes: int) -> bool:
        """Whether each aligned group of `lanes` elements along the axis lies within one run."""
        runs = self.axes[axis]
        return len(runs) < 2 or exact_quotient(runs[-1].size, lanes) is not None

    def transpose(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order), self.offset)

    def reshape(self, shape: Sequence[Size]) -> Layout | None:
        """None if the new axes would cut across the runs."""
        return _reshaped(self, tuple(shape))

    def broadcast(self, shape: Sequence[Size]) -> Layout | None:
        """Stretch axes of size 1, and rename sizes that the graph requires to be equal."""
        axes = [()] * (len(shape) - len(self.axes)) + list(self.axes)
        for position, (axis, size) in enumerate(zip(axes, shape)):
            if len(axis) < 2:
                axes[position] = axis_of([SubAxis(size, axis[0].stride if axis else 0)])
            elif product(run.size for run in axis) != size:
                return None
        return Layout(tuple(axes), self.offset)

    def slice(self, starts: Shape, shape: Shape, steps: Sequence[int]) -> Layout | None:
        axes, offset = list(self.axes), self.offset
        for position, (whole, start, size, step) in enumerate(zip(self.shape, starts, shape, steps)):
            if (start, size, step) != (0, whole, 1):
                if len(axes[position]) > 1:
                    return None
                stride = self._stride(position)
                axes[position], offset = axis_of([SubAxis(size, stride * step)]), offset + start * stride
        return Layout(tuple(axes), offset)

    def windows(self, shape: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Layout | None:
        """The last axes as positions and then as windows, to give `shape`."""
        first = len(self.axes) - len(strides)
        if any(len(axis) > 1 for axis in self.axes[first:]):
            return None
        old = [self._stride(axis) for axis in range(first, len(self.axes))] * 2
        new = zip(shape[first:], old, [*strides, *dilations])
        slid = tuple(axis_of([SubAxis(size, stride * step)]) for size, stride, step in new)
        return Layout(self.axes[:first] + slid, self.offset)

    def _stride(self, axis: int) -> Size:
        return self.axes[axis][0].stride if self.axes[axis] else 0


memoized = functools.lru_cache(maxsize=4096)
"""A model's layers ask the same questions of the same layouts again and again."""


@memoized
def _dense(shape: Shape, stride: Size, offset: Size) -> Layout:
    axes: list[Axis] = []
    for size in reversed(shape):
        axes.append(() if size == 1 else (SubAxis(size, stride),))
        stride = stride * size
    return Layout(tuple(reversed(axes)), offset)


@memoized
def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    runs = list(axis_of(layout.runs))
    if len(runs) < 2:
        return Layout.dense(shape, runs[0].stride if runs else 0, layout.offset)
    axes: list[Axis] = []
    for size in reversed(shape):
        taken: list[SubAxis] = []
        while size != 1:
            if not runs:
                return None
            run = runs.pop()
            if (rest := exact_quotient(size, run.size)) is not None:
                taken.append(run)
                size = rest
            elif (rest := exact_quotient(run.size, size)) is not None:
                taken.append(SubAxis(size, run.stride))
                runs.append(SubAxis(rest, run.stride * size))
                size = 1
            else:
                return None
        axes.append(tuple(reversed(taken)))
    return None if runs else Layout(tuple(reversed(axes)), layout.offset)
