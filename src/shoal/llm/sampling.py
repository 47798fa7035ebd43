"""Samples the next token from its logits, with temperature, top-k and top-p, and usually no full sort."""

from __future__ import annotations

import math

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.llm.argument_checks import require_between, require_count

MAX_TEMPERATURE = 1000

_MIN_TEMPERATURE = 1e-30
"""Below this temperature, sampling is greedy. A lower one would underflow in float32, and would pick the
likeliest token anyway."""
_BLOCK = 512
_CUTOFFS = (1e-2, 1e-4, 1e-6, 0)
"""Top-p sorts only the weights above the first of these cutoffs that leaves enough probability."""


class Sampler:
    """Picks a token from logits, applying temperature, then top-k, then top-p, as transformers does."""

    def __init__(
        self, temperature: float = 0, top_k: int | None = None, top_p: float = 1, seed: int | None = None
    ) -> None:
        require_between("temperature", temperature, 0, MAX_TEMPERATURE)
        require_count("top_k", top_k, 0)
        require_between("top_p", top_p, 0, 1)
        require_count("seed", seed, 0)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, float(top_p)
        self._rng = np.random.default_rng(seed) if temperature >= _MIN_TEMPERATURE else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(max_logit := logits[best]):
            raise ShoalError(f"the model gave a logit of {max_logit}: its weights may be corrupt")
        if self._rng is None:
            return best
        tokens = None
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - max_logit) / self._temperature)
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
        chosen = _sample_index(weights, self._rng)
        return chosen if tokens is None else int(tokens[chosen])


def _nucleus(weights: Array, top_p: float) -> Array:
    """Nucleus sampling's candidates: the fewest tokens that hold `top_p` of the probability. `weights` are
    unnormalised probabilities, scaled so that the largest is 1."""
    target = top_p * float(weights.sum())
    for cutoff in _CUTOFFS:
        candidates = np.flatnonzero(weights > cutoff)
        if weights[candidates].sum() >= target:
            break
    candidates = candidates[np.argsort(-weights[candidates])]
    return candidates[: np.searchsorted(weights[candidates].cumsum(dtype=np.float64), target) + 1]


def _sample_index(weights: Array, rng: np.random.Generator) -> int:
    """Sample an index with probability proportional to its weight.

    A block of weights is sampled first, then an index within it, since one long cumulative sum is slow.
    """
    if len(weights) > _BLOCK:
        start = _BLOCK * _sample_index(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), rng)
        return start + _sample_index(weights[start : start + _BLOCK], rng)
    ends = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(ends, (1 - rng.random()) * ends[-1]))
