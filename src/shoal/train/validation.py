"""Checking the numbers that training is set up with."""

from __future__ import annotations

import math
from typing import Any

from shoal.ops.operands import argument_error, integer, real

LIMITS = {"accumulate": 2**16, "seed": 2**1024 - 1}
"""The largest value of each setting that differs from `MAX_COUNT`."""
MAX_COUNT = 2**63 - 1
"""Checkpoints and the mesh's messages hold counts as 64-bit integers."""


def checked_number(owner: str, what: str, given: Any, below: float = math.inf) -> float:
    try:
        value = real(owner, what, given)
    except OverflowError:
        value = math.inf
    if not 0 <= value < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise argument_error(owner, f"{what} must be at least 0 and {limit}, and it is {_shown(given)}")
    return value


def checked_int(owner: str, what: str, given: Any, least: int = 0) -> int:
    value, most = integer(owner, what, given), LIMITS.get(what, MAX_COUNT)
    if value < least:
        raise argument_error(owner, f"{what} must be at least {least}, and it is {_shown(value)}")
    if value > most:
        raise argument_error(owner, f"{what} must be at most {_shown(most)}, and it is {_shown(value)}")
    return int(value)


def _shown(given: Any) -> str:
    """Python refuses to print an integer of thousands of digits."""
    is_long = isinstance(given, int) and given.bit_length() > 64
    return f"a number of {given.bit_length()} bits" if is_long else str(given)
