"""Learning-rate schedules: functions of the number of steps taken so far."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from shoal.train.argument_checks import checked_int, checked_number

Schedule: TypeAlias = Callable[[int], float]


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule:
    """Warm up linearly to `peak` over `warmup` steps, then follow a cosine decay to `end` at `steps`."""
    return _schedule("cosine_schedule", lambda t: (1 + math.cos(math.pi * t)) / 2, peak, steps, warmup, end)


def linear_schedule(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule:
    """Warm up linearly to `peak` over `warmup` steps, then decay linearly to `end` at `steps`."""
    return _schedule("linear_schedule", lambda t: 1 - t, peak, steps, warmup, end)


def _schedule(
    name: str, decay: Callable[[float], float], peak: float, steps: int, warmup: int, end: float
) -> Schedule:
    """A schedule with linear warm-up. `decay` maps later progress, from 0 to 1, to a scale from 1 to 0."""
    peak, end = checked_number(name, "peak", peak), checked_number(name, "end", end)
    steps, warmup = checked_int(name, "steps", steps, least=1), checked_int(name, "warmup", warmup)

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        return end if step >= steps else end + (peak - end) * decay((step - warmup) / (steps - warmup))

    return rate
