"""Matmul on block-quantised weights, read as they are packed, for any `BlockFormat`.

A panel's blocks are interleaved so that each column has a lane: first a row for each float16 of the block,
then a row for each 32-bit word of its other bytes. Four weights come out of a word with a shift and a mask,
and meet four int8 activations in an integer dot product. Each group's sum is then scaled in float32.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat, Field
from shoal.kernels.cpu.gemm import FetchAhead, Matmul, Tile
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, Index, fma, literal, shuffle
from shoal.kernels.lang.int8_dot import Int8Dot
from shoal.kernels.lang.target import CACHE_LINE, Target
from shoal.kernels.specs.template import Access, KernelBuilder, LayoutBuilder

F32, I32, U32 = DType.float32, DType.int32, DType.uint32
_TALLEST_DIRECT = 2


@dataclass(frozen=True)
class QuantisedMatmul(Matmul):
    """`left` is int8 and dense along the depth. For each of its groups, `scales` has the factor that restores
    it, and `totals` the sum of what it stands for. Both are [batch, rows, groups]."""

    format: str
    scales: Access
    totals: Access

    name = "quantised_matmul"

    def tallest(self, target: Target) -> int:
        return target.registers // 4 // (target.tile_vectors // 2)

    def widths(self, target: Target) -> list[int]:
        return [target.tile_width(F32)]

    def heights(self, target: Target) -> list[int]:
        rows, tallest = self.left.layout.shape[1], self.tallest(target)
        return super().heights(target) if isinstance(rows, int) else sorted({1, 2, tallest})

    def scratch(self, target: Target) -> list[tuple[DType, Size]]:
        elements = self.left.layout.shape[2] * target.tile_width(F32)
        return [(I32, elements // 4), (F32, 2 * elements // self.block.group)]

    @property
    def block(self) -> BlockFormat:
        return BLOCK_FORMATS[self.format]

    def prepare(self, k: KernelBuilder, panel: Memory) -> None:
        """Tall tiles share the work of taking the blocks apart."""
        with k.when(k.size(self.left.layout.shape[1]) > _TALLEST_DIRECT):
            for group, parts in self._stored_groups(k, panel, None):
                for part in parts:
                    _Unpacked(k, self.block, group, part.first).fill(part)

    def multiply(self, k: KernelBuilder, tile: Tile) -> list[Expr]:
        (_, rows, width, panel, fetch), block, lanes = tile, self.block, k.target.lanes()
        quants, scales, totals = (tile.starts(k, x) for x in (self.left, self.scales, self.totals))
        sums = [[k.variable(literal(0, F32, lanes)) for _ in range(0, width, lanes)] for _ in rows]
        direct, lifted = len(rows) <= _TALLEST_DIRECT, _is_lifted(block, k.target)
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
        block, width = self.block, k.target.tile_width(F32)
        blocks, groups = k.size(self.left.layout.shape[2]) // block.size, block.size // block.group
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
        groups = k.size(self.left.layout.shape[2]) // self.block.group
        each_round = fetch(groups, 4 * CACHE_LINE)
        with k.loop(0, groups) as group:
            each_round()
            columns = range(0, k.target.tile_width(F32), k.target.lanes())
            yield group, [_Unpacked(k, self.block, group, first) for first in columns]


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


class StoredGroup:
    """One group of one vector of a panel's columns, read from its block."""

    def __init__(
        self, k: LayoutBuilder, block: BlockFormat, stored: Memory, group: int, first: Index
    ) -> None:
        self.k, self.block, self.stored, self.group, self.first = k, block, stored, group, first
        self.width, self.lanes = k.target.tile_width(F32), k.target.lanes()
        self.lifted = _is_lifted(block, k.target)

    def quants(self, word: int) -> Expr:
        """Four consecutive quants, as the bytes of each lane."""
        element = self.group * self.block.group + 4 * word
        quants = self._gathered(self.block.quant, range(element, element + 4))
        return quants ^ 0x80808080 if self.lifted else quants

    def factors(self) -> list[Expr]:
        """The group's elements are the first times their quants, plus the second."""
        block, zero = self.block, self.block.zero + 128 * self.lifted
        factor = self._scaled(block.scale, block.group_scale)
        offsets = [factor * -zero] if zero or block.floor is None else []
        if block.floor is not None:
            offsets.append(-self._scaled(block.floor, block.group_floor))
        return [factor, functools.reduce(operator.add, offsets)]

    def _scaled(self, byte: int, field: Field | None) -> Expr:
        place = self.block.halves.index(byte) * self.width + self.first
        half = self.k.load(self.stored.as_dtype(DType.float16), place, self.lanes)
        scale = convert(half, DType.float16, F32, self.k.target)
        if field is None:
            return scale
        number = self._gathered(field, [self.group])
        return scale * (number << 24 >> 24 if field(self.group)[0].width == 8 else number).to(F32)

    def _gathered(self, field: Field, indices: Sequence[int]) -> Expr:
        """A byte for each index. Pieces that move the same distance out of the same word move together."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for position, index in enumerate(indices):
            bit = 8 * position
            for byte, shift, width in field(index):
                word, within = divmod(self.block.plain_bytes.index(byte), 4)
                masks[word, 8 * within + shift - bit] |= (1 << width) - 1 << bit
                bit += width
        words = (self.stored + 2 * len(self.block.halves) * self.width).as_dtype(U32)
        parts = []
        for (word, distance), mask in masks.items():
            bits = self.k.load(words, word * self.width + self.first, self.lanes)
            parts.append((bits >> distance if distance >= 0 else bits << -distance) & mask)
        return functools.reduce(operator.or_, parts).bits_as(I32)


def _is_lifted(block: BlockFormat, target: Target) -> bool:
    """Whether signed quants have 128 added to them, for an instruction that takes unsigned weights."""
    return block.highest is None and target.byte_dot == "mixed_quads"


def joined(vectors: list[Expr]) -> Expr:
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
