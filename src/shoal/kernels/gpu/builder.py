"""Kernels for GPUs: many workgroups, each of `THREADS` threads that share memory and meet at barriers.

Indices have 32 bits. The host works out every dynamic size, and a kernel reads them from its *arguments*, a
record of int32s in device memory. A vector is a few elements of one thread. Its loads and stores are aligned,
at most `WIDEST` bytes, and never masked: a thread past the end repeats the last item, and writes nothing.
"""

from __future__ import annotations

import abc
import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from shoal.ir import DType, Size
from shoal.ir.sizes import exact_quotient
from shoal.kernels.common.builder import LayoutBuilder, Point, from_the_front
from shoal.kernels.gpu.maths import PRIMITIVES
from shoal.kernels.lang.builder import Function, Memory, carrier
from shoal.kernels.lang.expr import INDEX, Expr, Index, Term, as_expr, least, literal, select, vector
from shoal.kernels.lang.layout import Layout, SubAxis
from shoal.kernels.lang.target import Target
from shoal.kernels.specs.template import Access

I32 = DType.int32
THREADS = 256
WIDEST = 16
TARGET = Target("workgroup", vector_bytes=WIDEST, registers=128, tile_vectors=4)
FAULTS = -1
"""The position of the buffer in which bad indices are reported. It is rows of `FAULT_FIELDS` int32s. The
first begins with 1 after any fault. A step's own row is 1, the axis's size, and the index as an int64."""
FAULT_FIELDS = 4
_MOST_PARTNERS = 16


class Argument(enum.IntEnum):
    """The start of every kernel's arguments. Its sizes follow."""

    GROUPS = 0
    FIRST_FAULT = 1
    """The row of faults for step 0."""


class Gpu(NamedTuple):
    """What the schedules need to know of a GPU."""

    subgroup: int = 1
    """How many consecutive threads can exchange registers without shared memory."""
    has_blas: bool = False


@dataclass
class Binding:
    """A buffer that a kernel touches, with the widths in bytes of its loads and of its stores."""

    position: int
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)


class Built(NamedTuple):
    name: str
    function: Function
    bindings: list[Binding]
    """One for each of the function's parameters."""
    sizes: list[Size]


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """One dispatch as plain data. Its `repr` identifies it."""

    name: ClassVar[str]
    buffers: tuple[DType, ...]

    @property
    @abc.abstractmethod
    def groups(self) -> Size: ...

    @abc.abstractmethod
    def write(self, k: WorkgroupBuilder) -> None: ...

    def build(self, gpu: Gpu, *, guarded: bool = False) -> Built:
        """A `guarded` kernel writes nothing once an earlier one has reported a fault."""
        k = WorkgroupBuilder(self.buffers, gpu)
        with k.writing_where(not guarded or k.load(k.buffers[FAULTS]).eq(0)):
            self.write(k)
        used = {array: binding for array, binding in k.bindings.items() if binding.reads or binding.writes}
        k.function.parameters = list(used)
        return Built(self.name, k.function, list(used.values()), list(k.sizes))


def lanes_for(size: Size, most: int = 4) -> int:
    """How many elements a thread can take at a time along an axis, with none left over."""
    return most if most == 1 or exact_quotient(size, most) is not None else lanes_for(size, most // 2)


class WorkgroupBuilder(LayoutBuilder):
    index = I32
    target = TARGET
    primitives = PRIMITIVES

    def __init__(self, buffers: tuple[DType, ...], gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.thread, self.group = Expr("thread", I32, 1), Expr("group", I32, 1)
        self.buffers = [self.array_parameter(dtype) for dtype in (*buffers, I32)]
        self.bindings = {x.base: Binding(n) for x, n in zip(self.buffers, [*range(len(buffers)), FAULTS])}
        self.sizes: dict[Size, Expr] = {}
        self._writable: Expr | bool = True
        self._meeting_places: dict[DType, Memory] = {}

    def size(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        return self.sizes.setdefault(size, argument(len(Argument) + len(self.sizes)))

    def size_as_number(self, size: Size) -> Expr:
        if isinstance(size, int):
            return as_expr(size)
        high, low = (as_expr(self.size(part)).to(INDEX) for part in (size // 2**31, size % 2**31))
        return (high << 31) + low

    def shared_array(self, dtype: DType, count: int) -> Memory:
        """Memory that the whole workgroup sees."""
        self.function.locals.append(Expr("shared", dtype, 1, detail=count))
        return Memory(self.function.locals[-1], dtype)

    def barrier(self) -> None:
        """Wait for the workgroup's threads and their writes to shared memory. All of them must get here."""
        self.emit("barrier")

    @contextlib.contextmanager
    def writing_where(self, condition: Expr | bool) -> Iterator[None]:
        """Threads that fail the condition go through the motions, barriers too, but `write` nothing."""
        outer = self._writable
        self._writable = both(outer, condition)
        yield
        self._writable = outer

    @contextlib.contextmanager
    def shared_loop(self, first: Index, end: Size, step: int) -> Iterator[Index]:
        """A loop in which each thread begins at its own place within the first step.

        Where it can, it counts from 0 in all of them. Compilers unroll that, so a thread has several loads
        on their way at once.
        """
        if not isinstance(end, int):
            with self.loop(first, self.size(end), step) as index:
                yield index
            return
        with self.loop(0, end, step) as start:
            with self.when(end % step == 0 or start + first < end):
                yield start + first

    def within(self, index: Expr, count: Index) -> tuple[Index, Expr]:
        """The index, or the last valid one if it is past the end, and whether it was valid."""
        return self.pin(least(index, count - 1)), index < count

    def teams(self, size: int, *, neighbours: bool) -> tuple[Expr, Expr, int]:
        """This thread's team in the workgroup, its place in the team, and how far apart the members are."""
        count = THREADS // size
        if neighbours:
            return self.thread // size, self.thread % size, 1
        return self.thread % count, self.thread // count, count

    def across(self, x: Expr, combine: Callable[[Expr, Expr], Expr], team: int, stride: int = 1) -> Expr:
        """Combine `x` over each team of threads that are `stride` apart. All of them get the same bits."""
        end = stride * team
        while stride < min(end, self.gpu.subgroup):
            x = combine(x, self.let(Expr("exchange", x.dtype, x.lanes, [x], stride)))
            stride *= 2
        while stride < end:
            partners = min(end // stride, _MOST_PARTNERS)
            x = self._meet(x, combine, partners, stride)
            stride *= partners
        return self.let(x)

    def _meet(self, x: Expr, combine: Callable[[Expr, Expr], Expr], partners: int, stride: int) -> Expr:
        if x.dtype not in self._meeting_places:
            self._meeting_places[x.dtype] = self.shared_array(x.dtype, THREADS * 4)
        place = self._meeting_places[x.dtype]
        self.barrier()
        self.store(place, self.thread * x.lanes, x)
        self.barrier()
        first = self.let((self.thread & ~((partners - 1) * stride)) * x.lanes)
        result = self.variable(self.load(place, first, x.lanes))
        with self.loop(1, partners) as partner:
            result.set(combine(result.get(), self.load(place, first + partner * stride * x.lanes, x.lanes)))
        return result.get()

    def load(self, memory: Memory, index: Index = 0, lanes: int = 1, mask: Expr | None = None) -> Expr:
        if memory.base.op == "offset":
            base, start = memory.base.args
            first = start.detail if start.op == "literal" else start
            memory = Memory(base, memory.dtype, first // (memory.dtype.itemsize // base.dtype.itemsize))
        if memory.base in self.bindings:
            self.bindings[memory.base].reads.add(lanes * memory.dtype.itemsize)
        return super().load(memory, index, lanes)

    def store(self, memory: Memory, index: Index, value: Term, mask: Expr | None = None) -> None:
        if memory.base in self.bindings:
            self.bindings[memory.base].writes.add(as_expr(value).lanes * memory.dtype.itemsize)
        super().store(memory, index, value)

    def addresses(self, layout: Layout, point: Point) -> Expr:
        places = self._places(layout, point, 1, 0)
        return vector([as_expr(place, I32) for place in places]).to(INDEX)

    def read(self, access: Access, point: Point, shift: Index = 0) -> Expr:
        piece = self._piece(access, point, shift)
        places = self._places(access.layout, point, piece, shift)
        parts = [self.load(self.buffers[access.buffer], place, piece) for place in places]
        return parts[0] if len(parts) == 1 else vector([x.lane(n) for x in parts for n in range(piece)])

    def write(self, access: Access, point: Point, value: Expr, shift: Index = 0) -> None:
        piece = self._piece(access, point, shift)
        with self.when(self._writable):
            for number, place in enumerate(self._places(access.layout, point, piece, shift)):
                part = vector([value.lane(number * piece + n) for n in range(piece)])
                self.store(self.buffers[access.buffer], place, part)

    def gather(self, step: int, access: Access, point: Point, given: Expr, axis: SubAxis) -> Expr:
        index, _ = self.checked_index(step, given, axis.size)
        result = self.variable(literal(0, carrier(self.buffers[access.buffer].dtype), point.lanes))
        with self.when(self.size(axis.size) > 0):
            result.set(self.read(access, point, index * self.size(axis.stride)))
        return result.get()

    def checked_index(self, step: int, given: Expr, size: Size) -> tuple[Expr, Expr]:
        """A user's indices, and which of them were out of range. Those are reported, and become 0."""
        index, bad = from_the_front(given, self.size(size))
        faults = self.buffers[FAULTS]
        for lane in range(given.lanes):
            with self.when(bad.lane(lane)):
                wide, row = given.lane(lane).to(INDEX), (argument(Argument.FIRST_FAULT) + step) * FAULT_FIELDS
                self.store(faults, 0, 1)
                for place, number in enumerate((1, self.size(size), wide.to(I32), (wide >> 32).to(I32))):
                    self.store(faults, row + place, number)
        return select(bad, 0, index.to(I32)), bad

    def _piece(self, access: Access, point: Point, shift: Index) -> int:
        """How many of a point's lanes one instruction can move."""
        layout = access.layout
        if isinstance(shift, Expr) or not layout.varies(point.axis):
            return 1
        strides = [run.stride for axis in layout.axes for run in axis]
        most = min(point.lanes, WIDEST // self.buffers[access.buffer].dtype.itemsize)
        if (piece := layout.contiguous_piece(point.axis, most)) > 1:
            strides.remove(1)
        return min(lanes_for(size, piece) for size in (layout.offset, shift, *strides))

    def _places(self, layout: Layout, point: Point, piece: int, shift: Index) -> list[Index]:
        """The address of each piece of a point, or just one if they are all the same."""
        first = self.address(layout, point.indices)
        places = [first]
        for lane in range(piece, point.lanes, piece) if layout.varies(point.axis) else ():
            if layout.keeps_groups(point.axis, point.lanes):
                places.append(first + lane * self.size(layout.axes[point.axis][-1].stride))
            else:
                moved = [n + lane if axis == point.axis else n for axis, n in enumerate(point.indices)]
                places.append(self.address(layout, moved))
        if isinstance(shift, Expr) and shift.lanes > 1:
            return [places[lane % len(places)] + shift.lane(lane) for lane in range(shift.lanes)]
        return [place + shift for place in places]


def argument(number: int) -> Expr:
    return Expr("argument", I32, 1, detail=int(number))


def both(a: Expr | bool, b: Expr | bool) -> Expr | bool:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b
