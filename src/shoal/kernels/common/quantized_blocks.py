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
from shoal.kernels.lang.expr import Expr, Index, vmax
from shoal.kernels.lang.int8_dot import lookup_bytes
from shoal.kernels.lang.target import Target

F32, I32, U32 = DType.float32, DType.int32, DType.uint32
_UNITS = {2: DType.uint16, 4: U32}


class PackedGroup:
    """Decodes one quantisation group of a packed weight block, for one vector of a panel's columns."""

    def __init__(
        self, k: LayoutBuilder, block: BlockFormat, pointer: Memory, group: int, column: Index
    ) -> None:
        self.k, self.block, self.pointer, self.group, self.column = k, block, pointer, group, column
        self.width, self.lanes = k.target.tile_width(F32), k.target.lanes()
        self.bias = level_bias(block, k.target)

    def quants(self, word: int) -> Expr:
        """Load the levels of the group's weights `4 * word` to `4 * word + 3`, each plus `bias`, as the four
        bytes of each lane."""
        block, element = self.block, self.group * self.block.group + 4 * word
        quants = self._unpack(block.quant, range(element, element + 4))
        if block.table:
            return lookup_bytes([level + self.bias for level in block.table], quants, self.k.target)
        return quants ^ 0x80808080 if block.highest is None and self.bias else quants

    def factors(self) -> list[Expr]:
        """The group's scale and offset for each column, such that `weight = scale * quant + offset`."""
        block = self.block
        factor = self._scale(block.scale, block.group_scale, block.group_zero)
        offsets = [factor * -self.bias] if self.bias or block.floor is None else []
        if block.floor is not None:
            floor = self._scale(block.floor, block.group_floor)
            offsets.append(floor if block.adds_floor else -floor)
        return [factor, functools.reduce(operator.add, offsets)]

    def _scale(self, byte: int, field: Field | None, zero: int = 0) -> Expr:
        """Load the block's scale at `byte`, times the group's own integer scale if it has one."""
        bits = self._load(*self._locate(byte)[:2])
        if self.block.exponent_scale:
            # The two smallest scales are subnormal, and so slow to multiply by. They become zero.
            scale = (vmax(bits.to(I32), 1) - 1 << 23).bitcast(F32)
        else:
            scale = convert(bits, DType.float16, F32, self.k.target)
        if field is None:
            return scale
        number = self._unpack(field, [self.group])
        return scale * (number << 24 >> 24 if field(self.group)[0].width == 8 else number - zero).to(F32)

    def _unpack(self, field: Field, indices: Sequence[int]) -> Expr:
        """Unpack a bit field of the block into one byte of each lane for each of `indices`. Bits that come
        from the same word by the same shift share one load, shift and mask."""
        masks: dict[tuple[int, int, int], int] = defaultdict(int)
        for position, index in enumerate(indices):
            bit = 8 * position
            for byte, shift, width in field(index):
                row, unit, within = self._locate(byte)
                masks[row, unit, 8 * within + shift - bit] |= (1 << width) - 1 << bit
                bit += width
        parts = []
        for (row, unit, distance), mask in masks.items():
            bits = self._load(row, unit).to(U32)
            parts.append((bits >> distance if distance >= 0 else bits << -distance) & mask)
        return functools.reduce(operator.or_, parts).bitcast(I32)

    def _locate(self, byte: int) -> tuple[int, int, int]:
        """Find a byte of the block in the panel. Returns how many bytes of each column come before its row,
        how many each has in that row, and which of those it is."""
        (head, head_length, head_unit), (body, _, body_unit) = self.block.parts
        in_head = head <= byte < head + head_length
        row, offset, unit = (0, byte - head, head_unit) if in_head else (head_length, byte - body, body_unit)
        return row + offset // unit * unit, unit, offset % unit

    def _load(self, row: int, unit: int) -> Expr:
        start = self.pointer + row * self.width
        return self.k.load(start if unit == 1 else start.as_dtype(_UNITS[unit]), self.column, self.lanes)


def level_bias(block: BlockFormat, target: Target) -> int:
    """What a kernel adds to a format's levels. Most quants are stored with such a bias, which makes them
    unsigned. Signed ones get one if the target's dot product takes unsigned weights and has room for them."""
    lowest, highest = min(block.levels), max(block.levels)
    if block.highest is not None and not block.table:
        return -lowest
    has_room = target.int8_dot == "mixed_quads" or (target.int8_dot == "pairs" and highest - lowest < 128)
    return -lowest if has_room else 0


def max_quant(block: BlockFormat, target: Target) -> int | None:
    """The largest quant that `PackedGroup` decodes, or None if its quants are signed bytes."""
    bias = level_bias(block, target)
    return None if min(block.levels) + bias < 0 else max(block.levels) + bias


def has_offset(block: BlockFormat, target: Target) -> bool:
    """Whether the offsets that `PackedGroup` decodes can be other than zero."""
    return block.floor is not None or level_bias(block, target) != 0
