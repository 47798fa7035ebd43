"""The calling convention of CPU kernels, the builder that emits them, and the base class of CPU schedules."""

from __future__ import annotations

import abc
from typing import Any, Generic, TypeVar

from shoal.ir import Dim, DType, Size
from shoal.ir.sizes import interpret, round_up, total
from shoal.kernels.common.builder import LayoutBuilder, Point, from_the_front
from shoal.kernels.lang.builder import Function, Memory
from shoal.kernels.lang.expr import (
    INDEX,
    Expr,
    Index,
    Term,
    any_lane,
    as_expr,
    fold_lanes,
    lane_numbers,
    larger,
    select,
    shuffle,
    smaller,
    vector,
)
from shoal.kernels.lang.layout import Layout, SubAxis
from shoal.kernels.lang.target import CACHE_LINE, Target
from shoal.kernels.specs.template import Access, Template

COUNT_TASKS = -1
"""Called with this for a task, a kernel does no work and returns how many tasks it has."""
FAULT_FIELDS = 3
"""A kernel reports a bad index as int64s: its step counted from 1, the index, and the size of the axis."""

Spec = TypeVar("Spec", bound=Template)


class Schedule(abc.ABC, Generic[Spec]):
    """How one kernel spec is tiled, vectorised and split into tasks on one SIMD target."""

    def __init__(self, op: Spec, target: Target) -> None:
        self.op, self.target = op, target

    @abc.abstractmethod
    def write(self, k: KernelBuilder) -> None:
        """Emit the kernel. It must call `k.task` before it does any work."""

    def scratch(self) -> list[tuple[DType, Size]]:
        """The dtype and length of each scratch array that a thread needs to itself."""
        return []

    def scratch_offsets(self) -> list[Size]:
        """The byte offset of each scratch array, followed by the total size."""
        sizes = [round_up(count * dtype.itemsize, CACHE_LINE) for dtype, count in self.scratch()]
        return [total(sizes[:end]) for end in range(len(sizes) + 1)]

    def build(self) -> Function:
        k = KernelBuilder(self)
        self.write(k)
        k.finish()
        return k.function


class KernelBuilder(LayoutBuilder):
    """A kernel's parameters are its task, the thread's scratch memory, and then those that stay the same
    throughout a launch: the fault record, the thread count, the buffers and the dimensions."""

    def __init__(self, schedule: Schedule[Any]) -> None:
        super().__init__()
        self.target, template = schedule.target, schedule.op
        self._task = self.scalar_parameter()
        scratch = self.array_parameter(DType.uint8)
        self._fault = self.array_parameter(INDEX)
        self.threads = self.scalar_parameter()
        self.buffers = [self.array_parameter(dtype) for dtype in template.buffers]
        self._dimensions = {name: self.scalar_parameter() for name in template.dimensions}
        self._sizes: dict[Dim, Expr] = {}
        self.scratch = [
            Memory(scratch.base, dtype, self.size(offset) // dtype.itemsize)
            for (dtype, _), offset in zip(schedule.scratch(), schedule.scratch_offsets())
        ]

    def task(self, count: Index) -> Expr:
        """Split the kernel into `count` tasks, which must give the same bits however many there are."""
        with self.when(self._task.eq(COUNT_TASKS)):
            self.finish(count)
        return self._task

    def size(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            self._sizes[size] = interpret(size, self._dimensions, _SIZE_FUNCTIONS)
        return self._sizes[size]

    def addresses(self, layout: Layout, point: Point) -> Expr:
        if point.lanes == 1 or not layout.varies(point.axis):
            return as_expr(self.address(layout, point.indices))
        if layout.keeps_groups(point.axis, point.lanes):
            stride = self.size(layout.axes[point.axis][-1].stride)
            return lane_numbers(point.lanes) * stride + self.address(layout, point.indices)
        indices = list(point.indices)
        indices[point.axis] = lane_numbers(point.lanes) + indices[point.axis]
        return as_expr(self.address(layout, indices))

    def read(self, access: Access, point: Point, shift: Index = 0) -> Expr:
        memory, layout = self.buffers[access.buffer], access.layout
        if not isinstance(shift, Expr) or shift.lanes == 1:
            first = self.address(layout, point.indices) + shift
            if point.lanes == 1 or layout.repeats(point.axis, point.lanes):
                return self.load(memory, first)
            if layout.is_contiguous(point.axis, point.lanes):
                return self.load(memory, first, point.lanes, point.mask)
            if point.mask is None and layout.keeps_groups(point.axis, point.lanes):
                stride = self.size(layout.axes[point.axis][-1].stride)
                return vector([self.load(memory, first + lane * stride) for lane in range(point.lanes)])
        return self.load(memory, self.addresses(layout, point) + shift, mask=point.mask)

    def write(self, access: Access, point: Point, value: Expr, shift: Index = 0) -> None:
        memory, layout = self.buffers[access.buffer], access.layout
        if point.lanes == 1 or not layout.varies(point.axis):
            self.store(memory, self.address(layout, point.indices) + shift, value.lane(0))
        elif layout.is_contiguous(point.axis, point.lanes):
            self.store(
                memory, self.address(layout, point.indices) + shift, value.spread(point.lanes), point.mask
            )
        elif point.mask is None and (piece := layout.contiguous_piece(point.axis, point.lanes)) > 1:
            wide = value.spread(point.lanes)
            for first in range(0, point.lanes, piece):
                indices = [n + first if axis == point.axis else n for axis, n in enumerate(point.indices)]
                part = shuffle(wide, wide, range(first, first + piece))
                self.store(memory, self.address(layout, indices) + shift, part)
        else:
            self.store(memory, self.addresses(layout, point) + shift, value.spread(point.lanes), point.mask)

    def gather(self, step: int, access: Access, point: Point, given: Expr, axis: SubAxis) -> Expr:
        index = self.checked_index(step, given, axis.size, point.mask)
        return self.read(access, point, index * self.size(axis.stride))

    def checked_index(self, step: int, given: Expr, size: Size, mask: Expr | None) -> Expr:
        """A user's index, counted from the front. One out of range is reported, and becomes 0."""
        limit = self.size(size)
        index, bad = from_the_front(given, limit)
        reported = bad if mask is None or bad.lanes == 1 else bad & mask
        with self.when(any_lane(reported)):
            fault_origins = select(reported, given.to(INDEX), 0)
            self.report(step, fold_lanes(fault_origins, lambda a, b: select(a.ne(0), a, b)), limit)
            with self.when(as_expr(limit).eq(0)):
                self.finish()
        return select(bad, 0, index)

    def report(self, step: int, index: Term, size: Index) -> None:
        """Record a bad index. The run stops once this launch has ended."""
        for field, number in enumerate((step + 1, index, size)):
            self.store(self._fault, field, number)


def _floor_divide(a: Index, b: Index) -> Expr:
    dividend, zero = as_expr(a), as_expr(b).eq(0)
    divisor = select(zero, 1, b)
    quotient = dividend / divisor
    overshot = (quotient * divisor).ne(dividend) & ((dividend < 0) ^ (divisor < 0))
    return select(zero, 0, quotient - overshot.to(INDEX))


_SIZE_FUNCTIONS: dict[str, Any] = {"//": _floor_divide, "min": smaller, "max": larger}
