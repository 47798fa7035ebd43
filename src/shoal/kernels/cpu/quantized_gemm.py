"""Matmul on block-quantised weights, read as they are packed, for any `BlockFormat`.

A panel's blocks are interleaved so that each column has a lane: first a row for each float16 of the block,
then a row for each 32-bit word of its other bytes. Four weights come out of a word with a shift and a mask,
and meet four int8 activations in an integer dot product. Each group's sum is then scaled in float32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shoal.ir import DType, Size
from shoal.ir.block_formats import BlockFormat
from shoal.kernels.common.quantized_blocks import StoredGroup, is_lifted
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.cpu.gemm import FetchAhead, GemmSchedule, Tile
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import Expr, Index, fma, joined, literal
from shoal.kernels.lang.int8_dot import Int8Dot
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.matmul import QuantizedMatmulSpec

F32, I32 = DType.float32, DType.int32
_TALLEST_DIRECT = 2


class QuantizedGemmSchedule(GemmSchedule[QuantizedMatmulSpec]):
    def tallest(self) -> int:
        return self.target.registers // 4 // (self.target.tile_vectors // 2)

    def widths(self) -> list[int]:
        return [self.target.tile_width(F32)]

    def heights(self) -> list[int]:
        rows, tallest = self.op.left.layout.shape[1], self.tallest()
        return super().heights() if isinstance(rows, int) else sorted({1, 2, tallest})

    def scratch(self) -> list[tuple[DType, Size]]:
        elements = self.op.left.layout.shape[2] * self.target.tile_width(F32)
        return [(I32, elements // 4), (F32, 2 * elements // self.op.block.group)]

    def prepare(self, k: KernelBuilder, panel: Memory) -> None:
        """Tall tiles share the work of taking the blocks apart."""
        with k.when(k.size(self.op.left.layout.shape[1]) > _TALLEST_DIRECT):
            for group, parts in self._stored_groups(k, panel, None):
                for part in parts:
                    _Unpacked(k, self.op.block, group, part.first).fill(part)

    def multiply(self, k: KernelBuilder, tile: Tile) -> list[Expr]:
        (_, rows, width, panel, fetch), block, lanes = tile, self.op.block, k.target.lanes()
        quants, scales, totals = (tile.starts(k, x) for x in (self.op.left, self.op.scales, self.op.totals))
        sums = [[k.variable(literal(0, F32, lanes)) for _ in range(0, width, lanes)] for _ in rows]
        direct, lifted = len(rows) <= _TALLEST_DIRECT, is_lifted(block, k.target)
        for group, parts in (
            self._stored_groups(k, panel, fetch) if direct else self._unpacked_groups(k, fetch)
        ):
            dots = [[Int8Dot(k.target, 255 if lifted else block.highest) for _ in parts] for _ in rows]
            for word in range(block.group // 4):
                weights = [k.let(part.quants(word)) for part in parts]
                for row, row_dots in zip(quants, dots):
                    four = k.load((row + group * block.group).as_dtype(I32), word)
                    for dot, w in zip(row_dots, weights):
                        k.let(dot.add(w, four))
            factors = [part.factors() for part in parts]
            for row_scales, row_totals, row_dots, cells in zip(scales, totals, dots, sums):
                scale, total = k.load(row_scales, group), k.load(row_totals, group)
                for dot, cell, (factor, offset) in zip(row_dots, cells, factors):
                    term = fma(dot.total().to(F32), factor * scale, cell.get())
                    cell.set(fma(offset, total, term) if block.has_offset or lifted else term)
        return [joined([cell.get() for cell in cells]) for cells in sums]

    def _stored_groups(
        self, k: KernelBuilder, panel: Memory, fetch: FetchAhead | None
    ) -> Iterator[tuple[Index, Sequence[StoredGroup]]]:
        """Yield each group's number and its vectors of columns, inside a loop over the blocks."""
        block, width = self.op.block, k.target.tile_width(F32)
        blocks, groups = k.size(self.op.left.layout.shape[2]) // block.size, block.size // block.group
        each_round = fetch(blocks * groups, block.nbytes * width // groups) if fetch else lambda: None
        with k.loop(0, blocks) as number:
            stored = panel + number * (block.nbytes * width)
            for group in range(groups):
                each_round()
                columns = range(0, width, k.target.lanes())
                yield (
                    number * groups + group,
                    [StoredGroup(k, block, stored, group, first) for first in columns],
                )

    def _unpacked_groups(
        self, k: KernelBuilder, fetch: FetchAhead
    ) -> Iterator[tuple[Index, Sequence[_Unpacked]]]:
        groups = k.size(self.op.left.layout.shape[2]) // self.op.block.group
        each_round = fetch(groups, 4 * CACHE_LINE)
        with k.loop(0, groups) as group:
            each_round()
            columns = range(0, k.target.tile_width(F32), k.target.lanes())
            yield group, [_Unpacked(k, self.op.block, group, first) for first in columns]


class _Unpacked:
    """One group of one vector of a panel's columns, in the thread's scratch memory."""

    def __init__(self, k: KernelBuilder, block: BlockFormat, group: Index, first: Index) -> None:
        self.k, self.words, self.width = k, block.group // 4, k.target.tile_width(F32)
        self._quants = k.scratch[0] + (group * self.words * self.width + first)
        self._factors = k.scratch[1] + (group * 2 * self.width + first)

    def fill(self, source: StoredGroup) -> None:
        for word in range(self.words):
            self.k.store(self._quants, word * self.width, source.quants(word))
        for row, values in enumerate(source.factors()):
            self.k.store(self._factors, row * self.width, values)

    def quants(self, word: int) -> Expr:
        return self.k.load(self._quants, word * self.width, self.k.target.lanes())

    def factors(self) -> list[Expr]:
        return [self.k.load(self._factors, row * self.width, self.k.target.lanes()) for row in range(2)]
