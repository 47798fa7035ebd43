"""Packing numbers into a block format, from the format's description."""

from __future__ import annotations

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat, Field
from shoal.ops.block_quantization import field_pieces


def quantize(numbers: Array, format: str) -> Array:
    """float32 [rows, blocks * size] as uint8 [rows, blocks * nbytes].

    Each group's scale spans its extremes, and each number takes the nearest step. Formats with one scale to
    a block come out as llama.cpp makes them. For the others it searches, and finds slightly better scales.
    """
    block = BLOCK_FORMATS[format]
    groups = numbers.reshape(-1, block.size // block.group, block.group)
    packed = np.zeros((len(groups), block.nbytes), np.uint8)
    low, high = _limits(block.quant)
    with np.errstate(all="ignore"):
        if block.floor is not None:
            floors = np.maximum(-groups.min(-1), 0)
            groups = groups + _store_factors(packed, floors, block.floor, block.group_floor)[..., None]
        scales = _store_factors(packed, _scales(groups, block), block.scale, block.group_scale)
        steps = groups * _reciprocal(scales)[..., None]
        if block.zero:
            quants = np.trunc(steps + np.float32(block.zero + 0.5))
        else:
            quants = np.trunc(steps + np.copysign(np.float32(0.5), steps))
    _store(packed, quants.clip(low, high).reshape(len(packed), block.size), block.quant)
    return packed.reshape(len(numbers), -1)


def fitting_format(format: str, columns: int) -> str | None:
    """`format`, or if its blocks do not fill a row the smallest that does and has at least as many bits."""
    fitting = [
        name
        for name, block in BLOCK_FORMATS.items()
        if columns % block.size == 0 and bits_per_weight(name) >= bits_per_weight(format)
    ]
    return format if format in fitting else min(fitting, key=bits_per_weight, default=None)


def bits_per_weight(format: str) -> float:
    return 8 * BLOCK_FORMATS[format].nbytes / BLOCK_FORMATS[format].size


def _scales(groups: Array, block: BlockFormat) -> Array:
    magnitudes = np.abs(groups)
    if not block.zero:
        return np.asarray(magnitudes.max(-1) / _limits(block.quant)[1])
    # There is one more step below the zero than above it, so the scale's sign puts the extreme there.
    extremes = np.take_along_axis(groups, magnitudes.argmax(-1, keepdims=True), -1)
    return np.asarray(extremes[..., 0] / -block.zero)


def _store_factors(packed: Array, wanted: Array, byte: int, per_group: Field | None) -> Array:
    """Store [blocks, groups] as a float16 times a small integer per group, and return what to divide by."""
    highest = _limits(per_group)[1] if per_group else 1
    whole = (np.abs(wanted).max(-1, keepdims=True) / highest if per_group else wanted).astype(np.float16)
    if not np.isfinite(whole).all():
        raise ShoalError("it holds NaN, infinity or numbers too large to quantise")
    packed[:, byte : byte + 2] = whole.view(np.uint8)
    if per_group is None:
        return wanted
    multiples = np.rint(wanted * _reciprocal(whole.astype(np.float32))).clip(-highest, highest)
    _store(packed, multiples, per_group)
    return np.asarray(whole * multiples)


def _store(packed: Array, numbers: Array, field: Field) -> None:
    bits = numbers.astype(np.int8).view(np.uint8)
    for byte, shift, width in field_pieces(field, numbers.shape[-1]):
        piece, bits = (bits & ((1 << width) - 1)) << shift, bits >> width
        for place in np.unique(shift):  # numbers that share a byte differ in their shift
            chosen = (shift == place) & (width > 0)
            packed[:, byte[chosen]] |= piece[:, chosen]


def _limits(field: Field) -> tuple[int, int]:
    width = sum(piece.width for piece in field(0))
    return (-128, 127) if width == 8 else (0, 2**width - 1)


def _reciprocal(x: Array) -> Array:
    inverse = 1 / x
    return np.where(np.isfinite(inverse), inverse, 0)
