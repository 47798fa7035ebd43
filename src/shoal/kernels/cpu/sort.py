"""The places of each row's first elements in sorted order, for a top-k or a whole sort.

An element's rank and its place are packed into one integer, so no two are equal and the order is stable. A
buffer a little over twice the wanted count is sorted whenever it is full. Its last wanted entry then sets the
bar for the rest of the row, which most vectors fail at a glance.
"""

from __future__ import annotations

from shoal.ir import DType, Size
from shoal.ir.sizes import minimum
from shoal.kernels.common.builder import Point
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out, stop_if_interrupted, vectors
from shoal.kernels.lang.builder import Memory, Variable
from shoal.kernels.lang.expr import (
    INDEX,
    Expr,
    Index,
    any_lane,
    first_lanes,
    lane_numbers,
    least,
    select,
    smaller,
)
from shoal.kernels.specs.sort import SortSpec

_PLACES = 2**32 - 1
_LAST = 2**63 - 1
_MOST_TASK_ELEMENTS = 1 << 18
_LEAST_TASK_ELEMENTS = 1 << 11


class SortSchedule(Schedule[SortSpec]):
    @property
    def room(self) -> Size:
        return minimum(self.op.rows.layout.shape[1], 2 * self.op.places.layout.shape[1] + 8)

    def scratch(self) -> list[tuple[DType, Size]]:
        """Two halves for the merges to go between. Each can take one more vector when it is almost full."""
        return [(INDEX, 2 * (self.room + self.target.lanes()))]

    def write(self, k: KernelBuilder) -> None:
        (rows, length), count = map(k.size, self.op.rows.layout.shape), k.size(self.op.places.layout.shape[1])
        room, lanes, (entries,) = k.pin(k.size(self.room)), k.target.lanes(), k.scratch
        tasks = share_out(k, rows * least(count, 1), length, _LEAST_TASK_ELEMENTS, _MOST_TASK_ELEMENTS)
        with k.when(length > _PLACES):
            k.report(0, length - 1, _PLACES)
            k.finish()
        with k.loop(*tasks) as row:
            for first, mask in vectors(k, 0, room, lanes):
                k.store(entries, first, _packed(self._ranks(k, row, first, mask), first))
            half, filled, seen = k.variable(0), k.variable(room), k.variable(room)
            with k.repeat():
                _merge_sort(k, entries, half, room + lanes, filled.get())
                with k.when(seen.get() >= length):
                    k.leave()
                filled.set(count)
                self._refill(k, row, entries + half.get(), filled, seen)
            with k.loop(0, count) as place:
                k.write(self.op.places, Point((row, place)), k.load(entries + half.get(), place) & _PLACES)

    def _refill(
        self, k: KernelBuilder, row: Index, entries: Memory, filled: Variable, seen: Variable
    ) -> None:
        """Append what beats the last entry, until the buffer is full or the row has ended."""
        length, lanes = k.size(self.op.rows.layout.shape[1]), k.target.lanes()
        bar, candidates = k.let(k.load(entries, filled.get() - 1)), k.local_array(INDEX, lanes)
        with k.repeat():
            first = seen.get()
            with k.when((first >= length) | (filled.get() >= k.size(self.room))):
                k.leave()
            inside = k.let(first_lanes(least(length - first, lanes), lanes))
            ranks = k.let(self._ranks(k, row, first, inside))
            with k.when(any_lane(inside & (ranks < (bar >> 32).to(DType.int32)))):
                k.store(candidates, 0, select(inside, _packed(ranks, first), _LAST))
                with k.loop(0, lanes) as lane:
                    k.store(entries, filled.get(), entry := k.load(candidates, lane))
                    filled.set(filled.get() + (entry < bar).to(INDEX))
            seen.set(first + lanes)

    def _ranks(self, k: KernelBuilder, row: Index, first: Index, mask: Expr | None) -> Expr:
        """Integers in the wanted order. Both zeros have one rank, and NaN is above all numbers."""
        x = k.read(self.op.rows, Point((row, first), 1, k.target.lanes(), mask)).spread(k.target.lanes())
        if x.dtype.kind == "f":
            size = abs(x).bits_as(DType.int32)
            x = select(x.eq(x), select(x < 0, -size, size), 2**31 - 1)
        return ~x if self.op.descending else x


def _packed(ranks: Expr, first: Index) -> Expr:
    return (ranks.to(INDEX) << 32) + (lane_numbers(ranks.lanes) + first)


def _merge_sort(k: KernelBuilder, entries: Memory, half: Variable, pitch: Index, count: Expr) -> None:
    """`half` is where the entries begin, 0 or `pitch`, before and after. No branch depends on the data."""
    run = k.variable(1)
    with k.repeat():
        with k.when((width := run.get()) >= count):
            k.leave()
        stop_if_interrupted(k, count > _MOST_TASK_ELEMENTS)
        source, target = entries + half.get(), entries + (pitch - half.get())
        with k.loop(0, count, 2 * width) as start:
            middle, end = (k.pin(least(start + runs * width, count)) for runs in (1, 2))
            left, right = k.variable(start), k.variable(middle)
            with k.loop(start, end) as place:
                a, b = (
                    select(at < stop, k.load(source, at), _LAST)
                    for at, stop in ((left.get(), middle), (right.get(), end))
                )
                k.store(target, place, smaller(a, b))
                left.set(left.get() + (a < b).to(INDEX))
                right.set(right.get() + (a >= b).to(INDEX))
        half.set(pitch - half.get())
        run.set(2 * width)
