"""Formatting numbers, durations, shapes and op names for the command line's output."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from shoal.ir import Array
from shoal.session import Session

_MAX_OPS = 4


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    size, unit = next((x for x in ((1.0, "s"), (1e-3, "ms")) if seconds >= x[0]), (1e-6, "us"))
    return f"{format_number(seconds / size)} {unit}"


def format_number(number: float) -> str:
    """Format a number with about three significant digits, and no exponent."""
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def array_type(array: Array) -> str:
    return array.dtype.name + shape_text(array.shape)


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def ops_text(ops: Iterable[str]) -> str:
    """List the ops that a kernel fuses, abbreviating a long list. A kernel with no ops is shown as "copy"."""
    names = [name for name, _ in itertools.groupby(ops)] or ["copy"]
    return " ".join(names if len(names) <= _MAX_OPS else [*names[: _MAX_OPS - 1], "...", names[-1]])


def session_text(session: Session) -> str:
    return f"{session.device}, {pluralize(session.threads, 'thread')}"
