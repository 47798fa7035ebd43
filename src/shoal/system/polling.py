"""Waiting for what gives no signal: at first by spinning, and then by naps, so that an idle rank is idle."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

Found = TypeVar("Found")

SPIN_SECONDS = 0.01

_LONGEST_NAP = 0.005


def pause(started: float) -> None:
    """Between two looks of a wait that began at this monotonic time. A nap is a small part of the wait."""
    if (waited := time.monotonic() - started) < SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(waited / 64, _LONGEST_NAP))


def wait_for(attempt: Callable[[], Found | None]) -> Found:
    started = time.monotonic()
    while (found := attempt()) is None:
        pause(started)
    return found


def deadline_after(seconds: float | None) -> Callable[[], bool]:
    """Tells whether that long has passed. With None it never has."""
    started = time.monotonic()
    return lambda: seconds is not None and time.monotonic() - started > seconds
