"""Learns what a decode step costs on this machine, by its number of rows."""

from __future__ import annotations

import statistics
from collections import deque

_SAMPLES = 5
_TRUSTED_SAMPLES = 3
"""With fewer timings than this, one that was disturbed could rule a size out for good."""
_UNTRIED_ROW_COST = 0.12
"""What a row is assumed to add to a step of one sequence, as a fraction of that step, until it is timed."""
_MAX_BASELINE_AGE = 16


class StepCosts:
    """The time of a step on some number of sequences, with extra rows for drafts.

    The time of a plain step drifts with the context's length and the machine's load. So the cost of extra
    rows is kept relative to it, and is learned only while a plain step has been timed recently.
    """

    def __init__(self, sequences: int) -> None:
        self.plain_seconds = 0.0
        """The time of a step without extra rows, or 0 if none has been timed."""
        self._row_cost = min(_UNTRIED_ROW_COST, 0.9 / sequences)
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._samples: dict[int, deque[float]] = {}
        self._ratios = [1.0]
        self._baseline_age = 0

    def ratio(self, extra_rows: int) -> float:
        """The time of a step with these extra rows, over that of a plain step."""
        for rows in range(len(self._ratios), extra_rows + 1):
            samples, assumed = self._samples.get(rows, ()), self._ratios[-1] + self._row_cost
            is_trusted = len(samples) >= _TRUSTED_SAMPLES
            self._ratios.append(
                max(statistics.median_low(samples) if is_trusted else min([assumed, *samples]), 1)
            )
        return self._ratios[extra_rows]

    def record(self, extra_rows: int, seconds: float) -> None:
        self._baseline_age = self._baseline_age + 1 if extra_rows else 0
        if extra_rows and self.plain_seconds:
            samples = self._samples.setdefault(extra_rows, deque(maxlen=_SAMPLES))
            if self._baseline_age <= _MAX_BASELINE_AGE or len(samples) < _TRUSTED_SAMPLES:
                samples.append(seconds / self.plain_seconds)
                del self._ratios[extra_rows:]
                return
        self._plain.append(seconds / self.ratio(extra_rows))
        self.plain_seconds = statistics.median_low(self._plain)
