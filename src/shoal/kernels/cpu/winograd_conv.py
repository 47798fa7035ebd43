"""3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each 2x2 patch of results, in place of 36.

A task transforms the input under a block of patches. For each panel of filters, the transform's 16 points are
then 16 small matmuls, whose results are transformed back and go through the fused steps. The transforms only
add and halve, so they round about as a direct sum does. But they would turn an infinity into NaN, so a result
that is not finite is worked out again directly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue, prefetch_rows
from shoal.kernels.cpu import microkernel
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.gemm import Fetcher, Lines
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import Expr, Index, any_lane, as_expr, fma, least, literal, most, pieces, select
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.convolution import POINTS, TAPS, WinogradSpec

F32 = DType.float32
_BLOCK_TILES = 5
_GAP = CACHE_LINE // F32.itemsize
"""Keeps the points out of each other's cache sets."""


class WinogradSchedule(Schedule[WinogradSpec]):
    def scratch(self) -> list[tuple[DType, Size]]:
        points = _BLOCK_TILES * self.target.tile_height * POINTS
        return [
            (F32, points * (self.op.image.layout.shape[3] + _GAP)),
            (F32, points * self.target.tile_width(F32)),
        ]

    def write(self, k: KernelBuilder) -> None:
        patches, panels = k.size(self.op.patches), pieces(self.op.filters, k.target.tile_width(F32))
        count = pieces(patches, k.target.tile_height)
        # With too few blocks to go round, threads share the panels, and each transforms the input for itself.
        fewest = pieces(count, _BLOCK_TILES)
        many = k.threads * 3 <= fewest
        blocks = k.let(select(many, pieces(fewest, k.threads) * k.threads, fewest))
        parts = k.let(select(many, 1, least(k.threads, panels)))
        block, part = unravel(k.task(blocks * parts), [parts])
        work = _Block(k, self.op, count, block * count // blocks, (block + 1) * count // blocks)
        work.transform_input()
        with k.loop(part * panels // parts, (part + 1) * panels // parts) as panel:
            work.multiply(panel)
            work.transform_results(panel)


class _Block:
    """Writes the work for a run of register tiles, whose rows are patches."""

    def __init__(
        self, k: KernelBuilder, op: WinogradSpec, count: Index, first_tile: Index, end_tile: Index
    ) -> None:
        self.k, self.op, self.count, self.tiles = k, op, count, (k.pin(first_tile), k.pin(end_tile))
        self.first, self.end = (
            k.pin(microkernel.tile_rows(k.size(op.patches), count, n)[0]) for n in self.tiles
        )
        self.channels, self.width = k.size(op.image.layout.shape[3]), k.target.tile_width(F32)
        self.pitch = self.channels + _GAP
        self.inputs, self.products = k.scratch

    def transform_input(self) -> None:
        k, lanes = self.k, self.k.target.lanes()
        with k.loop(self.first, self.end) as patch:
            batch, top, left = self._corner(patch)
            pixels = [[self._pixel(batch, top + i, left + j) for j in range(4)] for i in range(4)]
            into = self.inputs + k.pin((patch - self.first) * POINTS * self.pitch)

            def transform(read: Callable[[Memory, Expr, Index], Expr]) -> None:
                with k.loop(0, self.channels, lanes) as channel:
                    rows = [_to_points([read(*pixel, channel) for pixel in row]) for row in pixels]
                    for j, column in enumerate(zip(*rows)):
                        for i, point in enumerate(_to_points(column)):
                            k.store(into, (4 * i + j) * self.pitch + channel, point)

            with k.when(pixels[0][0][1] & pixels[3][3][1]):
                transform(lambda pixel, _, channel: k.load(pixel, channel, lanes))
            with k.otherwise():
                transform(lambda pixel, inside, channel: select(inside, k.load(pixel, channel, lanes), 0))

    def multiply(self, panel: Index) -> None:
        k, op, size = self.k, self.op, self.channels * self.width
        heights = microkernel.tile_heights(k.target.tile_height, op.patches)
        with k.loop(0, POINTS) as point:
            filters = k.buffers[op.transformed] + k.pin((panel * POINTS + point) * size)
            fetcher = Fetcher(k, Lines.of(filters + size, size), self.tiles[1] - self.tiles[0])
            with k.loop(*self.tiles) as tile:
                first, needed = map(k.pin, microkernel.tile_rows(k.size(op.patches), self.count, tile))
                for patches in microkernel.by_height(k, heights, first - self.first, needed):
                    places = [k.pin(patch * POINTS + point) for patch in patches]
                    rows = [self.inputs + place * self.pitch for place in places]
                    fetch = fetcher.during(len(rows))(
                        self.channels // microkernel.UNROLL, microkernel.UNROLL * 4 * self.width
                    )
                    zeros = microkernel.zeros(F32, self.width, len(rows))
                    sums = microkernel.multiply_tile(k, rows, [(self.channels, 1)], filters, zeros, fetch)
                    for place, each in zip(places, sums):
                        k.store(self.products, place * self.width, each)

    def transform_results(self, panel: Index) -> None:
        k, op, width = self.k, self.op, self.width
        height, across, results = k.size(op.height), k.size(op.width), k.local_array(F32, 4 * width)
        with k.loop(self.first, self.end) as patch:
            batch, top, left = self._corner(patch)
            products = self.products + (patch - self.first) * POINTS * width
            with k.loop(0, width, k.target.lanes()) as lane:
                points = [k.load(products, n * width + lane, k.target.lanes()) for n in range(POINTS)]
                rows = [_from_points(points[start : start + 4]) for start in range(0, POINTS, 4)]
                for side, column in enumerate(zip(*rows)):
                    for row, result in enumerate(_from_points(column)):
                        k.store(results, (2 * row + side) * width + lane, result)
            with k.loop(0, least(height - top, 2)) as i, k.loop(0, least(across - left, 2)) as j:
                found = k.variable(k.load(results, (2 * i + j) * width, width))
                with k.when(any_lane(~(abs(found.get()) < math.inf))):
                    found.set(self._direct(panel, batch, top + i, left + j))
                pixel = (batch * height + top + i) * across + left + j
                prefetch_rows(k, op.body, Point((0, pixel, (panel + 1) * width), 2, width))
                for mask in microkernel.row_vectors(k, op.filters, panel * width, width):
                    epilogue(k, op.body, Point((0, pixel, panel * width), 2, width, mask), found.get())

    def _direct(self, panel: Index, batch: Index, row: Index, column: Index) -> Expr:
        k, width = self.k, self.width
        total = k.variable(literal(0, F32, width))
        with k.loop(0, TAPS) as tap:
            pixel, inside = self._pixel(batch, row + tap // 3, column + tap % 3)
            filters = k.buffers[self.op.direct] + (panel * TAPS + tap) * self.channels * width
            with k.loop(0, self.channels) as channel:
                x = select(inside, k.load(pixel, channel), 0)
                total.set(fma(x, k.load(filters, channel * width, width), total.get()))
        return total.get()

    def _corner(self, patch: Index) -> list[Index]:
        """A patch's image, and its first row and column of results."""
        k, op = self.k, self.op
        batch, down, along = unravel(patch, [k.size(ceil_divide(size, 2)) for size in (op.height, op.width)])
        return [k.pin(batch), k.pin(down * 2), k.pin(along * 2)]

    def _pixel(self, batch: Index, *padded: Index) -> tuple[Memory, Expr]:
        """The channels at a place in the padded image, or the nearest ones, and whether it is not padding."""
        k, (buffer, layout) = self.k, self.op.image
        wanted = [as_expr(index - k.size(before)) for index, before in zip(padded, self.op.before)]
        row, column = (most(least(n, k.size(size) - 1), 0) for n, size in zip(wanted, layout.shape[1:3]))
        inside = k.let(wanted[0].eq(row) & wanted[1].eq(column))
        return k.buffers[buffer] + k.pin(k.address(layout, [batch, row, column])), inside


def _to_points(x: Sequence[Expr]) -> list[Expr]:
    return [x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]]


def _from_points(x: Sequence[Expr]) -> list[Expr]:
    return [x[0] + x[1] + x[2], x[1] - x[2] - x[3]]
