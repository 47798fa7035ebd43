"""Validation of the numeric options that callers pass to a language model."""

from __future__ import annotations

import numbers

from shoal.errors import ShoalError


def require_count(name: str, value: object, low: int) -> None:
    """Check that an option is an integer of at least `low`, or None, which means no limit or the default."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= low):
        raise ShoalError(f"{name} must be a whole number of at least {low}, and it is {value!r}")


def require_between(name: str, value: object, low: float, high: float) -> None:
    if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        raise ShoalError(f"{name} must be a number from {low:g} to {high:g}, and it is {value!r}")
