"""What the leader of each team does: take a turn for each empty line of input, and report it as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

STEPS = 16
_WARM_UP = 3
"""The first results of a turn also pay for waking threads and for filling a pipeline."""


def take_turns(turn: Callable[[], dict[str, Any]]) -> None:
    """Any line that is not empty ends it, since mpiexec does not always pass on the end of its input."""
    while sys.stdin.readline() == "\n":
        print(json.dumps(turn()), flush=True)


def seconds_between(moments: Sequence[float]) -> float:
    """The mean time from one result to the next."""
    return (moments[-1] - moments[_WARM_UP]) / (len(moments) - 1 - _WARM_UP)
