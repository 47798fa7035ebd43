"""The CPU kernel for argsort and top-k.

Each element's sort key and index are packed into one int64, so entries are distinct and the sort is stable. A
buffer of a little over 2k entries is merge-sorted whenever it is full. Its k-th entry then becomes a
threshold for the rest of the row, and most vectors are rejected with one comparison.
"""

from __future__ import annotations

from shoal.ir import DType, Size
from shoal.ir.sizes import minimum
from shoal.kernels.common.builder import Point
from shoal.kernels.common.sort_keys import sort_keys
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import stop_if_interrupted, task_range, vector_loop
from shoal.kernels.lang.builder import Memory, Variable
from shoal.kernels.lang.expr import INDEX, Expr, Index, any_lane, imin, iota, prefix_mask, select, vmin
from shoal.kernels.specs.sort import SortSpec

_INDEX_MASK = 2**32 - 1
_SENTINEL = 2**63 - 1
_MAX_TASK_ELEMENTS = 1 << 18
_MIN_TASK_ELEMENTS = 1 << 11


class SortSchedule(Schedule[SortSpec]):
    @property
    def capacity(self) -> Size:
        return minimum(self.op.keys.shape[1], 2 * self.op.indices.shape[1] + 8)

    def scratch(self) -> list[tuple[DType, Size]]:
        """The two halves of the merge sort's ping-pong buffer, each with room for one vector past its
        capacity."""
        return [(INDEX, 2 * (self.capacity + self.target.lanes()))]

    def write(self, k: KernelBuilder) -> None:
        (rows, length), count = k.shape(self.op.keys), k.size(self.op.indices.shape[1])
        capacity, lanes, (entries,) = k.pin(k.size(self.capacity)), k.target.lanes(), k.scratch
        tasks = task_range(k, rows * imin(count, 1), length, _MIN_TASK_ELEMENTS, _MAX_TASK_ELEMENTS)
        with k.when(length > _INDEX_MASK):
            k.report(0, length - 1, _INDEX_MASK)
            k.ret()
        with k.loop(*tasks) as row:
            for first, mask in vector_loop(k, 0, capacity, lanes):
                k.store(entries, first, _pack_entries(self._sort_keys(k, row, first, mask), first))
            half, filled, scanned = k.variable(0), k.variable(capacity), k.variable(capacity)
            with k.repeat():
                _merge_sort(k, entries, half, capacity + lanes, filled.get())
                with k.when(scanned.get() >= length):
                    k.break_()
                filled.set(count)
                self._refill(k, row, entries + half.get(), filled, scanned)
            with k.loop(0, count) as position:
                k.write(
                    self.op.indices,
                    Point((row, position)),
                    k.load(entries + half.get(), position) & _INDEX_MASK,
                )

    def _refill(
        self, k: KernelBuilder, row: Index, entries: Memory, filled: Variable, scanned: Variable
    ) -> None:
        """Scan on along a row for top-k, appending each element that sorts before the current k-th entry,
        until the buffer is full or the row ends."""
        length, lanes = k.size(self.op.keys.shape[1]), k.target.lanes()
        threshold, candidates = k.let(k.load(entries, filled.get() - 1)), k.local_array(INDEX, lanes)
        with k.repeat():
            first = scanned.get()
            with k.when((first >= length) | (filled.get() >= k.size(self.capacity))):
                k.break_()
            in_bounds = k.let(prefix_mask(imin(length - first, lanes), lanes))
            keys = k.let(self._sort_keys(k, row, first, in_bounds))
            with k.when(any_lane(in_bounds & (keys < (threshold >> 32).to(DType.int32)))):
                k.store(candidates, 0, select(in_bounds, _pack_entries(keys, first), _SENTINEL))
                with k.loop(0, lanes) as lane:
                    k.store(entries, filled.get(), entry := k.load(candidates, lane))
                    filled.set(filled.get() + (entry < threshold).to(INDEX))
            scanned.set(first + lanes)

    def _sort_keys(self, k: KernelBuilder, row: Index, first: Index, mask: Expr | None) -> Expr:
        x = k.read(self.op.keys, Point((row, first), 1, k.target.lanes(), mask)).splat(k.target.lanes())
        return sort_keys(x, self.op.descending)


def _pack_entries(keys: Expr, first: Index) -> Expr:
    return (keys.to(INDEX) << 32) + (iota(keys.lanes) + first)


def _merge_sort(k: KernelBuilder, entries: Memory, half: Variable, pitch: Index, count: Expr) -> None:
    """Emit a bottom-up merge sort of `count` entries, with no data-dependent branch. `half` holds the offset
    of the ping-pong half that has the entries, 0 or `pitch`, both before and after."""
    run = k.variable(1)
    with k.repeat():
        with k.when((width := run.get()) >= count):
            k.break_()
        stop_if_interrupted(k, count > _MAX_TASK_ELEMENTS)
        source, target = entries + half.get(), entries + (pitch - half.get())
        with k.loop(0, count, 2 * width) as start:
            middle, end = (k.pin(imin(start + sub_axes * width, count)) for sub_axes in (1, 2))
            left, right = k.variable(start), k.variable(middle)
            with k.loop(start, end) as position:
                cursors = ((left.get(), middle), (right.get(), end))
                a, b = (select(cursor < stop, k.load(source, cursor), _SENTINEL) for cursor, stop in cursors)
                k.store(target, position, vmin(a, b))
                left.set(left.get() + (a < b).to(INDEX))
                right.set(right.get() + (a >= b).to(INDEX))
        half.set(pitch - half.get())
        run.set(2 * width)
