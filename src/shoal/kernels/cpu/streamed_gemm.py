"""The matmul schedule for a few rows times a large row-major matrix that was not packed ahead.

Such a product is bound by memory, and packing a panel would read one cache line from each row of the matrix.
So a task takes a wide strip of columns and reads it in place, a slab of rows at a time, in the order in which
it lies. The accumulators wait in scratch memory between slabs. Each still adds its terms in order of depth,
so the results have the bits that the packed schedule gives.
"""

from __future__ import annotations

from collections.abc import Sequence

from shoal.ir import DType
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.cpu import microkernel
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Index, fma, least, literal, most, pieces
from shoal.kernels.lang.target import CACHE_LINE, Target
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access

MOST_ROWS = 16
"""With more, packing is a small part of the work, and accumulators that stay in registers gain more."""
ACCUMULATORS = 1 << 13
"""The size of a task's scratch array."""
_SLAB = 8
"""Rows of the matrix that are read together. More could overflow one set of an 8-way cache."""
_LEAST_ELEMENTS = 1 << 16


def suits(left: Access, right: Access, dtype: DType, target: Target) -> bool:
    """Whether the operands allow this schedule, should the rows turn out to be few."""
    (_, rows, _), (_, depth, columns) = left.layout.shape, right.layout.shape
    if not (isinstance(depth, int) and isinstance(columns, int)) or depth * columns < _LEAST_ELEMENTS:
        return False
    whole = depth % _SLAB == 0 and columns % target.tile_width(dtype) == 0
    plain = len(left.layout.axes[2]) == len(right.layout.axes[1]) == 1
    few = not isinstance(rows, int) or rows <= MOST_ROWS
    return whole and plain and few and right.layout.is_contiguous(2, columns)


def write(k: KernelBuilder, left: Access, right: Access, body: Body, sums: Memory) -> None:
    """`left` is [batch, rows, depth], and `right` is [batch, depth, columns]."""
    batches, rows, depth = map(k.size, left.layout.shape)
    width = k.target.tile_width(sums.dtype)
    panels = k.size(right.layout.shape[2]) // width
    fitting = pieces(panels, ACCUMULATORS // width // most(rows, 1))
    strips = k.pin(least(pieces(fitting, k.threads) * k.threads, panels))
    batch, strip = unravel(k.task(batches * strips), [strips])
    first = k.pin(strip * panels // strips)
    count = k.pin((strip + 1) * panels // strips - first)
    with k.loop(0, count * rows) as number:
        k.store(sums, number * width, literal(0, sums.dtype, width))
    heights = microkernel.tile_heights(k.target.tile_height, left.layout.shape[1])
    stride, pitch = k.offset(left.layout.axes[2], 1), k.offset(right.layout.axes[1], 1)
    tile_count = pieces(rows, k.target.tile_height)
    with k.loop(0, depth, _SLAB) as top, k.loop(0, tile_count) as tile:
        first_row, height = map(k.pin, microkernel.tile_rows(rows, tile_count, tile))
        for numbers in microkernel.by_height(k, heights, first_row, height):
            starts = [
                k.buffers[left.buffer] + k.pin(k.address(left.layout, [batch, n, top])) for n in numbers
            ]
            with k.loop(0, count) as panel:
                cells = [sums + (panel * rows + row) * width for row in numbers]
                slab = k.buffers[right.buffer] + k.address(
                    right.layout, [batch, top, (first + panel) * width]
                )
                _add_slab(k, starts, stride, slab, pitch, cells)
    with k.loop(0, rows) as row, k.loop(0, count) as panel:
        point = Point((batch, row, (first + panel) * width), 2, width)
        epilogue(k, body, point, k.load(sums, (panel * rows + row) * width, width))


def _add_slab(
    k: KernelBuilder,
    rows: Sequence[Memory],
    stride: Index,
    slab: Memory,
    pitch: Index,
    cells: Sequence[Memory],
) -> None:
    """Add each row times a panel of a slab to the row's cell. `stride` and `pitch` are steps in depth."""
    dtype, width = cells[0].dtype, k.target.tile_width(cells[0].dtype)
    totals = [k.variable(k.load(cell, 0, width)) for cell in cells]
    # If this loop were unrolled, LLVM would hoist every factor out of the loop over panels, and spill them.
    with k.loop(0, _SLAB, microkernel.UNROLL) as first:
        for step in (first + n for n in range(microkernel.UNROLL)):
            for column in range(0, width, CACHE_LINE // slab.dtype.itemsize):
                k.prefetch(slab, (step + _SLAB) * pitch + column, level=2)
            terms = convert(k.load(slab, step * pitch, width), slab.dtype, dtype, k.target)
            for row, total in zip(rows, totals):
                total.set(fma(k.load(row, step * stride), terms, total.get()))
    for cell, total in zip(cells, totals):
        k.store(cell, 0, total.get())
