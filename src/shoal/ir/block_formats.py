"""GGML's block formats for quantised weights, each described once, as the bit layout of its fields.

Element i of a block is `scale * (group_scale(g) - group_zero) * level(quant(i)) - floor * group_floor(g)`,
where g is `i // group`, and `level(q)` is `q - zero` or the entry `table[q]`. Dequantisation and the matmul
kernels both follow from this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    """The byte offset of the block's scale. `floor` is the offset of its float16 minimum, if it has one."""
    group_scale: Field | None = None
    floor: int | None = None
    group_floor: Field | None = None
    group_zero: int = 0
    table: tuple[int, ...] | None = None
    """The 16 signed bytes that a 4-bit quant chooses from, in a format whose levels are unevenly spaced."""
    adds_floor: bool = False
    """Whether the floor is added to each element. Otherwise it is subtracted."""
    exponent_scale: bool = False
    """Whether the scale is one byte e that stands for `2 ** (e - 128)`. Otherwise it is a float16. That is
    half the value of an E8M0 number, since MXFP4's table is doubled to make it integers."""

    @property
    def highest(self) -> int | None:
        """The largest quantised value, or None if the quantised values are signed bytes."""
        width = sum(bits.width for bits in self.quant(0))
        return None if width == 8 else 2**width - 1

    @property
    def levels(self) -> Sequence[int]:
        """The integers that the scales multiply, in the order of the quants that stand for them."""
        if self.highest is None:
            return range(-128, 128)
        return self.table or range(-self.zero, self.highest + 1 - self.zero)

    @property
    def halves(self) -> list[int]:
        """The byte offsets of the block's float16 fields, which are adjacent, at one end of the block."""
        return [] if self.exponent_scale else sorted(at for at in (self.scale, self.floor) if at is not None)

    @property
    def parts(self) -> list[tuple[int, int, int]]:
        """The offset, length and load width in bytes of a block's two parts. The first holds its scale and
        floor, and the second is a whole number of 32-bit words."""
        first, unit = (self.scale, 1) if self.exponent_scale else (self.halves[0], 2)
        words = (self.nbytes - unit * max(len(self.halves), 1)) // 4 * 4
        return [(first, self.nbytes - words, unit), (0 if first else self.nbytes - words, words, 4)]


def _nibble(start: int, run: int, i: int) -> Bits:
    """Locates 4-bit element `i`. Each `run` bytes hold `run` elements in their low nibbles, and the next
    `run` in their high nibbles."""
    return Bits(start + i // (2 * run) * run + i % run, i // run % 2 * 4, 4)


def _two_bits(start: int, i: int) -> Bits:
    """Locates 2-bit element `i` of a K-quant. Each 32 bytes hold four runs of 32 elements, lowest bits
    first."""
    return Bits(start + i // 128 * 32 + i % 32, i % 128 // 32 * 2, 2)


def _five_bits(start: int) -> Field:
    """Locates the quants of Q5_0 and Q5_1: a 32-bit word of their top bits, and then their nibbles."""
    return lambda i: [_nibble(start + 4, 16, i), Bits(start + i // 8, i % 8, 1)]


def _six_bits(start: int, nibble: int) -> Field:
    """Locates the 6-bit group scales or minimums of Q4_K and Q5_K, which are packed together in twelve
    bytes."""
    return lambda g: [Bits(start + g, 0, 6)] if g < 4 else [Bits(8 + g, nibble, 4), Bits(start + g - 4, 6, 2)]


def _k_format(nbytes: int, quant: Field) -> BlockFormat:
    return BlockFormat(256, nbytes, 32, 0, quant, 0, _six_bits(4, 0), 2, _six_bits(8, 4))


_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each 4-bit E2M1 float."""

BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, 34, 32, 0, lambda i: [Bits(2 + i, 0, 8)], scale=0),
    "Q4_0": BlockFormat(32, 18, 32, 8, lambda i: [_nibble(2, 16, i)], scale=0),
    "Q5_0": BlockFormat(32, 22, 32, 16, _five_bits(2), scale=0),
    "Q4_K": _k_format(144, lambda i: [_nibble(16, 32, i)]),
    "Q5_K": _k_format(176, lambda i: [_nibble(48, 32, i), Bits(16 + i % 32, i // 32, 1)]),
    "Q6_K": BlockFormat(
        *(256, 210, 16, 32),
        quant=lambda i: [_nibble(0, 64, i), _two_bits(128, i)],
        scale=208,
        group_scale=lambda g: [Bits(192 + g, 0, 8)],
    ),
    "Q4_1": BlockFormat(32, 20, 32, 0, lambda i: [_nibble(4, 16, i)], scale=0, floor=2, adds_floor=True),
    "Q5_1": BlockFormat(32, 24, 32, 0, _five_bits(4), scale=0, floor=2, adds_floor=True),
    "Q2_K": BlockFormat(
        *(256, 84, 16, 0),
        quant=lambda i: [_two_bits(16, i)],
        scale=80,
        group_scale=lambda g: [Bits(g, 0, 4)],
        floor=82,
        group_floor=lambda g: [Bits(g, 4, 4)],
    ),
    "Q3_K": BlockFormat(
        *(256, 110, 16, 4),
        quant=lambda i: [_two_bits(32, i), Bits(i % 32, i // 32, 1)],
        scale=108,
        group_scale=lambda g: [_nibble(96, 8, g), Bits(104 + g % 4, g // 4 * 2, 2)],
        group_zero=32,
    ),
    "IQ4_NL": BlockFormat(32, 18, 32, 0, lambda i: [_nibble(2, 16, i)], scale=0, table=_IQ4_TABLE),
    "IQ4_XS": BlockFormat(
        *(256, 136, 32, 0),
        quant=lambda i: [_nibble(8, 16, i)],
        scale=0,
        group_scale=lambda g: [_nibble(4, 1, g), Bits(2 + g // 4, g % 4 * 2, 2)],
        group_zero=32,
        table=_IQ4_TABLE,
    ),
    "MXFP4": BlockFormat(
        *(32, 17, 32, 0), quant=lambda i: [_nibble(1, 16, i)], scale=0, table=_FP4_TABLE, exponent_scale=True
    ),
}
