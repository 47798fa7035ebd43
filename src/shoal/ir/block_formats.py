"""GGML's block formats for quantised weights, each described once, as the bit layout of its fields.

Element i of a block is `scale * group_scale(g) * (quant(i) - zero) - floor * group_floor(g)`, where g is `i
// group`. `scale` and `floor` are float16. Dequantisation and the matmul kernels both follow from this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias


class Bits(NamedTuple):
    """`width` bits of one byte of a block, from bit `shift` up."""

    byte: int
    shift: int
    width: int


Field: TypeAlias = Callable[[int], list[Bits]]
"""Maps the index of an element or group to the bit ranges that hold its value, least significant first. A
value that takes a whole byte is signed."""


class BlockFormat(NamedTuple):
    size: int
    """The number of weights in one block."""
    nbytes: int
    group: int
    """The number of consecutive weights that share a scale."""
    zero: int
    quant: Field
    scale: int
    """The byte offset of the block's float16 scale. `floor` is the offset of its float16 minimum, if it has
    one."""
    group_scale: Field | None = None
    floor: int | None = None
    group_floor: Field | None = None

    @property
    def highest(self) -> int | None:
        """The largest quantised value, or None if the quantised values are signed bytes."""
        width = sum(bits.width for bits in self.quant(0))
        return None if width == 8 else 2**width - 1

    @property
    def has_offset(self) -> bool:
        return self.zero != 0 or self.floor is not None

    @property
    def halves(self) -> list[int]:
        """The byte offsets of the block's float16 fields, which are adjacent, at one end of the block."""
        return sorted(byte for byte in (self.scale, self.floor) if byte is not None)

    @property
    def plain_bytes(self) -> range:
        """The byte offsets in a block of everything but its float16 fields."""
        first = self.halves[0]
        return range(first) if first else range(2 * len(self.halves), self.nbytes)

    @property
    def parts(self) -> list[tuple[int, int, int]]:
        """The offset, length and load width in bytes of a block's two parts: its float16 fields, and the
        rest."""
        return [(self.halves[0], 2 * len(self.halves), 2), (self.plain_bytes.start, len(self.plain_bytes), 4)]


def _nibble(start: int, run: int, i: int) -> Bits:
    """Locates 4-bit element `i`. Each `run` bytes hold `run` elements in their low nibbles, and the next
    `run` in their high nibbles."""
    return Bits(start + i // (2 * run) * run + i % run, i // run % 2 * 4, 4)


def _six_bits(start: int, nibble: int) -> Field:
    """Locates the 6-bit group scales or minimums of Q4_K and Q5_K, which are packed together in twelve
    bytes."""
    return lambda g: [Bits(start + g, 0, 6)] if g < 4 else [Bits(8 + g, nibble, 4), Bits(start + g - 4, 6, 2)]


def _k_format(nbytes: int, quant: Field) -> BlockFormat:
    return BlockFormat(256, nbytes, 32, 0, quant, 0, _six_bits(4, 0), 2, _six_bits(8, 4))


BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, 34, 32, 0, lambda i: [Bits(2 + i, 0, 8)], scale=0),
    "Q4_0": BlockFormat(32, 18, 32, 8, lambda i: [_nibble(2, 16, i)], scale=0),
    "Q5_0": BlockFormat(32, 22, 32, 16, lambda i: [_nibble(6, 16, i), Bits(2 + i // 8, i % 8, 1)], scale=0),
    "Q4_K": _k_format(144, lambda i: [_nibble(16, 32, i)]),
    "Q5_K": _k_format(176, lambda i: [_nibble(48, 32, i), Bits(16 + i % 32, i // 32, 1)]),
    "Q6_K": BlockFormat(
        *(256, 210, 16, 32),
        quant=lambda i: [_nibble(0, 64, i), Bits(128 + i // 128 * 32 + i % 32, i % 128 // 32 * 2, 2)],
        scale=208,
        group_scale=lambda g: [Bits(192 + g, 0, 8)],
    ),
}
