"""The CPU GEMM microkernel for block-quantised weights in any `BlockFormat`, which stay quantised in memory.

A panel interleaves its columns' blocks so that each column has a SIMD lane: first a row for each float16
field of the block, then a row for each 32-bit word of its other bytes. A shift and a mask extract four
weights from a word, for an integer dot product with four int8 activations. Each group's sum is then scaled in
float32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shoal.ir import DType, Size
from shoal.ir.block_formats import BlockFormat
from shoal.kernels.common.quantized_blocks import PackedGroup, has_offset, max_quant
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.cpu.gemm import GemmSchedule, PrefetchPlan, RegisterTile
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import Expr, Index, concat, fma
from shoal.kernels.lang.int8_dot import Int8Dot
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.matmul import QuantizedMatmulSpec

F32, I32 = DType.float32, DType.int32
_MAX_ROWS_WITHOUT_UNPACKING = 2


class QuantizedGemmSchedule(GemmSchedule[QuantizedMatmulSpec]):
    def max_height(self) -> int:
        return self.target.registers // 4 // (self.target.tile_vectors // 2)

    def widths(self) -> list[int]:
        return [self.target.tile_width(F32)]

    def heights(self) -> list[int]:
        return super().heights() if isinstance(self.op.size_m, int) else sorted({1, 2, self.max_height()})

    def scratch(self) -> list[tuple[DType, Size]]:
        elements = self.op.size_k * self.target.tile_width(F32)
        return [(I32, elements // 4), (F32, 2 * elements // self.op.block.group)]

    def prepare_panel(self, k: KernelBuilder, panel: Memory) -> None:
        """Unpack a panel of quantised weights into scratch memory, if more than two rows of activations will
        reuse it."""
        with k.when(k.size(self.op.size_m) > _MAX_ROWS_WITHOUT_UNPACKING):
            for group, parts in self._packed_groups(k, panel, None):
                for part in parts:
                    _UnpackedGroup(k, self.op.block, group, part.column).fill(part)

    def multiply(self, k: KernelBuilder, tile: RegisterTile) -> list[Expr]:
        (_, rows, width, panel, plan), block, lanes = tile, self.op.block, k.target.lanes()
        operands = (self.op.left, self.op.scales, self.op.totals)
        quants, scales, totals = (tile.row_pointers(k, operand) for operand in operands)
        accumulators = [[k.accumulator(F32, lanes) for _ in range(0, width, lanes)] for _ in rows]
        direct = len(rows) <= _MAX_ROWS_WITHOUT_UNPACKING
        groups = self._packed_groups(k, panel, plan) if direct else self._unpacked_groups(k, plan)
        for group, parts in groups:
            dots = [[Int8Dot(k.target, max_quant(block, k.target)) for _ in parts] for _ in rows]
            for word in range(block.group // 4):
                weights = [k.let(part.quants(word)) for part in parts]
                for row, row_dots in zip(quants, dots):
                    activations = k.load((row + group * block.group).as_dtype(I32), word)
                    for dot, w in zip(row_dots, weights):
                        k.let(dot.add(w, activations))
            factors = [part.factors() for part in parts]
            for row_scales, row_totals, row_dots, row_acc in zip(scales, totals, dots, accumulators):
                scale, total = k.load(row_scales, group), k.load(row_totals, group)
                for dot, acc, (factor, offset) in zip(row_dots, row_acc, factors):
                    term = fma(dot.total().to(F32), factor * scale, acc.get())
                    acc.set(fma(offset, total, term) if has_offset(block, k.target) else term)
        return [concat([acc.get() for acc in row_acc]) for row_acc in accumulators]

    def _packed_groups(
        self, k: KernelBuilder, panel: Memory, plan: PrefetchPlan | None
    ) -> Iterator[tuple[Index, Sequence[PackedGroup]]]:
        """Emit a loop over a panel's quantised blocks along K. Yields each group's index and a decoder for
        each vector of its columns."""
        block, width = self.op.block, k.target.tile_width(F32)
        blocks, groups = k.size(self.op.size_k) // block.size, block.size // block.group
        prefetch = plan(blocks * groups, block.nbytes * width // groups) if plan else lambda: None
        with k.loop(0, blocks) as index:
            pointer = panel + index * (block.nbytes * width)
            for group in range(groups):
                prefetch()
                parts = [PackedGroup(k, block, pointer, group, n) for n in range(0, width, k.target.lanes())]
                yield index * groups + group, parts

    def _unpacked_groups(
        self, k: KernelBuilder, plan: PrefetchPlan
    ) -> Iterator[tuple[Index, Sequence[_UnpackedGroup]]]:
        groups = k.size(self.op.size_k) // self.op.block.group
        prefetch = plan(groups, 4 * CACHE_LINE)
        with k.loop(0, groups) as group:
            prefetch()
            columns = range(0, k.target.tile_width(F32), k.target.lanes())
            yield group, [_UnpackedGroup(k, self.op.block, group, column) for column in columns]


class _UnpackedGroup:
    """One quantisation group for one vector of a panel's columns, decoded into the thread's scratch memory as
    int8 weights and float32 scales and offsets."""

    def __init__(self, k: KernelBuilder, block: BlockFormat, group: Index, column: Index) -> None:
        self.k, self.words, self.width = k, block.group // 4, k.target.tile_width(F32)
        self._quants = k.scratch[0] + (group * self.words * self.width + column)
        self._factors = k.scratch[1] + (group * 2 * self.width + column)

    def fill(self, source: PackedGroup) -> None:
        for word in range(self.words):
            self.k.store(self._quants, word * self.width, source.quants(word))
        for row, values in enumerate(source.factors()):
            self.k.store(self._factors, row * self.width, values)

    def quants(self, word: int) -> Expr:
        return self.k.load(self._quants, word * self.width, self.k.target.lanes())

    def factors(self) -> list[Expr]:
        return [self.k.load(self._factors, row * self.width, self.k.target.lanes()) for row in range(2)]
