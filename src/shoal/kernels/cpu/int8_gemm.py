"""The CPU microkernel for exact integer GEMM, with int32 accumulators.

Each step along K broadcasts one 32-bit word of a row of A and multiplies it by the packed int8 panel of B.

| A's dtype | Elements per word | Instructions |
|---|---|---|
| uint8 | 4 | pmaddubsw, which the weights are too small to saturate, and then pmaddwd by ones |
| uint8, with VNNI | 4 | One dot product of four |
| int16 | 2 | pmaddwd, on weights that are widened to int16 |
| int8 | 4 | One signed dot product of four |
"""

from __future__ import annotations

from shoal.ir import DType
from shoal.kernels.cpu import microkernel
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.cpu.gemm import GemmSchedule, RegisterTile
from shoal.kernels.lang.expr import Expr, Index, concat, literal
from shoal.kernels.lang.int8_dot import I8, I16, I32, no_reassociate
from shoal.kernels.lang.target import Target
from shoal.kernels.specs.matmul import Int8MatmulSpec

_UNROLL = 4


class Int8GemmSchedule(GemmSchedule[Int8MatmulSpec]):
    def max_height(self) -> int:
        """The most rows of an int8 register tile. The accumulators must leave registers for a row of the
        panel, a broadcast word of A, a product and, if A is uint8, a vector of ones."""
        spare = self.target.tile_vectors + 2 + (self.op.buffers[self.op.left.buffer] is DType.uint8)
        return min((self.target.registers - spare) // self.target.tile_vectors, self.target.tile_height)

    def multiply(self, k: KernelBuilder, tile: RegisterTile) -> list[Expr]:
        (_, rows, width, panel, plan, _), left = tile, tile.row_pointers(k, self.op.left)
        layout, dtype = self.op.left.layout, self.op.buffers[self.op.left.buffer]
        lanes, pitch, group = k.target.lanes(), k.target.tile_width(I32), I32.itemsize // dtype.itemsize
        columns = range(0, width, lanes)
        accumulators = [[k.accumulator(I32, lanes) for _ in columns] for _ in rows]
        prefetch = plan(k.size(self.op.size_k) // (_UNROLL * group), _UNROLL * group * pitch)

        def step(index_k: Index, offset: Index) -> None:
            packed = [k.load(panel, index_k * pitch + n * group, lanes * group) for n in columns]
            weights = [k.let(each.to(I16)) if dtype is I16 else each for each in packed]
            for row, row_accumulators in zip(left, accumulators):
                word = k.load((row + offset).as_dtype(I32)).splat(lanes)
                for acc, column in zip(row_accumulators, weights):
                    acc.set(_dot_accumulate(acc.get(), word, column, dtype, k.target))

        *outer, (length, _) = microkernel.sub_axes(k, layout.axes[2])
        assert isinstance(length, int)
        with microkernel.outer_k_loops(k, outer) as (segment, offset):
            unrolled = length - length % (_UNROLL * group)
            with k.loop(0, unrolled, _UNROLL * group) as done:
                prefetch()
                for extra in range(0, _UNROLL * group, group):
                    step(segment * length + done + extra, offset + done + extra)
            for extra in range(unrolled, length, group):
                step(segment * length + extra, offset + extra)
        return [concat([acc.get() for acc in row_accumulators]) for row_accumulators in accumulators]


def _dot_accumulate(acc: Expr, word: Expr, weights: Expr, dtype: DType, target: Target) -> Expr:
    """Add to each int32 lane of `acc` the dot product of a word of A with that column's int8 weights."""
    if target.int8_dot == "mixed_quads":
        return Expr("byte_mixed_quads", I32, acc.lanes, [acc, word.bitcast(I8), weights])
    if dtype is I8:
        return Expr("byte_quads", I32, acc.lanes, [acc, weights, word.bitcast(I8)])
    if dtype is I16:
        factors = [word.bitcast(I16), weights]
    else:
        pairs = Expr("byte_pairs", I16, 2 * acc.lanes, [word.bitcast(I8), weights])
        factors = [pairs, literal(1, I16, pairs.lanes)]
    return no_reassociate(acc + Expr("short_pairs", I32, acc.lanes, factors))
