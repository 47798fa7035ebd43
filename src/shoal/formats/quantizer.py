"""Quantising float32 weights to the GGML block formats, driven by their descriptions in `BLOCK_FORMATS`."""

from __future__ import annotations

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat, Field
from shoal.ops.block_quantization import field_pieces


def quantize(values: Array, format: str) -> Array:
    """Quantise float32 [rows, blocks * size] to uint8 [rows, blocks * nbytes].

    Each group's scale is chosen from its extreme values, and each value is rounded to the nearest level.
    Formats with one scale per block match llama.cpp's bytes. For the K-quants, llama.cpp searches for the
    scales, and finds slightly better ones.
    """
    block = BLOCK_FORMATS[format]
    groups = values.reshape(-1, block.size // block.group, block.group)
    packed = np.zeros((len(groups), block.nbytes), np.uint8)
    low, high = _quant_range(block.quant)
    with np.errstate(all="ignore"):
        if block.floor is not None:
            floors = np.maximum(-groups.min(-1), 0)
            groups = groups + _pack_scales(packed, floors, block.floor, block.group_floor)[..., None]
        scales = _pack_scales(packed, _group_scales(groups, block), block.scale, block.group_scale)
        steps = groups * _reciprocal(scales)[..., None]
        if block.zero:
            quants = np.trunc(steps + np.float32(block.zero + 0.5))
        else:
            quants = np.trunc(steps + np.copysign(np.float32(0.5), steps))
    _pack_field(packed, quants.clip(low, high).reshape(len(packed), block.size), block.quant)
    return packed.reshape(len(values), -1)


def format_for_row_length(format: str, columns: int) -> str | None:
    """Return `format` if its block size divides `columns`. Otherwise return the smallest format whose block
    size does and that has at least as many bits per weight, or None if there is none."""
    candidates = [
        name
        for name, block in BLOCK_FORMATS.items()
        if columns % block.size == 0 and bits_per_weight(name) >= bits_per_weight(format)
    ]
    return format if format in candidates else min(candidates, key=bits_per_weight, default=None)


def bits_per_weight(format: str) -> float:
    return 8 * BLOCK_FORMATS[format].nbytes / BLOCK_FORMATS[format].size


def _group_scales(groups: Array, block: BlockFormat) -> Array:
    """Return the scale that maps each group's largest magnitude to the end of the quantised range."""
    magnitudes = np.abs(groups)
    if not block.zero:
        return np.asarray(magnitudes.max(-1) / _quant_range(block.quant)[1])
    # There is one more level below the zero point than above it, so the scale's sign maps the extreme there.
    extremes = np.take_along_axis(groups, magnitudes.argmax(-1, keepdims=True), -1)
    return np.asarray(extremes[..., 0] / -block.zero)


def _pack_scales(packed: Array, scales: Array, offset: int, per_group: Field | None) -> Array:
    """Write [blocks, groups] scales as one float16 per block, times a small integer per group if the format
    has `per_group`. Return the scales that the values should be divided by."""
    limit = _quant_range(per_group)[1] if per_group else 1
    block_scale = (np.abs(scales).max(-1, keepdims=True) / limit if per_group else scales).astype(np.float16)
    if not np.isfinite(block_scale).all():
        raise ShoalError("it holds NaN, infinity or numbers too large to quantise")
    packed[:, offset : offset + 2] = block_scale.view(np.uint8)
    if per_group is None:
        return scales
    multiples = np.rint(scales * _reciprocal(block_scale.astype(np.float32))).clip(-limit, limit)
    _pack_field(packed, multiples, per_group)
    return np.asarray(block_scale * multiples)


def _pack_field(packed: Array, values: Array, field: Field) -> None:
    """Write integers into the bits that `field` assigns to them within each block."""
    bits = values.astype(np.int8).view(np.uint8)
    for byte, shift, width in field_pieces(field, values.shape[-1]):
        piece, bits = (bits & ((1 << width) - 1)) << shift, bits >> width
        # Values that share a byte have different shifts, so no byte is indexed twice in one assignment.
        for bit_offset in np.unique(shift):
            selected = (shift == bit_offset) & (width > 0)
            packed[:, byte[selected]] |= piece[:, selected]


def _quant_range(field: Field) -> tuple[int, int]:
    """Return the smallest and largest integer that a field holds. Only an 8-bit field is signed."""
    width = sum(piece.width for piece in field(0))
    return (-128, 127) if width == 8 else (0, 2**width - 1)


def _reciprocal(x: Array) -> Array:
    """Return 1 / x, with 0 wherever that is not finite."""
    inverse = 1 / x
    return np.where(np.isfinite(inverse), inverse, 0)
