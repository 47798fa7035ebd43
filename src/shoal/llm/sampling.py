"""Choosing the next token from its logits. Nothing here sorts a whole vocabulary if it can be helped."""

from __future__ import annotations

import math

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.llm.validation import require_between, require_count

MAX_TEMPERATURE = 1000

_COLDEST = 1e-30
"""Any lower temperature would vanish in float32, and gives the likeliest token anyway."""
_RUN = 512
_CUTOFFS = (1e-2, 1e-4, 1e-6, 0)


class Sampler:
    """Temperature, then top-k, then top-p, in the order of transformers."""

    def __init__(
        self, temperature: float = 0, top_k: int | None = None, top_p: float = 1, seed: int | None = None
    ) -> None:
        require_between("temperature", temperature, 0, MAX_TEMPERATURE)
        require_count("top_k", top_k, 0)
        require_between("top_p", top_p, 0, 1)
        require_count("seed", seed, 0)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, float(top_p)
        self._rng = np.random.default_rng(seed) if temperature >= _COLDEST else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise ShoalError(f"the model gave a logit of {peak}: its weights may be corrupt")
        if self._rng is None:
            return best
        tokens = None
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - peak) / self._temperature)
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
        chosen = _draw(weights, self._rng)
        return chosen if tokens is None else int(tokens[chosen])


def _nucleus(weights: Array, share: float) -> Array:
    """The places of the fewest weights that make up `share` of all. The largest weight is 1."""
    wanted = share * float(weights.sum())
    for cutoff in _CUTOFFS:
        heavy = np.flatnonzero(weights > cutoff)
        if weights[heavy].sum() >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy])]
    return heavy[: np.searchsorted(weights[heavy].cumsum(dtype=np.float64), wanted) + 1]


def _draw(weights: Array, rng: np.random.Generator) -> int:
    """A run of weights first, and then one within it, since a running sum over all of them is slow."""
    if len(weights) > _RUN:
        start = _RUN * _draw(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), rng)
        return start + _draw(weights[start : start + _RUN], rng)
    ends = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(ends, (1 - rng.random()) * ends[-1]))
