"""The square tile at the heart of matmul and attention.

A workgroup's threads form a square, and each keeps squares of 4x4 results in registers. The operands pass
through shared memory a thin slab of the depth at a time, so they may have any layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from shoal.ir import DType
from shoal.ir.sizes import exact_quotient
from shoal.kernels.common.builder import Point
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.gpu.builder import THREADS, WorkgroupBuilder, lanes_for
from shoal.kernels.lang.builder import Memory, Variable
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, Index, as_expr, fma, least, literal, select
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access

SIDE, LANES = 16, 4
"""The threads along a side of the square, and the results that each has side by side."""
SQUARE = SIDE * LANES
_SLAB = THREADS * LANES

Sums: TypeAlias = list[list[Variable]]
"""For each of a thread's rows, its vectors of columns."""


class Strip(NamedTuple):
    """A tile's part of an operand that is [batch, rows or columns, depth]."""

    source: Access
    batch: Index
    first: Index


class Tile:
    def __init__(self, k: WorkgroupBuilder, dtype: DType, width: int) -> None:
        self.k, self.dtype, self.width = k, dtype, width
        self.depth = _SLAB // width
        self.pitch = width + LANES  # the gap spreads a column of the slab over the banks
        self.left, self.right = (k.shared_array(dtype, self.depth * self.pitch) for _ in range(2))
        self.row, self.column = k.let(k.thread // SIDE * LANES), k.let(k.thread % SIDE * LANES)
        """Where this thread's first square lies in the tile."""
        self._squares = range(0, width, SQUARE)

    def zeros(self) -> Sums:
        zero = literal(0, self.dtype, LANES)
        return [[self.k.variable(zero) for _ in self._squares] for _ in range(LANES * len(self._squares))]

    def product(self, left: Strip, right: Strip) -> Sums:
        k, sums = self.k, self.zeros()
        with k.loop(0, k.size(left.source.layout.shape[2]), self.depth) as start:
            puts = [self.fetch(left, start, self.left), self.fetch(right, start, self.right)]
            k.barrier()
            for put in puts:
                put()
            k.barrier()
            self.multiply(sums)
        return sums

    def fetch(self, strip: Strip, start: Index, into: Memory, step: int = 1) -> Callable[[], None]:
        """Read every `step`th element along the depth from `start`, with zeros past its end.

        Returns what puts them in shared memory, for the caller to call once that is free.
        """
        k, layout = self.k, strip.source.layout
        _, count, depth = layout.shape
        axis = 1 if step > 1 or (layout.is_contiguous(1, 1) and not layout.is_contiguous(2, 1)) else 2
        lanes = lanes_for(layout.shape[axis]) if layout.is_contiguous(axis, 1) else 1
        spans = (lanes, 1) if axis == 1 else (1, lanes)
        line = (self.width if axis == 1 else self.depth) // lanes
        fetched: list[tuple[Index, Expr]] = []
        for item in (k.thread + first for first in range(0, _SLAB // lanes, THREADS)):
            major, minor = item // line, item % line * lanes
            place, level = (minor, major) if axis == 1 else (major, minor)
            along = start + level * step
            whole = step == 1 and exact_quotient(depth, self.depth) is not None
            last = (k.size(count) - spans[0], k.size(depth) - spans[1])
            indices = (least(strip.first + place, last[0]), along if whole else least(along, last[1]))
            values = k.read(strip.source, Point((strip.batch, *indices), axis, lanes)).spread(lanes)
            values = convert(values, k.buffers[strip.source.buffer].dtype, self.dtype, k.target)
            values = values if whole else select(along < k.size(depth), values, 0)
            if axis == 1:
                fetched.append((level * self.pitch + place, values))
            else:
                fetched += [((level + n) * self.pitch + place, values.lane(n)) for n in range(lanes)]

        def put() -> None:
            for index, values in fetched:
                k.store(into, index, values)

        return put

    def multiply(self, sums: Sums) -> None:
        """Add the product of the slabs that are in shared memory."""
        k = self.k
        with k.loop(0, self.depth * self.pitch, self.pitch) as level:
            lefts = [k.load(self.left, level + self.row + square, LANES) for square in self._squares]
            rights = [k.load(self.right, level + self.column + square, LANES) for square in self._squares]
            for left, cells in zip((x.lane(n) for x in lefts for n in range(LANES)), sums):
                for right, cell in zip(rights, cells):
                    cell.set(fma(left, right, cell.get()))

    def finish(self, sums: Sums, body: Body, corner: Point, rows: Index, columns: Index) -> None:
        """Take the results that lie within the rows and columns through the fused steps."""
        k, (batch, top, side) = self.k, corner.indices
        width = LANES * len(sums[0])
        results = k.local_array(self.dtype, len(sums) * width)
        for number, cell in enumerate(cell for cells in sums for cell in cells):
            k.store(results, number * LANES, cell.get())
        for i, row in self._owned(len(sums), 1, top + self.row, rows):
            for j, column in self._owned(width, corner.lanes, side + self.column, columns):
                point = Point((batch, row, column), 2, corner.lanes)
                epilogue(k, body, point, k.load(results, i * width + j, corner.lanes))

    def _owned(self, count: int, step: int, first: Index, end: Index) -> Iterator[tuple[Index, Index]]:
        with self.k.loop(0, count, step) as number:
            index = first + number // LANES * SQUARE + number % LANES
            with self.k.when(as_expr(index) < end):
                yield number, index
