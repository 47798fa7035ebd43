"""`Draft`, and the running estimates of how often each kind of guess is right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_PRIOR_WEIGHT = 4
"""How many observations a prior counts as."""
_MEMORY = 64
"""About how many of the latest observations an estimate rests on."""


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, the estimated probability that it and all before it are accepted."""


class AcceptanceRates:
    """For each of several kinds of guess, the share that has lately been right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates, self._weights = list(priors), [_PRIOR_WEIGHT] * len(priors)

    def record(self, kind: int, was_right: bool) -> None:
        self._weights[kind] = min(self._weights[kind] + 1, _MEMORY)
        self.rates[kind] += (was_right - self.rates[kind]) / self._weights[kind]
