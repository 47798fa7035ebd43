"""Scatter, in place. One thread applies all the updates that could collide, in order."""

from __future__ import annotations

from collections.abc import Iterator

from shoal.ir import DType, Size
from shoal.ir.sizes import exact_quotient, minimum, round_up
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out, vectors
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import INDEX, Expr, Index, as_expr, larger, least, literal, pieces
from shoal.kernels.specs.scatter import LONGEST_PLAIN_SUM, ScatterSpec

_SAMPLED_ONE_IN, _MANY_SAMPLES = 64, 32
"""It first samples its indices, to see whether any destination gets some 2,000 updates or more."""
_PLAIN_ADDS = 255
"""If so, each destination that has had this many updates goes on in float64."""
_BLOCK = 256
_COUNTED_COLUMNS = 16
"""Where each column has its own indices, and so its own counts of updates, this many are taken at a time."""
_LEAST_TASK_UPDATES = 1 << 14


class ScatterSchedule(Schedule[ScatterSpec]):
    def _lanes(self) -> int:
        return (
            1
            if self.op.indices.layout.varies(2) or not self.op.destination.layout.varies(2)
            else self.target.lanes()
        )

    def _widths(self) -> tuple[Size, Size]:
        """For the columns that are counted together: the indices of an update, and the columns of each."""
        inner = self.op.updates.layout.shape[2]
        if self.op.indices.layout.varies(2):
            return minimum(inner, _COUNTED_COLUMNS), 1
        return 1, round_up(minimum(inner, _BLOCK), self._lanes())

    def scratch(self) -> list[tuple[DType, Size]]:
        """For a long sum: each destination's count of updates, where its float64 total is, and the totals."""
        if not self.op.can_drift:
            return []
        count, (indices, columns) = self.op.updates.layout.shape[1], self._widths()
        destinations = self.op.size * indices * minimum(count // LONGEST_PLAIN_SUM, 1)
        totals = minimum(count * indices // _PLAIN_ADDS, destinations) * columns
        return [(DType.uint8, destinations), (DType.int64, destinations), (DType.float64, totals)]

    def write(self, k: KernelBuilder) -> None:
        outer, count, inner = map(k.size, self.op.updates.layout.shape)
        blocks = pieces(inner, _BLOCK)
        tasks = share_out(k, outer * blocks, count * least(inner, _BLOCK), _LEAST_TASK_UPDATES)
        counted = _COUNTED_COLUMNS if self.op.indices.layout.varies(2) else _BLOCK
        with k.loop(*tasks) as item:
            row, block = unravel(item, [blocks])
            first, last = block * _BLOCK, least((block + 1) * _BLOCK, inner)
            is_plain: Expr | bool = True
            if self.op.can_drift:
                most = k.variable(literal(0, DType.uint8))
                with k.when(count > LONGEST_PLAIN_SUM), k.loop(first, last, counted) as start:
                    self._sample(k, row, start, least(start + counted, last), most)
                is_plain = most.get() < _MANY_SAMPLES
                with k.when(~is_plain), k.loop(first, last, counted) as start:
                    self._long_sum(k, row, start, least(start + counted, last))
            with k.when(is_plain), k.loop(0, count) as update:
                for start, stop, index in self._indexed(k, row, update, first, last):
                    self._combine(k, row, update, start, stop, index)

    def _indexed(
        self, k: KernelBuilder, row: Index, update: Index, start: Index, stop: Index
    ) -> Iterator[tuple[Index, Index, Expr]]:
        """Yield each range of an update's columns that shares an index, and that index."""

        def index(column: Index) -> Expr:
            return k.let(
                k.checked_index(0, k.read(self.op.indices, Point((row, update, column))), self.op.size, None)
            )

        if self.op.indices.layout.varies(2):
            with k.loop(start, stop) as column:
                yield column, column + 1, index(column)
        else:
            yield start, stop, index(start)

    def _points(
        self, k: KernelBuilder, row: Index, update: Index, start: Index, stop: Index
    ) -> Iterator[Point]:
        if (lanes := self._lanes()) == 1 and self.op.indices.layout.varies(2):
            yield Point((row, update, start))
            return
        whole = exact_quotient(self.op.updates.layout.shape[2], lanes) is not None
        for column, mask in vectors(k, start, stop, lanes, whole):
            yield Point((row, update, column), 2, lanes, mask)

    def _combine(
        self, k: KernelBuilder, row: Index, update: Index, start: Index, stop: Index, index: Expr
    ) -> None:
        shift = index * k.size(self.op.stride)
        for point in self._points(k, row, update, start, stop):
            values = k.read(self.op.updates, point)
            if self.op.mode != "set":
                values = PRIMITIVES[self.op.mode](k.read(self.op.destination, point, shift), values)
            k.write(self.op.destination, point, values, shift)

    def _zero_counts(self, k: KernelBuilder) -> None:
        """Scratch arrays are whole cache lines, so the last vector fits."""
        destinations, lanes = k.size(self.op.size * self._widths()[0]), k.target.vector_bytes
        with k.loop(0, destinations, lanes) as place:
            k.store(k.scratch[0], place, literal(0, DType.uint8, lanes))

    def _sample(self, k: KernelBuilder, row: Index, first: Index, last: Index, most: Variable) -> None:
        """Raise `most` to the most samples that fall on one destination. A hash picks one update from each
        stretch, so that the choice is the same in every run and no periodic pattern escapes it."""
        counts, indices = k.scratch[0], k.size(self._widths()[0])
        self._zero_counts(k)
        with k.loop(0, k.size(self.op.updates.layout.shape[1]) // _SAMPLED_ONE_IN) as stretch:
            mixed = as_expr(stretch).to(DType.uint32) * 0x9E3779B1
            offset = ((mixed ^ mixed >> 15) * 0x85EBCA6B >> 16).to(INDEX) % _SAMPLED_ONE_IN
            for start, _, index in self._indexed(
                k, row, k.let(offset + stretch * _SAMPLED_ONE_IN), first, last
            ):
                place = index * indices + (start - first)
                k.store(counts, place, seen := k.load(counts, place) + 1)
                most.set(larger(most.get(), seen))

    def _long_sum(self, k: KernelBuilder, row: Index, first: Index, last: Index) -> None:
        """Most destinations get few updates, and cost only a count. The others get a total in float64."""
        (counts, slots, totals), (indices, columns) = k.scratch, map(k.size, self._widths())
        self._zero_counts(k)
        used = k.variable(0)
        with k.loop(0, k.size(self.op.updates.layout.shape[1])) as update:
            for start, stop, index in self._indexed(k, row, update, first, last):
                place, shift = k.let(index * indices + (start - first)), index * k.size(self.op.stride)
                seen = k.load(counts, place)
                with k.when(seen < _PLAIN_ADDS):
                    k.store(counts, place, seen + 1)
                    self._combine(k, row, update, start, stop, index)
                    with k.when(seen.eq(_PLAIN_ADDS - 1)):
                        k.store(slots, place, slot := used.get())
                        used.set(slot + columns)
                        for point in self._points(k, row, update, start, stop):
                            total = k.read(self.op.destination, point, shift).to(DType.float64)
                            k.store(totals, slot + (point.indices[2] - start), total.spread(point.lanes))
                with k.otherwise():
                    slot = k.load(slots, place)
                    for point in self._points(k, row, update, start, stop):
                        at = slot + (point.indices[2] - start)
                        total = k.load(totals, at, point.lanes) + k.read(self.op.updates, point).to(
                            DType.float64
                        )
                        k.store(totals, at, total)
                        k.write(self.op.destination, point, total.to(DType.float32), shift)
