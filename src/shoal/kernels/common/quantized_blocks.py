"""Decodes block-quantised weights from a packed panel, for any `BlockFormat`."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from shoal.ir import DType
from shoal.ir.block_formats import BlockFormat, Field
from shoal.kernels.common.builder import LayoutBuilder
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, Index
from shoal.kernels.lang.target import Target

F32, I32, U32 = DType.float32, DType.int32, DType.uint32


class StoredGroup:
    """One group of one vector of a panel's columns, read from its block."""

    def __init__(
        self, k: LayoutBuilder, block: BlockFormat, stored: Memory, group: int, first: Index
    ) -> None:
        self.k, self.block, self.stored, self.group, self.first = k, block, stored, group, first
        self.width, self.lanes = k.target.tile_width(F32), k.target.lanes()
        self.lifted = is_lifted(block, k.target)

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


def is_lifted(block: BlockFormat, target: Target) -> bool:
    """Whether signed quants have 128 added to them, for an instruction that takes unsigned weights."""
    return block.highest is None and target.int8_dot == "mixed_quads"
