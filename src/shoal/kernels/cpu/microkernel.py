"""The register tile at the heart of matmul and attention, and the panels that feed it.

A tile is a few rows of the result, each one wide vector. Each step along the depth loads one row of a panel,
and multiplies it by one scalar of the left operand for every row. So the left operand may have any layout,
and only the right one is packed: [depth, width], contiguous.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from shoal.ir import DType, Size
from shoal.ir.sizes import exact_quotient
from shoal.kernels.common.builder import Point
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import (
    Expr,
    Index,
    as_expr,
    first_lanes,
    fma,
    least,
    literal,
    transposed,
    transposed_quads,
)
from shoal.kernels.lang.layout import Axis
from shoal.kernels.specs.template import Access

UNROLL = 4
_LONGEST_UNROLLED_RUN = 8
_BAND = 128
"""Rows of a panel that are transposed together, so that they stay in the L1 cache until they are full."""


def multiply_tile(
    k: KernelBuilder,
    rows: Sequence[Memory],
    depth: Sequence[tuple[Index, Index]],
    panel: Memory,
    sums: Sequence[Expr],
    each_round: Callable[[], None] = lambda: None,
    chains: int = 1,
) -> list[Expr]:
    """Add `rows` times `panel` to `sums`. `depth` is the size and stride of each run along a row.

    `each_round` is called once for every `UNROLL` steps. The steps take turns among so many `chains` of sums.
    """
    dtype, width, pitch = sums[0].dtype, sums[0].lanes, k.target.tile_width(sums[0].dtype)
    cells = [list(map(k.variable, x)) for x in (sums, *[zeros(dtype, width, len(sums))] * (chains - 1))]

    def steps(first: Index, count: int, offset: Index, stride: Index) -> None:
        for step in range(count):
            right = k.load(panel, (first + step) * pitch, width)
            right = convert(right, panel.dtype, dtype, k.target)
            for row, cell in zip(rows, cells[step % chains]):
                cell.set(fma(k.load(row, offset + step * stride), right, cell.get()))

    *outer, (length, stride) = depth or [(1, 0)]
    with each_line(k, outer) as (line, offset):
        short = isinstance(length, int) and length <= _LONGEST_UNROLLED_RUN
        rest = length if short else length % UNROLL
        with k.loop(0, length - rest, UNROLL) as done:
            each_round()
            steps(line * length + done, UNROLL, offset + done * stride, stride)
        if isinstance(rest, int):
            steps(line * length + (length - rest), rest, offset + (length - rest) * stride, stride)
        else:
            with k.loop(length - rest, length) as done:
                steps(line * length + done, 1, offset + done * stride, stride)
    return [functools.reduce(operator.add, (cell.get() for cell in row)) for row in zip(*cells)]


@contextlib.contextmanager
def each_line(k: KernelBuilder, runs: Sequence[tuple[Index, Index]]) -> Iterator[tuple[Index, Index]]:
    """Loop over the outer runs of a row, giving the number of each innermost run and where it starts."""
    with contextlib.ExitStack() as loops:
        line: Index = 0
        offset: Index = 0
        for size, stride in runs:
            counter = loops.enter_context(k.loop(0, size))
            line, offset = line * size + counter, offset + counter * stride
        yield line, offset


def runs_of(k: KernelBuilder, axis: Axis) -> list[tuple[Index, Index]]:
    return [(k.size(run.size), k.size(run.stride)) for run in axis]


def zeros(dtype: DType, width: int, height: int) -> list[Expr]:
    return [literal(0, dtype, width)] * height


def tile_heights(tallest: int, rows: Size | None) -> list[int]:
    """The heights of tile to compile for so many rows: at most two if they are known."""
    if not isinstance(rows, int):
        return [height for height in (1, 2, 3, 4, 5, 6, 8, 10) if height < tallest] + [tallest]
    tiles = max(-(-rows // tallest), 1)
    return sorted({max(rows // tiles, 1), max(-(-rows // tiles), 1)})


def tile_rows(rows: Index, tiles: Index, tile: Index) -> tuple[Index, Index]:
    """A tile's first row and its height. The rows are spread evenly, since a very low tile is slow."""
    low, taller = rows // tiles, rows % tiles
    first = tile * low + least(tile, taller)
    return first, low + least(tile + 1, taller) - least(tile, taller)


def by_height(k: KernelBuilder, heights: Sequence[int], first: Index, count: Index) -> Iterator[list[Index]]:
    """Yield the row numbers for each height, inside the branch where it is the lowest that has `count` rows.

    A tile with a row to spare repeats the last one.
    """
    for lower, height in zip([heights[0] - 1, *heights], heights):
        with k.when(len(heights) == 1 or (as_expr(count) > lower) & (as_expr(count) <= height)):
            yield [first + (row if row <= lower else least(row, count - 1)) for row in range(height)]


def pack_panel(
    k: KernelBuilder,
    source: Access,
    batch: Index,
    depth: tuple[Index, Index],
    first: Index,
    panel: Memory,
    each_square: Callable[[], None] = lambda: None,
) -> None:
    """Copy a range of rows of [batch, depth, columns] into a panel, from column `first` on.

    Columns past the end repeat the last one or are zeros. A transposed source is copied in squares of one
    vector a side, and `each_square` is called for each.
    """
    width, lanes = k.target.tile_width(panel.dtype), k.target.lanes(panel.dtype)
    dtype, (start, stop) = k.buffers[source.buffer].dtype, depth
    columns = k.size(source.layout.shape[2])

    def put(row: Index, column: Index, values: Expr) -> None:
        k.store(panel, (row - start) * width + column, convert(values, dtype, panel.dtype, k.target))

    def copy(rows_from: Index, mask: Expr | None) -> None:
        with k.loop(rows_from, stop) as row:
            put(row, 0, k.read(source, Point((batch, row, first), 2, width, mask)).spread(width))

    def transpose_square(row: Index, group: Index) -> None:
        places = [least(first + group + lane, columns - 1) for lane in range(lanes)]
        # With eight lanes, loading half vectors moves elements between the halves without a shuffle.
        height, transpose = (4, transposed_quads) if lanes == 8 else (lanes, transposed)
        for top in (row + offset for offset in range(0, lanes, height)):
            lines = transpose([k.read(source, Point((batch, top, place), 1, height)) for place in places])
            for line, values in enumerate(lines):
                put(top + line, group, values)

    if source.layout.varies(2) and not source.layout.is_contiguous(2, width):
        squares = start
        if source.layout.varies(1) and source.layout.is_contiguous(1, lanes):
            squares = stop - (stop - start) % lanes
            with (
                k.loop(start, squares, _BAND) as band,
                k.loop(0, width, lanes) as group,
                k.loop(band, least(band + _BAND, squares), lanes) as row,
            ):
                each_square()
                transpose_square(row, group)
        with k.loop(squares, stop) as row, k.loop(0, width) as column:
            put(row, column, k.read(source, Point((batch, row, least(first + column, columns - 1)))))
    elif isinstance(columns, int) and columns % width == 0:
        copy(start, None)
    else:
        with k.when(first + width <= columns):
            copy(start, None)
        with k.when(first + width > columns):
            copy(start, first_lanes(columns - first, width))


def row_vectors(k: KernelBuilder, columns: Size, first: Index, width: int) -> Iterator[Expr | None]:
    """Yield the mask for `width` columns from `first`, inside the branch where it applies."""
    if exact_quotient(columns, width) is not None:
        yield None
        return
    left = k.size(columns) - first
    with k.when((not isinstance(columns, int) or columns > width) and left >= width):
        yield None
    with k.when(left < width):
        yield first_lanes(left, width)
