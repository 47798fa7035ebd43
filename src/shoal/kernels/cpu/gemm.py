"""Matrix products, and through the layout of their left operand, convolutions.

The domain is [batch, rows, columns]. A block of rows meets each panel of columns in turn: the panel stays in
the core's cache, and the rows stream past it, which takes little bandwidth. A tile runs the whole depth in
registers and goes straight through the fused steps, so the result is written once and never read back.
A few rows times a large matrix that is not packed take the schedule in `streamed_gemm` instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from shoal.ir import DType, Size
from shoal.ir.sizes import maximum
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue, prefetch_rows
from shoal.kernels.cpu import microkernel, streamed_gemm
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import Expr, Index, as_expr, least, most, pieces
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.matmul import MatmulSpec
from shoal.kernels.specs.template import Access

_LEAST_TASK_PRODUCTS = 1 << 17
_BLOCK_TILES = 48
_MOST_PANELS_TO_NARROW = 8
_SUMS_IN_FLIGHT = 8
"""With fewer registers of sums each FMA waits for the last, so a low tile that memory does not hold back
keeps several sums of a row. Any other rounds a row in one way, whatever the number of rows."""
_LOW_TILE = 2
_FRACTION = 8
"""Bits after the point in a count of cache lines."""

FetchAhead: TypeAlias = Callable[[Index, int], Callable[[], None]]
"""Given how many rounds a tile's loop has and the bytes of panel that each reads, what to call in each."""


class Lines(NamedTuple):
    """Cache lines to fetch, `stride` elements apart."""

    first: Memory
    stride: Index
    number: Index

    @staticmethod
    def of(first: Memory, elements: Index) -> Lines:
        line = CACHE_LINE // first.dtype.itemsize
        return Lines(first, line, elements // line)


class Tile(NamedTuple):
    """Some rows, and the first `width` columns of a panel."""

    batch: Index
    rows: Sequence[Index]
    width: int
    panel: Memory
    fetch: FetchAhead

    def starts(self, k: KernelBuilder, operand: Access) -> list[Memory]:
        """Where the rows begin in an operand that is [batch, rows, anything]."""
        places = (k.address(operand.layout, [self.batch, row, 0]) for row in self.rows)
        return [k.buffers[operand.buffer] + k.pin(place) for place in places]


AnyMatmul = TypeVar("AnyMatmul", bound=MatmulSpec)


class GemmSchedule(Schedule[AnyMatmul]):
    def scratch(self) -> list[tuple[DType, Size]]:
        if self.op.packed:
            return []
        panel = self.op.left.layout.shape[2] * self.target.tile_width(self.op.dtype)
        return [(self.op.dtype, maximum(panel, streamed_gemm.ACCUMULATORS) if self._may_stream() else panel)]

    def _may_stream(self) -> bool:
        return not (self.op.packed or self.op.cached) and streamed_gemm.suits(
            self.op.left, self.op.right, self.op.dtype, self.target
        )

    def tallest(self) -> int:
        return self.target.tile_height_for(self.widths()[0] // self.target.lanes(self.op.dtype))

    def widths(self) -> list[int]:
        """The widths of tile to compile. A last panel that is at least half empty may have its own."""
        full = last = self.target.tile_width(self.op.dtype)
        if not isinstance(self.op.columns, int) or self.op.columns > _MOST_PANELS_TO_NARROW * full:
            return [full]
        while last > self.target.lanes(self.op.dtype) and (self.op.columns - 1) % full < last // 2:
            last //= 2
        return [last] if self.op.columns <= full or last == full else [full, last]

    def heights(self) -> list[int]:
        return microkernel.tile_heights(self.tallest(), self.op.left.layout.shape[1])

    def prepare(self, k: KernelBuilder, panel: Memory) -> None:
        """Work that all of a panel's tiles share."""

    def multiply(self, k: KernelBuilder, tile: Tile) -> list[Expr]:
        """The tile's results, a vector for each row."""
        (_, rows, width, panel, fetch), left = tile, tile.starts(k, self.op.left)
        layout, pitch = self.op.left.layout, k.target.tile_width(self.op.dtype)
        each_round = fetch(
            k.size(layout.shape[2]) // microkernel.UNROLL, microkernel.UNROLL * pitch * panel.dtype.itemsize
        )
        start = microkernel.zeros(self.op.dtype, width, len(rows))
        registers = len(rows) * width // k.target.lanes(self.op.dtype)
        chains = min(max(_SUMS_IN_FLIGHT // registers, 1), microkernel.UNROLL) if self.op.cached else 1
        return microkernel.multiply_tile(
            k, left, microkernel.runs_of(k, layout.axes[2]), panel, start, each_round, chains
        )

    def write(self, k: KernelBuilder) -> None:
        if self._may_stream():
            rows = self.op.left.layout.shape[1]
            with k.when(k.size(rows) <= streamed_gemm.MOST_ROWS):
                streamed_gemm.write(k, self.op.left, self.op.right, self.op.body, k.scratch[0])
                if isinstance(rows, int):
                    return
                k.finish()
        self._write_by_panels(k)

    def _write_by_panels(self, k: KernelBuilder) -> None:
        batches, rows, depth = map(k.size, self.op.left.layout.shape)
        width, height = k.target.tile_width(self.op.dtype), self.tallest()
        panels, count = pieces(k.size(self.op.columns), width), pieces(rows, height)
        blocks = pieces(count, _BLOCK_TILES)
        cost = pieces(count, most(blocks, 1)) * height * width * (depth + 16)
        with k.loop(*share_out(k, batches * blocks * panels, cost, _LEAST_TASK_PRODUCTS)) as item:
            batch, block, number = unravel(item, [blocks, panels])
            first_tile, end_tile = block * count // blocks, (block + 1) * count // blocks
            panel, fetcher = self._panel(k, batch, number, (number + 1) % panels, end_tile - first_tile)
            self.prepare(k, panel)
            with k.loop(first_tile, end_tile) as tile:
                widths, is_last = self.widths(), as_expr(number).eq(panels - 1)
                for each in widths:
                    with k.when(len(widths) == 1 or (~is_last if each == width else is_last)):
                        corner = Point((batch, 0, number * width), 2, each)
                        self._tile(k, corner, microkernel.tile_rows(rows, count, tile), panel, fetcher)

    def _panel(
        self, k: KernelBuilder, batch: Index, number: Index, following: Index, tile_count: Index
    ) -> tuple[Memory, Fetcher]:
        """A panel, packed now if need be, and the fetcher of the next one."""
        right, layout = k.buffers[self.op.right.buffer], self.op.right.layout
        width, lanes = k.target.tile_width(self.op.dtype), k.target.lanes(self.op.dtype)
        if self.op.packed:
            lines = Lines.of(right + k.address(layout, [batch, following]), k.size(layout.shape[2]) * width)
            return right + k.address(layout, [batch, number]), Fetcher(k, lines, tile_count)
        depth, upcoming = k.size(layout.shape[1]), right + k.address(layout, [batch, 0, following * width])
        pack = functools.partial(microkernel.pack_panel, k, self.op.right, batch, (0, depth), number * width)
        if layout.is_contiguous(2, width):
            pack(k.scratch[0])
            return k.scratch[0], Fetcher(k, Lines(upcoming, k.offset(layout.axes[1], 1), depth), tile_count)
        # Transposing takes about as long as a tile does, so it does a tile's share of the fetching.
        fetcher = Fetcher(k, Lines.of(upcoming, depth * width), tile_count + 1)
        fetch = fetcher.during(self.tallest())
        pack(k.scratch[0], fetch(depth // lanes * (width // lanes), lanes * lanes * right.dtype.itemsize))
        return k.scratch[0], fetcher

    def _tile(
        self, k: KernelBuilder, corner: Point, rows: tuple[Index, Index], panel: Memory, ahead: Fetcher
    ) -> None:
        (first, count), (batch, _, column), width = map(k.pin, rows), corner.indices, corner.lanes
        results = k.local_array(self.op.dtype, self.tallest() * width)
        with k.loop(0, count) as row:
            prefetch_rows(k, self.op.body, Point((batch, first + row, column), 2, width))
        for numbers in microkernel.by_height(k, self.heights(), first, count):
            fetch = _no_fetch if self.op.cached and len(numbers) <= _LOW_TILE else ahead.during(len(numbers))
            tile = Tile(batch, numbers, width, panel, fetch)
            for row, sums in enumerate(self.multiply(k, tile)):
                k.store(results, row * width, sums)
        for mask in microkernel.row_vectors(k, self.op.columns, column, width):
            with k.loop(0, count) as row:
                point = Point((batch, first + row, column), 2, width, mask)
                epilogue(k, self.op.body, point, k.load(results, row * width, width))


def _no_fetch(rounds: Index, round_bytes: int) -> Callable[[], None]:
    return lambda: None


class Fetcher:
    """Fetches the next panel at an even pace over all the tiles that use this one."""

    def __init__(self, k: KernelBuilder, lines: Lines, tile_count: Index) -> None:
        self.k, self.lines, self.tile_count = k, lines, tile_count
        self.progress = k.variable(0)

    def during(self, height: int) -> FetchAhead:
        def plan(rounds: Index, round_bytes: int) -> Callable[[], None]:
            # A low tile is bound by memory and must fetch as fast as it reads. A tall one shares the work.
            k, (first, stride, number) = self.k, self.lines
            per_round = math.ceil(round_bytes / CACHE_LINE / (1 if height <= _LOW_TILE else 2))
            pace = k.pin(
                least(pieces(number << _FRACTION, most(rounds * self.tile_count, 1)), per_round << _FRACTION)
            )

            def each_round() -> None:
                done = self.progress.get()
                for line in range(per_round):
                    k.prefetch(first, ((done >> _FRACTION) + line) * stride, level=2)
                self.progress.set(done + pace)

            return each_round

        return plan
