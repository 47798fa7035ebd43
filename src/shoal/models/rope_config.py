"""Reads a model's RoPE, with linear, Llama 3, YaRN or LongRoPE scaling, from config.json or GGUF."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.ir import Array
from shoal.models.config import Config
from shoal.nn import RoPE

_DEFAULT_THETA, _DEFAULT_FULL_THETA = 1e4, 1e6
_BETA_FAST, _BETA_SLOW = 32, 1
_ORIGINAL = "original_max_position_embeddings"
_MAX_DIVISOR = 1e30
"""The divisor in a GGUF file that stands for a frequency of zero."""


class ScaledRope(NamedTuple):
    """A model's rotary position embedding, after any scaling."""

    rope: RoPE
    max_context: int
    """The longest sequence that the scaled frequencies support."""
    short: tuple[int, RoPE] | None = None
    """LongRoPE has other frequencies for short contexts. This is the longest such context, and its RoPE."""
    gguf_settings: Mapping[str, Any] = {}
    """For a RoPE from config.json, the GGUF metadata and the tensors of divisors that describe it."""

    @property
    def unextended_context(self) -> int:
        """The longest context in which short prompts get the frequencies that transformers gives them."""
        return self.short[0] if self.short else self.max_context

    def for_context(self, capacity: int) -> RoPE:
        """The RoPE for a KV cache of this size. Its keys are stored rotated, so one RoPE must serve it."""
        return self.short[1] if self.short and capacity <= self.short[0] else self.rope


def read(config: Config, head_dim: int, *, interleaved: bool = False, partial: bool = False) -> ScaledRope:
    """The RoPE of a model. `partial` is for the families that can rotate just a part of each head."""
    if config.is_gguf:
        return _from_gguf(config, head_dim, interleaved, partial)
    key = "rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters"
    config.ignore("rope_parameters")
    return from_parameters(config, config.section(key), head_dim, partial=partial)


def read_full(config: Config, head_dim: int) -> ScaledRope:
    """The RoPE of the full-attention layers, in a model that has one for each type of layer."""
    if config.is_gguf:
        return _from_gguf(config, head_dim, interleaved=False, partial=False)
    by_type = config.section("rope_parameters")
    by_type.ignore("sliding_attention")
    parameters = by_type.section("full_attention")
    theta = parameters.positive("rope_theta", config.positive("rope_theta", _DEFAULT_FULL_THETA))
    if config.get("rope_scaling", dict, {}):  # older files have this key, which leaves sliding layers alone
        parameters.ignore("rope_type", "factor")
        parameters = config.section("rope_scaling")
    return from_parameters(config, parameters, head_dim, partial=False, theta=theta)


def read_sliding(config: Config, head_dim: int) -> ScaledRope:
    """The RoPE of the sliding-window layers, in a model that has one for each type of layer."""
    if config.is_gguf:
        config.require({"rope.dimension_count_swa": head_dim})
        theta = config.positive("rope.freq_base_swa", _DEFAULT_THETA)
        rope = RoPE(_inverse_frequencies(theta, _rotary_size(head_dim, head_dim)))
        return ScaledRope(rope, config.count("context_length"))
    by_type, theta = (
        config.section("rope_parameters"),
        config.positive("rope_local_base_freq", _DEFAULT_THETA),
    )
    by_type.ignore("full_attention")
    return from_parameters(config, by_type.section("sliding_attention"), head_dim, partial=False, theta=theta)


def from_parameters(
    config: Config, scaling: ConfigReader, head_dim: int, *, partial: bool, theta: float | None = None
) -> ScaledRope:
    """The RoPE that config.json describes in `scaling`, which is `rope_parameters` or `rope_scaling`.

    `theta` is the base to use if `scaling` has none, in place of the one in `config`.
    """
    context, size = config.count("max_position_embeddings"), head_dim
    kinds = ["default", "linear", "llama3", "yarn", "longrope", "su", "proportional"]
    kind = scaling.feature("rope_type", kinds, scaling.feature("type", kinds, "default"))
    if partial or kind == "proportional":
        fraction = scaling.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1))
        size = head_dim if kind == "proportional" else int(head_dim * fraction)
    else:
        for reader in (config, scaling):
            reader.require({"partial_rotary_factor": 1})
    base = scaling.positive("rope_theta", theta or config.positive("rope_theta", _DEFAULT_THETA))
    frequencies, attention_factor = _inverse_frequencies(base, _rotary_size(size, head_dim)), 1.0
    original = config.count(_ORIGINAL, scaling.count(_ORIGINAL, context))
    unscaled, gguf = frequencies, dict[str, Any]({"rope.freq_base": base, "rope.dimension_count": size})
    match kind:
        case "proportional":  # the whole head's frequencies, of which all but the highest become zero
            frequencies = frequencies / scaling.positive("factor", 1)
            frequencies[int(fraction * head_dim // 2) :] = 0
            gguf["rope_freqs.weight"] = _divisors(unscaled, frequencies)
        case "linear":
            frequencies = frequencies / (factor := scaling.positive("factor"))
            gguf |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
        case "llama3":
            frequencies = _llama3(scaling, frequencies)
            gguf["rope_freqs.weight"] = _divisors(unscaled, frequencies)
        case "yarn" if "long_factor" not in scaling:  # early Phi-3 files call LongRoPE "yarn"
            betas = scaling.positive("beta_fast", _BETA_FAST), scaling.positive("beta_slow", _BETA_SLOW)
            factor, truncate = (
                scaling.positive("factor", context / original),
                scaling.get("truncate", bool, True),
            )
            frequencies = _yarn(frequencies, base, factor, original, betas, truncate)
            context = max(context, int(factor * original))  # Qwen's configs give the unscaled context length
            attention_factor = _yarn_attention_factor(factor)
            if "mscale" in scaling and "mscale_all_dim" in scaling:
                own, shared = (scaling.positive(key) for key in ("mscale", "mscale_all_dim"))
                attention_factor = _yarn_attention_factor(factor, own) / _yarn_attention_factor(
                    factor, shared
                )
            attention_factor = scaling.positive("attention_factor", attention_factor)
            scaling.ignore("attn_factor", "finetuned")  # transformers ignores these too
            gguf |= {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": original,
                "rope.scaling.yarn_beta_fast": betas[0],
                "rope.scaling.yarn_beta_slow": betas[1],
                "rope.scaling.yarn_truncate": truncate,
                "rope.scaling.attn_factor": attention_factor / _yarn_attention_factor(factor),
            }
        case "yarn" | "longrope" | "su":
            growth = math.log(max(scaling.positive("factor", context / original), 1), max(original, 2))
            attention_factor = scaling.positive("attention_factor", math.sqrt(1 + growth))
            short, long = (
                RoPE(_divided(frequencies, scaling.get(key, list), key), False, attention_factor)
                for key in ("short_factor", "long_factor")
            )
            gguf |= {
                "rope.scaling.original_context_length": original,
                "rope.scaling.attn_factor": attention_factor,
                "rope_factors_long.weight": _divisors(unscaled, long.frequencies),
                "rope_factors_short.weight": _divisors(unscaled, short.frequencies),
            }
            return ScaledRope(long, context, (original, short), gguf)
    return ScaledRope(RoPE(frequencies, False, attention_factor), context, gguf_settings=gguf)


def _from_gguf(config: Config, head_dim: int, interleaved: bool, partial: bool) -> ScaledRope:
    """The RoPE that GGUF metadata describes. Llama 3's scaling and LongRoPE's are tensors of divisors."""
    base, context = config.positive("rope.freq_base", _DEFAULT_THETA), config.count("context_length")
    if not partial:
        config.require({"rope.dimension_count": head_dim})
    size = config.count("rope.dimension_count", head_dim) if partial else head_dim
    frequencies = _inverse_frequencies(base, _rotary_size(size, head_dim))
    factor = config.positive("rope.scaling.factor", config.positive("rope.scale_linear", 1))
    original = config.count("rope.scaling.original_context_length", context)
    attention_factor = config.positive("rope.scaling.attn_factor", 1)
    match config.feature("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear"):
        case "linear":
            frequencies = frequencies / factor
        case "yarn":
            config.require({"rope.scaling.yarn_ext_factor": 1})
            fast = config.positive("rope.scaling.yarn_beta_fast", _BETA_FAST)
            slow = config.positive("rope.scaling.yarn_beta_slow", _BETA_SLOW)
            truncate = config.get("rope.scaling.yarn_truncate", bool, True)
            frequencies = _yarn(frequencies, base, factor, original, (fast, slow), truncate)
            context, usual = max(context, int(factor * original)), _yarn_attention_factor(factor)
            # The converter stores config.json's `attention_factor` under this key, and also `attn_factor`,
            # which transformers ignores. Models set the latter to the reciprocal of the usual factor.
            stored = config.positive("rope.scaling.yarn_attn_factor", usual)
            attention_factor *= usual if math.isclose(stored * usual, 1, rel_tol=1e-5) else stored

    def scaled_by(name: str) -> RoPE:
        if (divisors := config.tensors.pop(name, None)) is None:
            return RoPE(frequencies, interleaved, attention_factor)
        divided = _divided(frequencies, None if divisors.format else divisors.array, name)
        return RoPE(divided, interleaved, attention_factor)

    if "rope_factors_long.weight" not in config.tensors:
        return ScaledRope(scaled_by("rope_freqs.weight"), context)
    long, short = scaled_by("rope_factors_long.weight"), scaled_by("rope_factors_short.weight")
    return ScaledRope(long, context, (original, short))


def _rotary_size(size: int, head_dim: int) -> int:
    if size % 2 or not 0 < size <= head_dim:
        raise ShoalError(f"RoPE must rotate an even number of a head's {head_dim} features, and not {size}")
    return size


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
    unscaled: Array, base: float, factor: float, original: int, betas: tuple[float, float], truncate: bool
) -> Array:
    """Apply YaRN scaling, which extends the `original` context by `factor`.

    Frequencies that complete more than `betas[0]` cycles in the original context stay as they are. Those that
    complete fewer than `betas[1]` are divided by `factor`, and the rest are blended along a ramp.
    """
    if base <= 1:
        raise ShoalError(f"YaRN needs a rotary base above 1, and it is {base:g}")
    pairs = len(unscaled)
    first, last = (pairs * math.log(original / (2 * math.pi * beta), base) for beta in betas)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    return _interpolate(unscaled, factor, 1 - np.clip(ramp, 0, 1))


def _yarn_attention_factor(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _divided(frequencies: Array, divisors: Any, name: str) -> Array:
    """Divide each RoPE frequency by its own factor, from a list in config.json or a tensor in GGUF."""
    array = None
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        array = np.array(divisors, np.float32)
    if array is None or array.shape != frequencies.shape or not (array > 0).all():
        raise ShoalError(f"{name} must be {len(frequencies)} positive numbers")
    return np.asarray(frequencies / array)


def _divisors(unscaled: Array, scaled: Any) -> Array:
    """The factors with which `_divided` turns the `unscaled` frequencies into the `scaled` ones."""
    with np.errstate(all="ignore"):
        return np.asarray(np.fmin(unscaled / scaled, _MAX_DIVISOR), np.float32)


def _interpolate(unscaled: Array, factor: float, extrapolated: Array) -> Array:
    """Blend each RoPE frequency between itself, where `extrapolated` is 1, and itself divided by `factor`."""
    return np.asarray((1 - extrapolated) * (unscaled / factor) + extrapolated * unscaled)
