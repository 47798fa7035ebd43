"""Computes a model's RoPE frequencies, with linear, Llama 3 or YaRN scaling, from config.json or GGUF."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array

_DEFAULT_THETA = 1e4
_BETA_FAST, _BETA_SLOW = 32, 1


class Rope(NamedTuple):
    """A model's rotary position embedding, after any scaling. `Llama` has fields of the same names."""

    frequencies: Array
    context: int
    """The longest sequence that the scaled frequencies support."""
    attention_factor: float = 1.0
    """The factor by which RoPE scales queries and keys, as YaRN requires."""


def from_config(settings: ConfigReader, head_dim: int) -> Rope:
    """The RoPE that a config.json describes, under `rope_parameters` or the older key `rope_scaling`."""
    older, newer = (settings.get(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    scaling, context = ConfigReader(older or newer), settings.count("max_position_embeddings")
    scaling.require({"partial_rotary_factor": 1})
    base = scaling.positive("rope_theta", settings.positive("rope_theta", _DEFAULT_THETA))
    rope = Rope(unscaled := _inverse_frequencies(base, head_dim), context)
    kinds = ["default", "linear", "llama3", "yarn"]
    match scaling.choice("rope_type", kinds, scaling.choice("type", kinds, "default")):
        case "linear":
            rope = Rope(unscaled / scaling.positive("factor"), context)
        case "llama3":
            rope = Rope(_llama3(scaling, unscaled), context)
        case "yarn":
            original = scaling.count("original_max_position_embeddings", context)
            betas = scaling.positive("beta_fast", _BETA_FAST), scaling.positive("beta_slow", _BETA_SLOW)
            factor = scaling.positive("factor", context / original)
            rope = _yarn(rope, base, factor, original, betas, truncate=scaling.get("truncate", bool, True))
            rope = rope._replace(attention_factor=scaling.positive("attention_factor", rope.attention_factor))
    scaling.reject_unknown_keys(["finetuned"])
    return rope


def from_gguf(settings: ConfigReader, head_dim: int, divisors: Weight | None) -> Rope:
    """The RoPE that GGUF metadata describes.

    `divisors` is the tensor `rope_freqs.weight`, if there is one. It divides each frequency, which is how
    llama.cpp's converter stores Llama 3's scaling.
    """
    base, context = settings.positive("rope.freq_base", _DEFAULT_THETA), settings.count("context_length")
    factor = settings.positive("rope.scaling.factor", settings.positive("rope.scale_linear", 1))
    rope = Rope(unscaled := _inverse_frequencies(base, head_dim), context)
    match settings.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear"):
        case "linear":
            rope = Rope(unscaled / factor, context)
        case "yarn":
            original = settings.count("rope.scaling.original_context_length", context)
            fast = settings.positive("rope.scaling.yarn_beta_fast", _BETA_FAST)
            slow = settings.positive("rope.scaling.yarn_beta_slow", _BETA_SLOW)
            rope = _yarn(rope, base, factor, original, (fast, slow), truncate=True)
    if divisors is None:
        return rope
    if divisors.format or divisors.shape != unscaled.shape or not (divisors.array > 0).all():
        raise ShoalError(f"rope_freqs.weight must be {len(unscaled)} positive numbers")
    return rope._replace(frequencies=rope.frequencies / divisors.array.astype(np.float32))


def _inverse_frequencies(base: float, head_dim: int) -> Array:
    """The unscaled RoPE frequencies, rounded as in transformers, since far positions magnify any error."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    return np.asarray(1 / (base ** exponents.astype(np.float64)).astype(np.float32))


def _llama3(scaling: ConfigReader, unscaled: Array) -> Array:
    """Llama 3's RoPE scaling, which ramps between its two limits on the cycles in the original context."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    cycles = scaling.count("original_max_position_embeddings") / (2 * math.pi / unscaled)
    ramp = np.clip((cycles - low) / (high - low), 0, 1) if high > low else (cycles >= low).astype(np.float32)
    return _interpolate(unscaled, scaling.positive("factor"), ramp)


def _yarn(
    unscaled: Rope, base: float, factor: float, original: int, betas: tuple[float, float], *, truncate: bool
) -> Rope:
    """Apply YaRN scaling, which extends the `original` context by `factor`.

    Frequencies that complete more than `betas[0]` cycles in the original context stay as they are. Those that
    complete fewer than `betas[1]` are divided by `factor`, and the rest are blended along a ramp.
    """
    if base <= 1:
        raise ShoalError(f"YaRN needs a rotary base above 1, and it is {base:g}")
    pairs = len(unscaled.frequencies)
    first, last = (pairs * math.log(original / (2 * math.pi * beta), base) for beta in betas)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    return Rope(
        _interpolate(unscaled.frequencies, factor, 1 - np.clip(ramp, 0, 1)),
        max(unscaled.context, int(factor * original)),  # Qwen's configs give the unscaled context length
        1 + 0.1 * math.log(max(factor, 1)),
    )


def _interpolate(unscaled: Array, factor: float, extrapolated: Array) -> Array:
    """Blend each RoPE frequency between itself, where `extrapolated` is 1, and itself divided by `factor`."""
    return np.asarray((1 - extrapolated) * (unscaled / factor) + extrapolated * unscaled)
