"""Repacks the MXFP4 weights of safetensors checkpoints into GGML's blocks, without changing their values."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.expert_stacking import DeferredWeight
from shoal.formats.file_io import error_context
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array

_QUANT_BYTES = 16
"""The bytes that hold the 32 4-bit floats of one block."""
_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


def join_blocks_and_scales(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """Replace each pair of tensors `NAME.blocks` and `NAME.scales` by the MXFP4 weight `NAME.weight`."""
    result = dict(tensors)
    for stem in [name.removesuffix(".blocks") for name in tensors if name.endswith(".blocks")]:
        with error_context(stem):
            if f"{stem}.scales" not in result:
                raise ShoalError("it has MXFP4 blocks, and no scales for them")
            blocks, scales = (result.pop(f"{stem}.{kind}").array for kind in ("blocks", "scales"))
            result[f"{stem}.weight"] = _joined(blocks, scales)
    return result


def _joined(blocks: Array, scales: Array) -> Weight:
    """The weight [experts, rows, 32 * count] that is stored as its quants, [experts, rows, count, 16], and
    their exponents, [experts, rows, count]. It is repacked when its array is read."""
    is_bytes = blocks.dtype == scales.dtype == np.uint8
    if not is_bytes or scales.ndim != 3 or blocks.shape != (*scales.shape, _QUANT_BYTES):
        raise ShoalError(
            f"MXFP4 takes uint8 blocks [experts, rows, count, {_QUANT_BYTES}] and a uint8 scale for each, "
            f"and these are {blocks.dtype}{list(blocks.shape)} and {scales.dtype}{list(scales.shape)}"
        )
    shape = (*scales.shape[:2], scales.shape[2] * (1 + _QUANT_BYTES))
    outline = Weight(np.broadcast_to(np.uint8(0), shape), "MXFP4")

    def repacked(expert: int) -> Array:
        return np.concatenate([scales[expert, ..., None], _split_halves(blocks[expert])], -1).reshape(
            shape[1:]
        )

    return DeferredWeight.of(outline, repacked, [blocks, scales])


def _split_halves(quants: Array) -> Array:
    """Reorder each block's nibbles. In safetensors byte i holds elements 2i and 2i + 1, and in GGML it holds
    elements i and i + 16."""
    first, second = np.moveaxis(np.ascontiguousarray(quants).view("<u8"), -1, 0)
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    pairs = even.view(np.uint8).astype("<u2") | odd.view(np.uint8).astype("<u2") << 8
    return np.asarray(pairs.view(np.uint8).reshape(quants.shape))
