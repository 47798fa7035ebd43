"""`Speed`: what an engine's steps have lately taken, by which a router compares engines."""

from __future__ import annotations

import math
from collections import deque

PREFILL_ROWS = 32
"""A step with at least this many rows shows the speed of reading prompts."""
_SAMPLES = 8


class Speed:
    """The best recent times, since a disturbance only ever slows a step. They are infinite until measured."""

    def __init__(self) -> None:
        self.decode_seconds = self.prefill_seconds = math.inf
        """The time of a step of one token, and the time for each token of a prompt."""
        self._decodes: deque[float] = deque(maxlen=_SAMPLES)
        self._prefills: deque[float] = deque(maxlen=_SAMPLES)

    def record(self, rows: int, seconds: float) -> None:
        if rows == 1:
            self._decodes.append(seconds)
            self.decode_seconds = min(self._decodes)
        elif rows >= PREFILL_ROWS:
            self._prefills.append(seconds / rows)
            self.prefill_seconds = min(self._prefills)
