"""Rotary position embedding (RoPE)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.ir import Array, Value
from shoal.nn.layers import Layer


@dataclass(frozen=True, eq=False)
class RoPE:
    """Rotates pairs of a head's features by angles in proportion to the token's position.

    With fewer frequencies than a head has pairs, only its first features are rotated (partial RoPE).
    """

    frequencies: Sequence[float] | Array
    """The inverse frequencies: the angle per position by which each pair of features rotates."""
    interleaved: bool = False
    """Whether a pair is two adjacent features (GPT-J style), or one from each half (NeoX style)."""
    attention_factor: float = 1.0
    """The factor by which the rotated features are also scaled, as YaRN and LongRoPE require."""

    def at(self, positions: Value) -> Layer:
        """The function that rotates queries or keys, [..., tokens, heads, head_dim], at these positions."""
        pair_axis, factor = -1 if self.interleaved else -2, self.attention_factor
        frequencies = np.stack([self.frequencies] * 2, pair_axis, dtype=np.float32)
        angles = positions.astype("float32").reshape(*positions.shape, 1, 1, 1) * frequencies
        signs = [-factor, factor] if self.interleaved else [[-factor], [factor]]
        cos, signed_sin = ops.cos(angles) * factor, ops.sin(angles) * signs

        def rotate(x: Value) -> Value:
            if x.shape[-1] != frequencies.size:
                rotated, rest = ops.split(x, [frequencies.size], -1)
                return ops.concatenate([rotate(rotated), rest], -1)
            pairs = x.reshape(*x.shape[:-1], *frequencies.shape)
            return (pairs * cos + ops.flip(pairs, pair_axis) * signed_sin).reshape(x.shape)

        return rotate
