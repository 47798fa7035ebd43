"""Validation of the arguments that configure training. Each error names the function and the user's line."""

from __future__ import annotations

import math
from typing import Any

from shoal.ops.promotion import argument_error, integer, real

LIMITS = {"accumulate": 2**16, "seed": 2**1024 - 1}
"""The maximum of each integer argument, by name, for those whose maximum is not `MAX_COUNT`."""
MAX_COUNT = 2**63 - 1
"""The default maximum of an integer argument. Checkpoints and mesh messages store counts in 64 bits."""


def checked_number(owner: str, what: str, argument: Any, below: float = math.inf) -> float:
    """The argument `what` of the function `owner` as a float, which must be at least 0 and under `below`."""
    try:
        value = real(owner, what, argument)
    except OverflowError:
        value = math.inf
    if not 0 <= value < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise argument_error(
            owner, f"{what} must be at least 0 and {limit}, and it is {_format_number(argument)}"
        )
    return value


def checked_int(owner: str, what: str, argument: Any, least: int = 0) -> int:
    """The argument `what` of the function `owner` as an int, which must be from `least` up to its maximum."""
    value, maximum = integer(owner, what, argument), LIMITS.get(what, MAX_COUNT)
    if value < least:
        raise argument_error(owner, f"{what} must be at least {least}, and it is {_format_number(value)}")
    if value > maximum:
        raise argument_error(
            owner, f"{what} must be at most {_format_number(maximum)}, and it is {_format_number(value)}"
        )
    return int(value)


def require_type(owner: str, what: str, argument: object, kind: Any, expected: str) -> None:
    if not isinstance(argument, kind):
        raise argument_error(owner, f"{what} must be {expected}, and it is {type(argument).__name__}")


def _format_number(argument: Any) -> str:
    """A number as text for an error. A huge integer is described by size, as Python refuses to print it."""
    is_long = isinstance(argument, int) and argument.bit_length() > 64
    return f"a number of {argument.bit_length()} bits" if is_long else str(argument)
