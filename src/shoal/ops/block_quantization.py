"""Dequantisation of weights that are stored in GGUF's block formats."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.ir import Array, Checks, DType, Factor, Node, Sample, TensorType, Value, apply
from shoal.ir.block_formats import BLOCK_FORMATS, Bits, BlockFormat, Field
from shoal.ops.promotion import promoted
from shoal.ops.transform_rules import Broadcasting


def _sample(format: str) -> Sample:
    shape = (2, 3, 2 * BLOCK_FORMATS[format].nbytes)
    return Sample(lambda x: dequantize(x, format), [shape], (DType.uint8,), 0, 255)


@dataclass(frozen=True)
class Dequantize(Broadcasting, stored_as="dequantize"):
    """Decodes the quantised blocks along the last axis of a uint8 tensor to float32."""

    format: str

    flat, core_ndim = True, 1
    samples = tuple(map(_sample, BLOCK_FORMATS))

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.that(self.format in BLOCK_FORMATS, f"the format must be one of {', '.join(BLOCK_FORMATS)}")
        check.dtype([DType.uint8], x)
        block = BLOCK_FORMATS[self.format]
        check.that(
            x.ndim and isinstance(x.shape[-1], int) and x.shape[-1] % block.nbytes == 0,
            f"the last axis must be a fixed number of blocks of {block.nbytes} bytes",
        )
        return TensorType(DType.float32, (*x.shape[:-1], x.shape[-1] // block.nbytes * block.size))

    def reference(self, x: Array) -> Array:
        return np.asarray(self._unpacked(x, np.asarray))

    def decompose(self, x: Value) -> Any:
        return self._unpacked(x, x.graph.constant)

    def sharding(self, node: Node) -> list[Factor]:
        (x,) = node.inputs
        blocks = x.shape[-1] // BLOCK_FORMATS[self.format].nbytes
        return [*super().sharding(node), Factor(x.ndim - 1, [x.ndim - 1], blocks)]

    def _unpacked(self, x: Any, constant: Callable[[Array], Any]) -> Any:
        """Decodes blocks using only operators that NumPy arrays and Values share, so that one formula serves
        as both the reference and the decomposition. `constant` gives a lookup table the type of `x`."""
        block = BLOCK_FORMATS[self.format]
        ahead, count, groups = x.shape[:-1], x.shape[-1] // block.nbytes, block.size // block.group
        blocks = x.reshape(*ahead, count, block.nbytes)
        scales, floors = group_factors(block, blocks, constant)
        quants = extract_field(blocks, block.quant, block.size).reshape(*ahead, count, groups, block.group)
        if block.table:
            levels = constant(np.array(block.table, np.float32))[quants.astype("int32")]
        else:
            levels = quants.astype("float32") - block.zero
        elements = scales[..., None] * levels
        if floors is not None:
            elements = elements + floors[..., None]
        return elements.reshape(*ahead, count * block.size)


def group_factors(
    block: BlockFormat, blocks: Any, constant: Callable[[Array], Any] = np.asarray
) -> tuple[Any, Any]:
    """Each group's float32 scale and floor, such that `element = scale * level + floor`: uint8 [..., nbytes]
    to [..., groups]. The floors are None in a format that has none."""
    table = constant(_exponent_table() if block.exponent_scale else _float16_table())

    def factor(byte: int, per_group: Field | None, zero: int) -> Any:
        bits = blocks[..., byte : byte + 1].astype("int32")
        if not block.exponent_scale:
            bits = bits + 256 * blocks[..., byte + 1 : byte + 2].astype("int32")
        if per_group is None:
            return table[bits]
        multiples = extract_field(blocks, per_group, block.size // block.group).astype("float32")
        return table[bits] * (multiples - zero)

    scales = factor(block.scale, block.group_scale, block.group_zero)
    if block.floor is None:
        return scales, None
    floors = factor(block.floor, block.group_floor, 0)
    return scales, floors if block.adds_floor else -floors


def extract_field(blocks: Any, field: Field, count: int) -> Any:
    """Extracts the `count` values of one bit field from each block: uint8 [..., nbytes] to uint8 [...,
    count], or to int8 if each value is a whole byte."""
    number, filled = None, np.zeros(count, np.uint8)
    for byte, shift, width in field_pieces(field, count):
        if (width == 8).all():
            return blocks[..., byte].astype("int8")
        piece = ((blocks[..., byte] >> shift) & ((1 << width) - 1)) << filled
        number, filled = piece if number is None else number | piece, filled + width
    return number


@functools.cache
def field_pieces(field: Field, count: int) -> list[tuple[Array, Array, Array]]:
    """For each bit range of a field, least significant first: arrays of its byte, shift and width in each of
    the field's `count` values."""
    pieces = itertools.zip_longest(*map(field, range(count)), fillvalue=Bits(0, 0, 0))
    tables = [np.array(piece).T for piece in pieces]
    return [(byte, shift.astype(np.uint8), width.astype(np.uint8)) for byte, shift, width in tables]


@functools.cache
def _float16_table() -> Array:
    """A lookup table from float16 bit patterns to float32, which stands in for a bitcast inside a kernel."""
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _exponent_table() -> Array:
    """A lookup table from the byte of an exponent scale to its value."""
    return np.ldexp(np.float32(1), np.arange(-128, 128))


def dequantize(x: Value, format: str) -> Value:
    """uint8 [..., blocks * bytes] as float32 [..., blocks * elements], in a GGUF format such as `Q4_0`.

    `y @ dequantize(w, format).T` compiles to a kernel that reads a param `w` as it is packed.
    """
    return apply(Dequantize(str(format)), *promoted(x))
