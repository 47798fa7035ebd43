"""Converts GGUF block formats losslessly to MLX's affine quantisation: `scale * quant + bias` per group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from shoal.backends.mlx.primitives import lowers
from shoal.compiler.passes.pack_weights import PreparedWeight
from shoal.ir import Array, Checks, DType, Op, TensorType, Value, apply
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat
from shoal.ops.block_quantization import extract_field, group_factors

_GROUP = 32
"""MLX's smallest quantisation group. Smaller groups of weights, and their activations, are padded with
zeros."""
_BYTE_OFFSET = 128
"""Adding this to a signed 8-bit quant gives the unsigned one that MLX needs."""


@dataclass(frozen=True)
class AffinePart(Op):
    """An op that extracts MLX's quants, scales or biases from a [rows, bytes] array of GGUF blocks.

    It runs on the host when the weights are set.
    """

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
            return _pack_quants(block, blocks).reshape(len(x), -1).view("<u4")
        numbers, floors = group_factors(block, blocks)
        if self.part == "biases":
            numbers = numbers * min(block.levels) + (0 if floors is None else floors)
        return np.reshape(numbers, (len(x), -1))


@dataclass(frozen=True)
class AffineMatmul(Op):
    """An op that computes `x @ weights.T` from x and the weights' MLX quants, scales and biases."""

    format: str

    def infer(self, check: Checks, x: TensorType, quants: TensorType, *others: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:-1], quants.shape[0]))


@lowers(AffineMatmul.name)
def _affine_matmul(op: Any, x: mx.array, quants: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    return mx.quantized_matmul(
        padded_groups(op.format, x), quants, scales, biases, **affine_options(op.format)
    )


def affine_parts(format: str, blocks: Value) -> list[Value]:
    """The MLX quants, scales and biases of a [rows, bytes] weight, computed when the weight is set."""
    part_ops = (AffinePart(format, "quants"), AffinePart(format, "scales"), AffinePart(format, "biases"))
    return [apply(PreparedWeight(), apply(part, blocks)) for part in part_ops]


def affine_options(format: str) -> dict[str, Any]:
    """The keyword arguments that describe a format's converted weights to MLX's quantised matmuls."""
    return {"group_size": _GROUP, "bits": _bits(BLOCK_FORMATS[format])}


def padded_groups(format: str, x: mx.array) -> mx.array:
    """Activations with each of a format's groups zero-padded to MLX's group size, as the weights are."""
    group = BLOCK_FORMATS[format].group
    if group == _GROUP:
        return x
    return mx.pad(x.reshape(-1, group), [(0, 0), (0, _GROUP - group)]).reshape(*x.shape[:-1], -1)


def _bits(block: BlockFormat) -> int:
    return (max(block.levels) - min(block.levels)).bit_length()


def _pack_quants(block: BlockFormat, blocks: Array) -> Array:
    """Pack each level's distance from the lowest into MLX's bit stream, lowest bits first. Eight n-bit
    quants fill n bytes."""
    quants, bits = extract_field(blocks, block.quant, block.size), _bits(block)
    if block.table:
        quants = (np.array(block.table) - min(block.table)).astype(np.uint8)[quants]
    elif block.highest is None:
        quants = quants.view(np.uint8) ^ np.uint8(_BYTE_OFFSET)
    if bits == 8:
        return np.ascontiguousarray(quants)
    octets = np.pad(quants.reshape(-1, block.group), [(0, 0), (0, _GROUP - block.group)]).reshape(-1, 8)
    words = np.zeros(len(octets), "<u8")
    for index in range(8):
        words |= octets[:, index].astype(np.uint64) << np.uint64(index * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits])
