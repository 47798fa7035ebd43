"""Matmul of integers into int32, exactly. Each step spreads one word of a row over a panel's columns.

| Left | A word has | Instructions |
|---|---|---|
| uint8 | 4 | Pairs of products in 16 bits, which the weights are too small to overflow; then their sums |
| uint8, with `mixed_quads` | 4 | One dot product of four |
| int16 | 2 | The weights are widened, and products are summed in pairs of 32 bits |
| int8 | 4 | One dot product of four |
"""

from __future__ import annotations

from shoal.ir import DType
from shoal.kernels.cpu import microkernel
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.cpu.gemm import GemmSchedule, Tile
from shoal.kernels.lang.expr import Expr, Index, joined, literal
from shoal.kernels.lang.int8_dot import I8, I16, I32, in_order
from shoal.kernels.lang.target import Target
from shoal.kernels.specs.matmul import Int8MatmulSpec

_UNROLL = 4


class Int8GemmSchedule(GemmSchedule[Int8MatmulSpec]):
    def tallest(self) -> int:
        """Besides a row of the panel, registers hold a word, a product, and for uint8 a vector of ones."""
        spare = self.target.tile_vectors + 2 + (self.op.buffers[self.op.left.buffer] is DType.uint8)
        return min((self.target.registers - spare) // self.target.tile_vectors, self.target.tile_height)

    def multiply(self, k: KernelBuilder, tile: Tile) -> list[Expr]:
        (_, rows, width, panel, fetch), left = tile, tile.starts(k, self.op.left)
        layout, dtype = self.op.left.layout, self.op.buffers[self.op.left.buffer]
        lanes, pitch, group = k.target.lanes(), k.target.tile_width(I32), I32.itemsize // dtype.itemsize
        sums = [[k.variable(literal(0, I32, lanes)) for _ in range(0, width, lanes)] for _ in rows]
        each_round = fetch(k.size(layout.shape[2]) // (_UNROLL * group), _UNROLL * group * pitch)

        def step(depth: Index, offset: Index) -> None:
            stored = [
                k.load(panel, depth * pitch + first * group, lanes * group)
                for first in range(0, width, lanes)
            ]
            weights = [k.let(each.to(I16)) if dtype is I16 else each for each in stored]
            for row, cells in zip(left, sums):
                word = k.load((row + offset).as_dtype(I32)).spread(lanes)
                for cell, column in zip(cells, weights):
                    cell.set(_added(cell.get(), word, column, dtype, k.target))

        *outer, (length, _) = microkernel.runs_of(k, layout.axes[2])
        assert isinstance(length, int)
        with microkernel.each_line(k, outer) as (line, offset):
            unrolled = length - length % (_UNROLL * group)
            with k.loop(0, unrolled, _UNROLL * group) as done:
                each_round()
                for place in range(0, _UNROLL * group, group):
                    step(line * length + done + place, offset + done + place)
            for place in range(unrolled, length, group):
                step(line * length + place, offset + place)
        return [joined([cell.get() for cell in cells]) for cells in sums]


def _added(total: Expr, word: Expr, weights: Expr, dtype: DType, target: Target) -> Expr:
    if target.int8_dot == "mixed_quads":
        return Expr("byte_mixed_quads", I32, total.lanes, [total, word.bits_as(I8), weights])
    if dtype is I8:
        return Expr("byte_quads", I32, total.lanes, [total, weights, word.bits_as(I8)])
    if dtype is I16:
        factors = [word.bits_as(I16), weights]
    else:
        factors = [
            Expr("byte_pairs", I16, 2 * total.lanes, [word.bits_as(I8), weights]),
            literal(1, I16, 2 * total.lanes),
        ]
    return in_order(total + Expr("short_pairs", I32, total.lanes, factors))
