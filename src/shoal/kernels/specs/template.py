"""Templates: a kernel as plain data, and the context in which it is written out for a target."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from shoal.ir import Dim, DType, Size
from shoal.ir.sizes import Atom, interpret, names_within, round_up, total
from shoal.kernels.lang.builder import Builder, Function, Memory
from shoal.kernels.lang.elementwise import PRIMITIVES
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
from shoal.kernels.lang.layout import Axis, Layout, SubAxis
from shoal.kernels.lang.target import CACHE_LINE, Target

COUNT_TASKS = -1
"""Called with this for a task, a kernel does no work and returns how many tasks it has."""
FAULT_FIELDS = 3
"""A kernel reports a bad index as int64s: its step counted from 1, the index, and the size of the axis."""
_STORED = "stored"


def stored_number(buffer: int, index: int) -> Dim:
    """A factor for a layout's offset, which the kernel loads from an element of one of its int32 buffers."""
    return Dim({(Atom(f"{_STORED}({buffer}, {index})", _STORED, (buffer, index)),): 1})


class Access(NamedTuple):
    """One of a kernel's buffers, by position, seen through a layout."""

    buffer: int
    layout: Layout

    def swapped(self) -> Access:
        """A batch of matrices, transposed."""
        return Access(self.buffer, self.layout.transpose((0, 2, 1)))


class Point(NamedTuple):
    """Where a kernel is: an index per axis, and `lanes` consecutive elements along one of them."""

    indices: tuple[Index, ...]
    axis: int = 0
    lanes: int = 1
    mask: Expr | None = None


@dataclasses.dataclass(frozen=True)
class Template(abc.ABC):
    """Everything that shapes one kernel. Its `repr` identifies it, so equal kernels compile once."""

    name: ClassVar[str]
    buffers: tuple[DType, ...]

    @abc.abstractmethod
    def write(self, k: KernelBuilder) -> None:
        """Write the kernel, beginning with a call of `k.task`."""

    @property
    @abc.abstractmethod
    def flops(self) -> Size: ...

    def scratch(self, target: Target) -> list[tuple[DType, Size]]:
        """The arrays that each thread needs to itself."""
        return []

    def scratch_offsets(self, target: Target) -> list[Size]:
        """Where each of them begins, in bytes, and then where the last ends."""
        sizes = [round_up(count * dtype.itemsize, CACHE_LINE) for dtype, count in self.scratch(target)]
        return [total(sizes[:end]) for end in range(len(sizes) + 1)]

    @functools.cached_property
    def dimensions(self) -> list[str]:
        """The dynamic sizes that the kernel takes as arguments, in order."""
        return sorted(names_within(tuple(getattr(self, field.name) for field in dataclasses.fields(self))))

    def build(self, target: Target) -> Function:
        k = KernelBuilder(self, target)
        self.write(k)
        k.finish()
        return k.function


class LayoutBuilder(Builder, abc.ABC):
    """What fused steps need of any schedule's builder: to reach its buffers through layouts."""

    target: Target
    buffers: list[Memory]
    primitives: Mapping[str, Callable[..., Expr]] = PRIMITIVES

    @abc.abstractmethod
    def size(self, size: Size) -> Index: ...

    @abc.abstractmethod
    def addresses(self, layout: Layout, point: Point) -> Expr:
        """The address in each lane. It is a scalar if they are all the same."""

    @abc.abstractmethod
    def read(self, access: Access, point: Point, shift: Index = 0) -> Expr:
        """The elements at a point, moved by `shift`. An operand that is broadcast gives a scalar."""

    @abc.abstractmethod
    def write(self, access: Access, point: Point, value: Expr, shift: Index = 0) -> None: ...

    @abc.abstractmethod
    def gather(self, step: int, access: Access, point: Point, given: Expr, axis: SubAxis) -> Expr:
        """A read that is moved along an axis by indices from a user's data. One out of range is reported."""

    def size_as_number(self, size: Size) -> Expr:
        """A size as an element of an int64 tensor."""
        return as_expr(self.size(size))

    def offset(self, axis: Axis, index: Index) -> Index:
        """How far an element is from the start of its axis."""
        result: Index = 0
        for position in reversed(range(len(axis))):
            size, stride = map(self.size, axis[position])
            if axis[position].stride != 0:
                result = result + (index % size if position else index) * stride
            index = index // size
        return result

    def address(self, layout: Layout, indices: Sequence[Index]) -> Index:
        return sum(map(self.offset, layout.axes, indices), self._start(layout.offset))

    def _start(self, offset: Size) -> Index:
        """A layout's offset, with any `stored_number` in it loaded from its buffer."""
        loaded: list[Index] = []
        for atoms, scale in offset.terms.items() if isinstance(offset, Dim) else ():
            if stored := next((atom for atom in atoms if atom.function == _STORED), None):
                buffer, index = stored.arguments
                term = Dim({atoms: scale})
                factor = self.size(term // stored_number(buffer, index))
                loaded.append(self.load(self.buffers[buffer], index).to(self.index) * factor)
                offset -= term
        return sum(loaded, self.size(offset))


def from_the_front(given: Expr, size: Index) -> tuple[Expr, Expr]:
    """Indices from a user's data as int64s that count from the front, and which of them are out of range."""
    index, limit = given.to(INDEX), as_expr(size).to(INDEX)
    wrapped = select(index < 0, index + limit, index) if given.dtype.kind == "i" else index
    return wrapped, (wrapped < 0) | (wrapped >= limit)


class KernelBuilder(LayoutBuilder):
    """A kernel's parameters are its task, the thread's scratch memory, and then those that stay the same
    throughout a launch: the fault record, the thread count, the buffers and the dimensions."""

    def __init__(self, template: Template, target: Target) -> None:
        super().__init__()
        self.target = target
        self._task = self.scalar_parameter()
        scratch = self.array_parameter(DType.uint8)
        self._fault = self.array_parameter(INDEX)
        self.threads = self.scalar_parameter()
        self.buffers = [self.array_parameter(dtype) for dtype in template.buffers]
        self._dimensions = {name: self.scalar_parameter() for name in template.dimensions}
        self._sizes: dict[Dim, Expr] = {}
        self.scratch = [
            Memory(scratch.base, dtype, self.size(offset) // dtype.itemsize)
            for (dtype, _), offset in zip(template.scratch(target), template.scratch_offsets(target))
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
            culprits = select(reported, given.to(INDEX), 0)
            self.report(step, fold_lanes(culprits, lambda a, b: select(a.ne(0), a, b)), limit)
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
