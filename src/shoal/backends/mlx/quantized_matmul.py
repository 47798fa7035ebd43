"""GGUF's blocks as MLX's affine quantisation, `scale * quant + bias` by groups, with no new rounding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from shoal.backends.mlx.primitives import lowers
from shoal.ir import Array, Checks, DType, Op, TensorType
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat, Field
from shoal.ops.block_quantization import field_pieces

_GROUP = 32
"""MLX's smallest. A format's smaller groups are filled out with zeros, and so are the activations."""
_BYTE_OFFSET = 128
"""What makes a signed byte unsigned."""


@dataclass(frozen=True)
class AffinePart(Op):
    """One of MLX's three arrays, from [rows, bytes] of blocks. It is computed when the weights are set."""

    format: str
    part: Literal["quants", "scales", "biases"]

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        block = BLOCK_FORMATS[self.format]
        groups = x.shape[1] // block.nbytes * (block.size // block.group)
        if self.part == "quants":
            return TensorType(DType.uint32, (x.shape[0], groups * _GROUP * _bits(block) // 32))
        return TensorType(DType.float32, (x.shape[0], groups))

    def reference(self, x: Array) -> Array:
        block = BLOCK_FORMATS[self.format]
        blocks = np.ascontiguousarray(x).reshape(-1, block.nbytes)
        if self.part == "quants":
            return _packed(block, blocks).reshape(len(x), -1).view("<u4")
        numbers = _factors(block, blocks, block.scale, block.group_scale)
        if self.part == "biases":
            numbers = numbers * -(_BYTE_OFFSET if block.highest is None else block.zero)
            if block.floor is not None:
                numbers -= _factors(block, blocks, block.floor, block.group_floor)
        return numbers.reshape(len(x), -1)


@dataclass(frozen=True)
class AffineMatmul(Op):
    """`x @ weights.T`, from x and the weights' quants, scales and biases."""

    format: str

    def infer(self, check: Checks, x: TensorType, quants: TensorType, *others: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:-1], quants.shape[0]))


@lowers(AffineMatmul.name)
def _affine_matmul(op: Any, x: mx.array, quants: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    block = BLOCK_FORMATS[op.format]
    if block.group < _GROUP:
        x = mx.pad(x.reshape(-1, block.group), [(0, 0), (0, _GROUP - block.group)]).reshape(*x.shape[:-1], -1)
    return mx.quantized_matmul(x, quants, scales, biases, group_size=_GROUP, bits=_bits(block))


def _bits(block: BlockFormat) -> int:
    return 8 if block.highest is None else block.highest.bit_length()


def _bytes_of(blocks: Array, field: Field, count: int) -> Array:
    """A field's numbers, as uint8 [blocks, count]."""
    numbers, filled = np.zeros((len(blocks), count), np.uint8), np.zeros(count, np.uint8)
    for byte, shift, width in field_pieces(field, count):
        numbers |= ((blocks.take(byte, 1) >> shift) & (np.uint8(255) >> (8 - width))) << filled
        filled += width
    return numbers


def _factors(block: BlockFormat, blocks: Array, byte: int, per_group: Field | None) -> Array:
    """The float16 at `byte` times each group's own number, which float32 holds exactly."""
    whole = np.ascontiguousarray(blocks[:, byte : byte + 2]).view("<f2").astype(np.float32)
    return (
        whole * _bytes_of(blocks, per_group, block.size // block.group).view(np.int8) if per_group else whole
    )


def _packed(block: BlockFormat, blocks: Array) -> Array:
    """The quants end to end, lowest bits first. Eight at a time fill as many bytes as each has bits."""
    quants, bits = _bytes_of(blocks, block.quant, block.size), _bits(block)
    if block.highest is None:
        return quants ^ np.uint8(_BYTE_OFFSET)
    eights = np.pad(quants.reshape(-1, block.group), [(0, 0), (0, _GROUP - block.group)]).reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for place in range(8):
        words |= eights[:, place].astype(np.uint64) << np.uint64(place * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits])
