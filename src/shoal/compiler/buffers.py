"""Tensors during lowering: a source of elements, seen through a layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shoal.ir import Array, DType, Shape, Size, Value
from shoal.ir.sizes import evaluate
from shoal.kernels.lang.layout import Layout, axis_of, memoized

TYPICAL_SIZES: dict[str, int] = defaultdict(lambda: 60)
"""A stand-in for every dynamic size, in choices that affect speed and never the answer."""


def typical(size: Size) -> int:
    return evaluate(size, TYPICAL_SIZES)


@dataclass(eq=False)
class Buffer:
    """Elements in memory. A temporary that no other kernel reads never gets any."""

    dtype: DType
    size: Size
    role: Literal["input", "output", "weight", "state", "temporary", "carried", "external"] = "temporary"
    """One that is `carried` is a temporary that a turn of a loop writes for the next."""
    value: Value | None = None
    """What a weight holds, or which input or state this is."""

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize


class ExternalBuffer(Buffer):
    """A host array that belongs to an op. The executable binds it in place, and never copies it."""

    def __init__(self, array: Array) -> None:
        super().__init__(DType(array.dtype.name), array.size, "external")
        self.array = array


@dataclass(eq=False)
class Immediate:
    """Elements that need no memory: the `literal`, `size` or `position` step of a kernel's body."""

    dtype: DType
    op: str
    detail: Any = None


class TensorView(NamedTuple):
    source: Buffer | Immediate
    layout: Layout

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    def seen(self, layout: Layout | None) -> TensorView | None:
        return None if layout is None else TensorView(self.source, layout)


class IterationOrder(NamedTuple):
    """An order in which to walk a shape: split into `sizes`, which are then permuted, outermost first."""

    shape: Shape
    sizes: Shape
    permutation: tuple[int, ...]

    @staticmethod
    def row_major(shape: Shape) -> IterationOrder:
        return IterationOrder(shape, shape, tuple(range(len(shape))))

    @staticmethod
    def by_runs(layout: Layout, shape: Shape) -> IterationOrder:
        """Row-major, but split wherever the layout is."""
        return IterationOrder(shape, tuple(run.size for run in layout.runs), tuple(range(len(layout.runs))))

    @staticmethod
    @memoized
    def of(layout: Layout, shape: Shape) -> IterationOrder | None:
        """The order in which a layout's elements lie in memory, unless it repeats some."""
        runs = layout.runs
        permutation = sorted(range(len(runs)), key=lambda run: -abs(typical(runs[run].stride)))
        reach = 1
        for size, stride in (runs[run] for run in reversed(permutation)):
            if abs(typical(stride)) < reach:
                return None
            reach += (typical(size) - 1) * abs(typical(stride))
        return IterationOrder(shape, tuple(run.size for run in runs), tuple(permutation))

    @memoized
    def flatten(self, layout: Layout) -> Layout | None:
        """A layout of this order's shape, as one axis that is walked in this order."""
        split = layout.reshape(self.sizes)
        return None if split is None else split.transpose(self.permutation).flat()

    def flatten_all(self, tensors: Sequence[TensorView]) -> list[TensorView] | None:
        flat = [found for tensor in tensors if (found := tensor.seen(self.flatten(tensor.layout)))]
        return flat if len(flat) == len(tensors) else None

    @memoized
    def dense(self) -> Layout:
        """The layout of a new buffer whose elements lie in this order."""
        walked = Layout.dense([self.sizes[axis] for axis in self.permutation])
        back = sorted(range(len(self.sizes)), key=self.permutation.__getitem__)
        layout = walked.transpose(back).reshape(self.shape)
        assert layout is not None
        return layout


def axis_order(layout: Layout) -> tuple[int, ...]:
    """The axes as they lie in memory, outermost first. Those that do not move keep their places."""
    moving = [axis for axis in range(len(layout.axes)) if layout.varies(axis)]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(typical(layout.axes[axis][-1].stride))))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(layout.axes)))


def regroup(layout: Layout, *groups: Sequence[int]) -> Layout:
    """One axis for each group of axes. Joining axes never cuts across a run."""
    return Layout(
        tuple(axis_of(run for axis in group for run in layout.axes[axis]) for group in groups), layout.offset
    )
