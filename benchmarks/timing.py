"""A fair race. A machine's speed drifts, so only times from the same race may be compared."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Contestant: TypeAlias = Callable[[], Any]
"""Does all the work before it returns. Its answer is a sequence of things that NumPy reads as arrays."""

DISQUALIFYING_ERROR = 1e-3
_MOST_LOAD = 0.25
"""In cores. A pool that waits for every thread, as PyTorch's does, is many times slower on a shared core."""
_MOST_STOLEN = 0.1
_BUSY, _STOLEN = slice(1, 4), slice(8, 9)
"""Columns of /proc/stat."""
_SHORTEST_SAMPLE = 2e-4
"""Quicker calls are timed several at once, so that reading the clock does not count."""


class Pace(NamedTuple):
    rounds: int
    seconds: float
    """How long a contestant runs in each round."""
    pause: float
    """How long the last contestant's threads are given to stop spinning."""
    quick: bool = False


CAREFUL = Pace(rounds=7, seconds=0.4, pause=0.25)
QUICK = Pace(rounds=1, seconds=0.05, pause=0.1, quick=True)


class Result(NamedTuple):
    seconds: dict[str, float]
    errors: dict[str, float]


def race(
    contestants: Mapping[str, Contestant],
    expected: Sequence[Any],
    pace: Pace,
    yardsticks: Mapping[str, Contestant] | None = None,
) -> Result:
    """Check every answer, then time the contestants in turn. Yardsticks are timed too, and give no answer."""
    errors = check_answers({name: contestant() for name, contestant in contestants.items()}, expected)
    return Result(time_in_turns({**contestants, **(yardsticks or {})}, pace), errors)


def check_answers(answers: Mapping[str, Sequence[Any]], expected: Sequence[Any]) -> dict[str, float]:
    """Each answer's relative error. A wrong answer ends the benchmark."""
    errors = {name: relative_error(answer, expected) for name, answer in answers.items()}
    if wrong := {name: error for name, error in errors.items() if not error < DISQUALIFYING_ERROR}:
        raise SystemExit(f"wrong answers, with these relative errors: {wrong}")
    return errors


def time_in_turns(contestants: Mapping[str, Contestant], pace: Pace) -> dict[str, float]:
    """For each contestant, the median of its rounds' median times. Each round has another go first."""
    names = list(contestants)
    rounds: dict[str, list[float]] = {name: [] for name in names}
    loads, started, stolen = [], time.perf_counter(), _core_seconds(_STOLEN)
    for number in range(pace.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            loads.append(_pause(pace.pause))
            rounds[name].append(_turn(contestants[name], pace.seconds))
    if (load := statistics.median(loads)) > _MOST_LOAD:
        print(f"warning: other work kept {load:.1f} cores busy, so this race is not fair", file=sys.stderr)
    if (lost := (_core_seconds(_STOLEN) - stolen) / (time.perf_counter() - started)) > _MOST_STOLEN:
        print(f"warning: the hypervisor took {lost:.2f} cores, so this race is not fair", file=sys.stderr)
    return {name: statistics.median(times) for name, times in rounds.items()}


def relative_error(answer: Sequence[Any], expected: Sequence[Any]) -> float:
    """The worst array's largest difference, over the largest element that was expected in it."""
    errors = []
    for pair in zip(answer, expected, strict=True):
        actual, wanted = (np.asarray(array).astype(np.float64) for array in pair)
        if actual.shape != wanted.shape:
            return math.inf
        errors.append(np.abs(actual - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


def _pause(seconds: float) -> float:
    """Sleep, and return how many of this process's cores were still busy in the second half."""
    time.sleep(seconds / 2)
    before = _core_seconds(_BUSY)
    time.sleep(seconds / 2)
    return (_core_seconds(_BUSY) - before) / (seconds / 2)


def _core_seconds(columns: slice) -> float:
    if sys.platform != "linux":
        return 0.0
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    with open("/proc/stat") as table:
        ticks = sum(sum(map(int, row[columns])) for row in map(str.split, table) if row[0] in cores)
    return ticks / os.sysconf("SC_CLK_TCK")


def _turn(contestant: Contestant, seconds: float) -> float:
    """The median time of a call. The first wakes threads and fills caches, so only a long one counts."""
    first = _sample(contestant, 1)
    if first >= seconds:
        return first
    calls = math.ceil(_SHORTEST_SAMPLE / _sample(contestant, 1)) if first < 10 * _SHORTEST_SAMPLE else 1
    deadline, samples = time.perf_counter() + seconds, [_sample(contestant, calls)]
    while time.perf_counter() < deadline:
        samples.append(_sample(contestant, calls))
    return statistics.median(samples)


def _sample(contestant: Contestant, calls: int) -> float:
    started = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        contestant()
    return (time.perf_counter() - started) / calls
