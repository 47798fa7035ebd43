"""Quantises float32 weights to the GGML block formats, driven by their descriptions in `BLOCK_FORMATS`."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.scale_search import Levels, ScaleSearch, extremes, reciprocal
from shoal.ir import Array
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat, Field
from shoal.ops.block_quantization import field_pieces

_EXPONENT_BIAS = 128
_MAX_MAGNITUDE = 2.0**31
"""No format with a float16 scale reaches this far, and below it the search's sums cannot overflow."""


def quantize(values: Array, format: str) -> Array:
    """Quantise float32 [rows, blocks * size] to uint8 [rows, blocks * nbytes].

    Formats with evenly spaced levels and one scale per block, such as Q4_0, have one customary encoding, and
    get llama.cpp's bytes. The scales of the others come from a search.
    """
    block = BLOCK_FORMATS[format]
    groups = np.ascontiguousarray(values.reshape(-1, block.size // block.group, block.group).T)
    packed = np.zeros((block.nbytes, groups.shape[-1]), np.uint8)  # each block is a column, as in `groups`
    if not max(groups.max(initial=0), -groups.min(initial=0)) < _MAX_MAGNITUDE:
        raise _out_of_range()
    encode = _searched if block.group_scale or block.table else _rounded
    with np.errstate(all="ignore"):
        _pack_field(packed, encode(packed, groups, block).swapaxes(0, 1).reshape(block.size, -1), block.quant)
    return np.ascontiguousarray(packed.T).reshape(len(values), -1)


def _rounded(packed: Array, x: Array, block: BlockFormat) -> Array:
    """Write scales that map each block's extremes to the outermost levels, and return the quants."""
    low, high = _field_range(block.quant)
    if block.floor is not None:
        smallest = x.min(0)
        _pack_half(packed, smallest if block.adds_floor else -smallest, block.floor)
        scale, x = (x.max(0) - smallest) / np.float32(high), x - smallest
    elif block.zero:
        # There is one more level below zero than above it, so the scale's sign maps the extreme there.
        scale = extremes(x) / np.float32(-block.zero)
    else:
        scale = np.abs(x).max(0) / np.float32(high)
    _pack_half(packed, scale, block.scale)
    steps = x * reciprocal(scale)
    steps += np.copysign(np.float32(0.5), steps) if low else np.float32(block.zero + 0.5)
    return np.asarray(steps.clip(low, high, out=steps))


def _searched(packed: Array, x: Array, block: BlockFormat) -> Array:
    """Write the scales and floors that a search finds, and return the quants."""
    search = ScaleSearch(x, _levels(block), has_floor=block.floor is not None)
    if block.exponent_scale:
        scale, floor, _ = search.choose((each, np.zeros_like(each)) for each in _powers_of_two(x, block))
        packed[block.scale] = np.frexp(scale[0])[1] - 1 + _EXPONENT_BIAS
        return search.codes(scale, floor)
    fit = search.fit()
    if block.group_scale is None:
        return search.codes(_pack_half(packed, fit.scale, block.scale), fit.floor)
    low, high = _field_range(block.group_scale)
    scales, floors = search.factor(fit, low - block.group_zero, high - block.group_zero)
    _pack_half(packed, scales.unit, block.scale)
    _pack_field(packed, scales.multiples + block.group_zero, block.group_scale)
    if block.floor is not None and block.group_floor is not None:
        _pack_half(packed, -floors.unit if block.adds_floor else floors.unit, block.floor)
        _pack_field(packed, floors.multiples, block.group_floor)
    return search.codes(scales.values, floors.values)


def _powers_of_two(x: Array, block: BlockFormat) -> Iterator[Array]:
    """Yield the powers of two around the scale that maps the largest magnitude to the top level."""
    exact = np.maximum(np.abs(x).max(0) / np.float32(max(block.levels)), np.finfo(np.float32).tiny)
    below = np.ldexp(np.float32(0.5), np.frexp(exact)[1])
    yield from (below, 2 * below)


@functools.cache
def _levels(block: BlockFormat) -> Levels:
    return Levels(block.levels)


def _pack_half(packed: Array, values: Array, offset: int) -> Array:
    """Write one float16 into each block, and return the values as they were rounded."""
    halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise _out_of_range()
    packed[offset : offset + 2] = halves.reshape(-1, 1).view(np.uint8).T
    return halves.astype(np.float32)


def _pack_field(packed: Array, values: Array, field: Field) -> None:
    """Truncate [count, blocks] numbers to integers, and write them into the bits that `field` assigns."""
    bits = values.astype(np.int8).view(np.uint8)
    for byte, shift, width in field_pieces(field, len(values)):
        mask, factor = ((1 << width) - 1)[:, None], (1 << shift)[:, None]
        piece, bits = (bits & mask) * factor, bits >> width[:, None]
        # Values that share a byte have different shifts, so no byte is indexed twice in one assignment.
        for bit_offset in set(shift.tolist()):
            selected = (shift == bit_offset) & (width > 0)
            packed[byte[selected]] |= piece[selected]


def _field_range(field: Field) -> tuple[int, int]:
    """Return the smallest and largest integer that a field holds. Only an 8-bit field is signed."""
    width = sum(piece.width for piece in field(0))
    return (-128, 127) if width == 8 else (0, 2**width - 1)


def _out_of_range() -> ShoalError:
    return ShoalError("it holds NaN, infinity or numbers too large to quantise")
