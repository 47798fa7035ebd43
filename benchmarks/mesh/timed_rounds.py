"""The loop of a benchmark job's leader process: run a round when the driver asks, and report it as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

STEPS = 16
_WARM_UP = 3
"""The steps at the start of a round that are not timed, since they also wake threads and fill a pipeline."""


def serve_rounds(run_round: Callable[[], dict[str, Any]]) -> None:
    """Run a round per empty input line. Any other line stops the loop, as mpiexec may not forward EOF."""
    while sys.stdin.readline() == "\n":
        print(json.dumps(run_round()), flush=True)


def mean_interval(timestamps: Sequence[float]) -> float:
    """Return the mean time between consecutive timestamps, leaving out the warm-up steps."""
    return (timestamps[-1] - timestamps[_WARM_UP]) / (len(timestamps) - 1 - _WARM_UP)
