"""`FlapGuard`, which leaves a node out for a while if it keeps failing."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import NamedTuple

MAX_FAULTS, WINDOW_SECONDS = 3, 300.0
"""A node is left out once it has failed this often within this time."""
FIRST_PENALTY_SECONDS, MAX_PENALTY_SECONDS = 30.0, 600.0


class Penalty(NamedTuple):
    until: float
    reason: str
    is_refusal: bool
    """Whether the node could not take what it was given, so that even a mesh in need leaves it out."""


class FlapGuard:
    """Each further fault doubles the time for which a rank is left out."""

    def __init__(self) -> None:
        self._faults = defaultdict[int, list[float]](list)
        self._penalties: dict[int, Penalty] = {}

    def record(self, rank: int, refusal: str | None = None) -> None:
        """Count a loss of the rank, or a refusal with this reason, which is enough to leave it out."""
        now, weight = time.monotonic(), MAX_FAULTS if refusal else 1
        faults = self._faults[rank] = [x for x in self._faults[rank] if x > now - WINDOW_SECONDS] + [
            now
        ] * weight
        if (excess := len(faults) - MAX_FAULTS) >= 0:
            seconds = min(FIRST_PENALTY_SECONDS * 2 ** min(excess, 16), MAX_PENALTY_SECONDS)
            self._penalties[rank] = Penalty(
                now + seconds, refusal or "it keeps leaving the mesh", bool(refusal)
            )

    def penalty(self, rank: int) -> Penalty | None:
        penalty = self._penalties.get(rank)
        return penalty if penalty and penalty.until > time.monotonic() else None

    def seconds_to_next_pardon(self) -> float | None:
        ends = [penalty.until for rank in self._penalties if (penalty := self.penalty(rank))]
        return min(ends) - time.monotonic() if ends else None
