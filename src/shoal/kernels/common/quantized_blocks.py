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


class PackedGroup:
    """Decodes one quantisation group of a packed weight block, for one vector of a panel's columns."""

    def __init__(
        self, k: LayoutBuilder, block: BlockFormat, pointer: Memory, group: int, column: Index
    ) -> None:
        self.k, self.block, self.pointer, self.group, self.column = k, block, pointer, group, column
        self.width, self.lanes = k.target.tile_width(F32), k.target.lanes()
        self.shifted = is_shifted_to_unsigned(block, k.target)

    def quants(self, word: int) -> Expr:
        """Load the group's quantised weights `4 * word` to `4 * word + 3`, as the four bytes of each lane."""
        element = self.group * self.block.group + 4 * word
        quants = self._unpack(self.block.quant, range(element, element + 4))
        return quants ^ 0x80808080 if self.shifted else quants

    def factors(self) -> list[Expr]:
        """The group's scale and offset for each column, such that `weight = scale * quant + offset`."""
        block, zero = self.block, self.block.zero + 128 * self.shifted
        factor = self._scale(block.scale, block.group_scale)
        offsets = [factor * -zero] if zero or block.floor is None else []
        if block.floor is not None:
            offsets.append(-self._scale(block.floor, block.group_floor))
        return [factor, functools.reduce(operator.add, offsets)]

    def _scale(self, byte: int, field: Field | None) -> Expr:
        """Load the block's float16 scale at `byte`, times the group's own integer scale if it has one."""
        offset = self.block.halves.index(byte) * self.width + self.column
        half = self.k.load(self.pointer.as_dtype(DType.float16), offset, self.lanes)
        scale = convert(half, DType.float16, F32, self.k.target)
        if field is None:
            return scale
        number = self._unpack(field, [self.group])
        return scale * (number << 24 >> 24 if field(self.group)[0].width == 8 else number).to(F32)

    def _unpack(self, field: Field, indices: Sequence[int]) -> Expr:
        """Unpack a bit field of the block into one byte of each lane for each of `indices`. Bits that come
        from the same word by the same shift share one load, shift and mask."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for position, index in enumerate(indices):
            bit = 8 * position
            for byte, shift, width in field(index):
                word, within = divmod(self.block.plain_bytes.index(byte), 4)
                masks[word, 8 * within + shift - bit] |= (1 << width) - 1 << bit
                bit += width
        words = (self.pointer + 2 * len(self.block.halves) * self.width).as_dtype(U32)
        parts = []
        for (word, distance), mask in masks.items():
            bits = self.k.load(words, word * self.width + self.column, self.lanes)
            parts.append((bits >> distance if distance >= 0 else bits << -distance) & mask)
        return functools.reduce(operator.or_, parts).bitcast(I32)


def is_shifted_to_unsigned(block: BlockFormat, target: Target) -> bool:
    """Whether signed quantised weights get 128 added, since VNNI's dot product takes them as unsigned."""
    return block.highest is None and target.int8_dot == "mixed_quads"
