"""The float GEMM microkernel that matmul, convolution and attention share, and the packing of its B panels.

A register tile holds a few rows of the output in accumulators, one wide vector per row. Each step along K
loads one row of a panel and multiplies it by one broadcast element of A for each output row. So A may have
any layout, and only B is packed, into contiguous panels of [K, tile width].
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from shoal.ir import DType, Size
from shoal.kernels.common.builder import Point
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import (
    Expr,
    Index,
    as_expr,
    imin,
    literal,
    prefix_mask,
    transpose,
    transpose_8x4,
)
from shoal.kernels.lang.layout import Axis, is_multiple
from shoal.kernels.specs.base import Access

UNROLL = 4
_MAX_FULL_UNROLL = 8
_TRANSPOSE_ROWS = 128
"""A transposed B is packed this many panel rows at a time, so that they stay in L1 until
they are complete."""


SizesAndStrides: TypeAlias = Sequence[tuple[Index, Index]]


def multiply_tile(
    k: KernelBuilder,
    rows: Sequence[Memory],
    k_axis: SizesAndStrides,
    panel: Memory | Callable[[Index], Expr],
    initial: Sequence[Expr],
    prefetch: Callable[[], None] = lambda: None,
    chains: int = 1,
) -> list[Expr]:
    """Emit the GEMM microkernel: return `initial + rows @ panel`, as one accumulator vector per row of A.

    `k_axis` is the size and stride of each sub-axis of A along K. `prefetch` is called once per `UNROLL`
    steps. With several `chains`, successive steps use separate accumulators, which are summed at the end.
    A `panel` that is not packed in memory is a function that loads its row for a step along K.
    """
    dtype, width, pitch = initial[0].dtype, initial[0].lanes, k.target.tile_width(initial[0].dtype)
    extra_chains = [zeros(dtype, width, len(initial))] * (chains - 1)
    accumulators = [list(map(k.variable, chain)) for chain in (initial, *extra_chains)]

    def steps(first: Index, count: int, offset: Index, stride: Index) -> None:
        for step in range(count):
            if callable(panel):
                b = panel(first + step)
            else:
                b = convert(k.load(panel, (first + step) * pitch, width), panel.dtype, dtype, k.target)
            for row, acc in zip(rows, accumulators[step % chains]):
                acc.fma(k.load(row, offset + step * stride), b)

    *outer, (length, stride) = k_axis or [(1, 0)]
    with outer_k_loops(k, outer) as (segment, offset):
        short = isinstance(length, int) and length <= _MAX_FULL_UNROLL
        tail = length if short else length % UNROLL
        with k.loop(0, length - tail, UNROLL) as done:
            prefetch()
            steps(segment * length + done, UNROLL, offset + done * stride, stride)
        if isinstance(tail, int):
            steps(segment * length + (length - tail), tail, offset + (length - tail) * stride, stride)
        else:
            with k.loop(length - tail, length) as done:
                steps(segment * length + done, 1, offset + done * stride, stride)
    return [functools.reduce(operator.add, (acc.get() for acc in row)) for row in zip(*accumulators)]


@contextlib.contextmanager
def outer_k_loops(k: KernelBuilder, outer: SizesAndStrides) -> Iterator[tuple[Index, Index]]:
    """Emit loops over the outer sub-axes of K, such as a convolution's taps. Yields the number of the current
    innermost segment of K, and the offset in a row of A at which it starts."""
    with contextlib.ExitStack() as loops:
        segment: Index = 0
        offset: Index = 0
        for size, stride in outer:
            counter = loops.enter_context(k.loop(0, size))
            segment, offset = segment * size + counter, offset + counter * stride
        yield segment, offset


def sub_axes(k: KernelBuilder, axis: Axis) -> SizesAndStrides:
    """The size and stride of each sub-axis of a layout's axis, as values in the kernel."""
    return [(k.size(sub.size), k.size(sub.stride)) for sub in axis]


def zeros(dtype: DType, width: int, height: int) -> list[Expr]:
    return [literal(0, dtype, width)] * height


def tile_heights(max_height: int, size_m: Size | None) -> list[int]:
    """The register tile heights to compile for M rows: at most two if M is static, and otherwise enough to
    cover every height up to `max_height`."""
    if not isinstance(size_m, int):
        return [height for height in (1, 2, 3, 4, 5, 6, 8, 10) if height < max_height] + [max_height]
    tiles = max(-(-size_m // max_height), 1)
    return sorted({max(size_m // tiles, 1), max(-(-size_m // tiles), 1)})


def tile_rows(size_m: Index, tiles: Index, tile: Index) -> tuple[Index, Index]:
    """The first row and the height of a register tile. The M rows are spread evenly over the tiles, since a
    leftover tile of very few rows would be slow."""
    height, taller = size_m // tiles, size_m % tiles
    return tile * height + imin(tile, taller), height + imin(tile + 1, taller) - imin(tile, taller)


def by_height(k: KernelBuilder, heights: Sequence[int], first: Index, count: Index) -> Iterator[list[Index]]:
    """Emit a branch for each compiled tile height, taken if it is the smallest that holds `count` rows, and
    yield the tile's row indices inside it. Spare rows of a tile repeat the last real row."""
    for lower, height in zip([heights[0] - 1, *heights], heights):
        with k.when(len(heights) == 1 or (as_expr(count) > lower) & (as_expr(count) <= height)):
            yield [first + (row if row <= lower else imin(row, count - 1)) for row in range(height)]


def pack_panel(
    k: KernelBuilder,
    source: Access,
    batch: Index,
    k_range: tuple[Index, Index],
    first: Index,
    panel: Memory,
    prefetch: Callable[[], None] = lambda: None,
) -> None:
    """Pack the rows `k_range` of a [batch, K, N] operand into a GEMM panel, from column `first` on.

    Columns past N repeat the last one or are zeros. A transposed source is copied in square blocks of one
    vector a side, and `prefetch` is called once per block.
    """
    width, lanes = k.target.tile_width(panel.dtype), k.target.lanes(panel.dtype)
    dtype, (start, stop) = k.buffers[source.buffer].dtype, k_range
    size_n = k.size(source.shape[2])

    def store(row: Index, column: Index, values: Expr) -> None:
        k.store(panel, (row - start) * width + column, convert(values, dtype, panel.dtype, k.target))

    def copy(rows_from: Index, mask: Expr | None) -> None:
        with k.loop(rows_from, stop) as row:
            store(row, 0, k.read(source, Point((batch, row, first), 2, width, mask)).splat(width))

    def transpose_block(row: Index, group: Index) -> None:
        columns = [imin(first + group + lane, size_n - 1) for lane in range(lanes)]
        # On AVX2, loading half vectors and pairing them up saves the slow shuffles across 128-bit halves.
        height, transpose_rows = (4, transpose_8x4) if lanes == 8 else (lanes, transpose)
        for top in (row + offset for offset in range(0, lanes, height)):
            loaded = [k.read(source, Point((batch, top, column), 1, height)) for column in columns]
            for line, values in enumerate(transpose_rows(loaded)):
                store(top + line, group, values)

    if source.layout.varies(2) and not source.layout.is_contiguous(2, width):
        blocked_end = start
        if source.layout.varies(1) and source.layout.is_contiguous(1, lanes):
            blocked_end = stop - (stop - start) % lanes
            with (
                k.loop(start, blocked_end, _TRANSPOSE_ROWS) as band,
                k.loop(0, width, lanes) as group,
                k.loop(band, imin(band + _TRANSPOSE_ROWS, blocked_end), lanes) as row,
            ):
                prefetch()
                transpose_block(row, group)
        with k.loop(blocked_end, stop) as row, k.loop(0, width) as column:
            store(row, column, k.read(source, Point((batch, row, imin(first + column, size_n - 1)))))
    elif isinstance(size_n, int) and size_n % width == 0:
        copy(start, None)
    else:
        with k.when(first + width <= size_n):
            copy(start, None)
        with k.when(first + width > size_n):
            copy(start, prefix_mask(size_n - first, width))


def column_masks(k: KernelBuilder, size_n: Size, first: Index, width: int) -> Iterator[Expr | None]:
    """Emit branches for a full and a partial vector of `width` output columns from `first`, and yield the
    lane mask inside each, which is None for the full one."""
    if is_multiple(size_n, width):
        yield None
        return
    remaining = k.size(size_n) - first
    with k.when((not isinstance(size_n, int) or size_n > width) and remaining >= width):
        yield None
    with k.when(remaining < width):
        yield prefix_mask(remaining, width)
