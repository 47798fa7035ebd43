"""A model's rotary position embedding, as its config.json or its GGUF metadata describes it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.config import ConfigReader
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array

_BASE = 1e4
_FAST_TURNS, _SLOW_TURNS = 32, 1


class Rope(NamedTuple):
    frequencies: Array
    context: int
    """The longest sequence that it serves."""
    gain: float = 1.0
    """What rotated queries and keys are multiplied by."""


def from_config(settings: ConfigReader, head_size: int) -> Rope:
    older, newer = (settings.get(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    rope, context = ConfigReader(older or newer), settings.count("max_position_embeddings")
    rope.require({"partial_rotary_factor": 1})
    base = rope.positive("rope_theta", settings.positive("rope_theta", _BASE))
    rotary = Rope(plain := _frequencies(base, head_size), context)
    kinds = ["default", "linear", "llama3", "yarn"]
    match rope.choice("rope_type", kinds, rope.choice("type", kinds, "default")):
        case "linear":
            rotary = Rope(plain / rope.positive("factor"), context)
        case "llama3":
            rotary = Rope(_llama3(rope, plain), context)
        case "yarn":
            original = rope.count("original_max_position_embeddings", context)
            turns = rope.positive("beta_fast", _FAST_TURNS), rope.positive("beta_slow", _SLOW_TURNS)
            factor, rounded = rope.positive("factor", context / original), rope.get("truncate", bool, True)
            rotary = _yarn(rotary, base, factor, original, turns, rounded=rounded)
            rotary = rotary._replace(gain=rope.positive("attention_factor", rotary.gain))
    rope.refuse_others(["finetuned"])
    return rotary


def from_gguf(settings: ConfigReader, head_size: int, divisors: Weight | None) -> Rope:
    """`divisors` slow each pair of features, which is how the converter writes Llama 3's scaling."""
    base, context = settings.positive("rope.freq_base", _BASE), settings.count("context_length")
    factor = settings.positive("rope.scaling.factor", settings.positive("rope.scale_linear", 1))
    rotary = Rope(plain := _frequencies(base, head_size), context)
    match settings.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear"):
        case "linear":
            rotary = Rope(plain / factor, context)
        case "yarn":
            original = settings.count("rope.scaling.original_context_length", context)
            fast = settings.positive("rope.scaling.yarn_beta_fast", _FAST_TURNS)
            slow = settings.positive("rope.scaling.yarn_beta_slow", _SLOW_TURNS)
            rotary = _yarn(rotary, base, factor, original, (fast, slow), rounded=True)
    if divisors is None:
        return rotary
    if divisors.format or divisors.shape != plain.shape or not (divisors.array > 0).all():
        raise ShoalError(f"rope_freqs.weight must be {len(plain)} positive numbers")
    return rotary._replace(frequencies=rotary.frequencies / divisors.array.astype(np.float32))


def _frequencies(base: float, head_size: int) -> Array:
    """Rounded as transformers rounds them, since far positions magnify the last bit."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    return np.asarray(1 / (base ** exponents.astype(np.float64)).astype(np.float32))


def _llama3(rope: ConfigReader, plain: Array) -> Array:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.count("original_max_position_embeddings") / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float32)
    return _slowed(plain, rope.positive("factor"), kept)


def _yarn(
    plain: Rope, base: float, factor: float, original: int, turns: tuple[float, float], *, rounded: bool
) -> Rope:
    """Slowing sets in between the pairs that make so many `turns` in the `original` context."""
    if base <= 1:
        raise ShoalError(f"YaRN needs a rotary base above 1, and it is {base:g}")
    pairs = len(plain.frequencies)
    first, last = (pairs * math.log(original / (2 * math.pi * count), base) for count in turns)
    if rounded:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    return Rope(
        _slowed(plain.frequencies, factor, 1 - np.clip(ramp, 0, 1)),
        max(plain.context, int(factor * original)),  # Qwen's configs go on giving the original
        1 + 0.1 * math.log(max(factor, 1)),
    )


def _slowed(plain: Array, factor: float, kept: Array) -> Array:
    """Pairs that turn often within the original context keep their speed, and those that turn rarely slow."""
    return np.asarray((1 - kept) * (plain / factor) + kept * plain)
