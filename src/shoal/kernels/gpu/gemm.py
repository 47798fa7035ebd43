"""GPU matmul kernels: a tiled GEMM for many rows, and float and block-quantised GEMVs for a few."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, evaluate, product
from shoal.kernels.common.builder import Point, next_power_of_two
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.common.quantized_blocks import PackedGroup
from shoal.kernels.gpu.builder import TARGET, THREADS, VECTOR_BYTES, Kernel, WorkgroupBuilder, lanes_for
from shoal.kernels.gpu.tiles import TileOperand, WorkgroupTile
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, Index, fma, imin, literal, reduce_lanes
from shoal.kernels.lang.layout import Layout, canonical_axis
from shoal.kernels.specs.base import Access
from shoal.kernels.specs.matmul import MatmulSpec, QuantizedMatmulSpec, level_bias

F32, I32 = DType.float32, DType.int32
QUANT_PANEL = TARGET.tile_width(F32)
"""How many columns of block-quantised weights are interleaved in one panel for the GPU's GEMV."""


class RowBlock(NamedTuple):
    """Some rows of a matmul's left operand that are multiplied together, by the same right operand."""

    matrix: Index
    """The batch index of the right operand."""
    rows: Index
    row_at: Callable[[Index], Index]
    """Gives a row of the left operand from its position in the block. Past the end it gives a valid row."""


def right_matrix(op: MatmulSpec) -> Access:
    """A matmul's right operand viewed as [batch, K, N], whether or not it is packed in panels."""
    if not op.packed:
        return op.right
    (batch, panels, k_axis, width), offset = op.right.layout
    return Access(op.right.buffer, Layout((batch, k_axis, canonical_axis([*panels, *width])), offset))


@dataclass(frozen=True)
class Gemm(Kernel):
    """A shared-memory GEMM in which each workgroup computes a `width` x `width` tile of the output."""

    op: MatmulSpec
    width: int

    name = "matmul"

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        batch, size_m, _ = self.op.left.shape
        return batch, ceil_divide(size_m, self.width), ceil_divide(self.op.size_n, self.width)

    @property
    def groups(self) -> Size:
        return product(self.grid)

    def write(self, k: WorkgroupBuilder) -> None:
        op, tile = self.op, WorkgroupTile(k, self.op.dtype, self.width)
        batch, tile_m, tile_n = k.unravel(k.group, self.grid[1:])
        row, column, right = tile_m * self.width, tile_n * self.width, right_matrix(op).transposed()
        acc = tile.matmul(TileOperand(op.left, batch, row), TileOperand(right, batch, column))
        corner = Point((batch, row, column), 2, lanes_for(op.size_n))
        tile.store_output(acc, op.body, corner, k.size(op.size_m), k.size(op.size_n))


@dataclass(frozen=True)
class Gemv(Kernel):
    """A matmul of a few rows, in which a group of threads splits K for each output. It is bound by reading
    the right operand, so adjacent threads read adjacent elements of that, and the loads coalesce."""

    op: MatmulSpec
    split_k: int

    name = "matvec"

    @property
    def k_is_contiguous(self) -> bool:
        return right_matrix(self.op).layout.is_contiguous(1, 1)

    @property
    def lanes(self) -> int:
        if not self.k_is_contiguous:
            return lanes_for(self.op.size_n)
        widest = min(VECTOR_BYTES // self.buffers[self.op.right.buffer].itemsize, 8)
        return lanes_for(self.op.size_k, widest)

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        return (
            self.op.left.shape[0],
            self.op.left.shape[1],
            self.op.size_n // (1 if self.k_is_contiguous else self.lanes),
        )

    @property
    def groups(self) -> Size:
        return ceil_divide(product(self.grid), THREADS // self.split_k)

    def matrix(self, k: WorkgroupBuilder, batch: Index, row: Index) -> Index:
        """The batch index of the right operand that a row is multiplied by."""
        return batch

    def write(self, k: WorkgroupBuilder) -> None:
        op, right, per_workgroup = self.op, right_matrix(self.op), THREADS // self.split_k
        vector_axis, lanes_k, lanes_n = (1, self.lanes, 1) if self.k_is_contiguous else (2, 1, self.lanes)
        group, rank, stride = k.thread_groups(self.split_k, adjacent=self.k_is_contiguous)
        item, in_range = k.clamp(k.group * per_workgroup + group, k.size(product(self.grid)))
        batch, row, column = k.unravel(item, self.grid[1:])
        acc, matrix = k.accumulator(op.dtype, self.lanes), self.matrix(k, batch, row)
        with k.strided_loop(rank * lanes_k, op.size_k, self.split_k * lanes_k) as index_k:
            x = k.read(op.left, Point((batch, row, index_k), 2, lanes_k))
            w = k.read(right, Point((matrix, index_k, column * lanes_n), vector_axis, self.lanes))
            acc.fma(x, convert(w, self.buffers[right.buffer], op.dtype, k.target))
        partial = reduce_lanes(acc.get()) if self.k_is_contiguous else acc.get()
        total = k.all_reduce(partial, operator.add, self.split_k, stride)
        with k.when(in_range & rank.eq(0)):
            epilogue(k, op.body, Point((batch, row, column * lanes_n), 2, lanes_n), total)


@dataclass(frozen=True)
class QuantizedGemv(Kernel):
    """A matmul of int8 activations by block-quantised weights. A group of threads splits the blocks along K,
    for four columns of a panel and `height` rows."""

    op: QuantizedMatmulSpec
    height: int

    name = "quantised_matmul"

    @property
    def blocks(self) -> int:
        return evaluate(self.op.size_k, {}) // self.op.block.size

    @property
    def split_k(self) -> int:
        return min(next_power_of_two(self.blocks), 64 if self.height == 1 else 4)

    @property
    def panels(self) -> Size:
        return ceil_divide(self.op.size_n, QUANT_PANEL)

    @property
    def row_blocks(self) -> Size:
        return ceil_divide(self.op.size_m, self.height)

    def row_block(self, k: WorkgroupBuilder, number: Index) -> RowBlock:
        first, size_m = number * self.height, k.size(self.op.size_m)
        return RowBlock(0, size_m - first, lambda i: imin(first + i, size_m - 1))

    @property
    def items(self) -> Size:
        return self.row_blocks * self.panels

    @property
    def groups(self) -> Size:
        return ceil_divide(self.items, THREADS // (self.split_k * TARGET.tile_vectors))

    def write(self, k: WorkgroupBuilder) -> None:
        op, lanes, vectors = self.op, TARGET.lanes(), TARGET.tile_vectors
        column, rank = k.thread % vectors * lanes, k.thread // vectors % self.split_k
        per_panel = self.split_k * vectors
        item, in_range = k.clamp(k.group * (THREADS // per_panel) + k.thread // per_panel, k.size(self.items))
        number, panel = k.unravel(item, [self.panels])
        rows = self.row_block(k, number)
        acc = k.local_array(F32, self.height * lanes)
        with k.loop(0, self.height) as row:
            k.store(acc, row * lanes, literal(0, F32, lanes))
        weights = k.pointer(op.right, rows.matrix, panel, pin=True)
        with k.when(rows.rows > 0), k.loop(rank, self.blocks, self.split_k) as index:
            block = weights + index * (op.block.nbytes * QUANT_PANEL)
            self._add_block(k, block, index, column, rows, acc)
        with k.loop(0, self.height) as row:
            partial = k.load(acc, row * lanes, lanes)
            k.store(acc, row * lanes, k.all_reduce(partial, operator.add, self.split_k, vectors))
        width = lanes_for(op.size_n)
        with k.when(in_range & rank.eq(0)), k.loop(0, self.height) as i, k.loop(0, lanes, width) as j:
            indices = (0, rows.row_at(i), panel * QUANT_PANEL + column + j)
            with k.when((indices[2] < k.size(op.size_n)) & (i < rows.rows)):
                epilogue(k, op.body, Point(indices, 2, width), k.load(acc, i * lanes + j, width))

    def _add_block(
        self, k: WorkgroupBuilder, pointer: Memory, index: Index, column: Index, rows: RowBlock, acc: Memory
    ) -> None:
        """Add one quantised block of K to a thread's accumulators, for each of its rows."""
        op, block = self.op, self.op.block
        groups = block.size // block.group
        for local in range(groups):
            packed, group = PackedGroup(k, block, pointer, local, column), index * groups + local
            weights = [k.let(packed.quants(word)) for word in range(block.group // 4)]
            factor, *floor = map(k.let, packed.factors())
            with k.loop(0, self.height) as i:
                row = k.pin(rows.row_at(i))
                quants = k.pointer(op.left, 0, row, group * block.group).as_dtype(I32)
                scale, total = (k.read(x, Point((0, row, group))) for x in (op.scales, op.totals))
                dot = total.splat(4) if level_bias(block, TARGET.int8_dot) else literal(0, I32, 4)
                for word in range(0, len(weights), 4):
                    activations = k.load(quants, word, 4)
                    for lane, w in enumerate(weights[word : word + 4]):
                        dot = Expr("dot_bytes", I32, w.lanes, [dot, w, activations.lane(lane).splat(w.lanes)])
                term = fma(dot.to(F32), factor * scale, k.load(acc, i * dot.lanes, dot.lanes))
                k.store(acc, i * dot.lanes, fma(floor[0], total, term) if floor else term)
