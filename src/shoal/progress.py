"""Progress reporting. The library reports long tasks here, and the CLI may install a display for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[float], None]
"""A callback that adds an amount of finished work to a task's progress."""
Display: TypeAlias = Callable[[str, float | None, str], contextlib.AbstractContextManager[Advance]]
"""A factory of progress bars. It takes a task's label, its total if that is known, and the total's unit."""

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def task(label: str, total: float | None, unit: str = "") -> contextlib.AbstractContextManager[Advance]:
    """Report a long task to the current progress display, if there is one.

    The context manager yields a callback, which the block calls with each amount of work that it finishes.
    """
    display = _display.get()
    return display(label, total, unit) if display else contextlib.nullcontext(lambda amount: None)


@contextlib.contextmanager
def use_display(display: Display | None) -> Iterator[None]:
    """Send the progress of all tasks that start within this block to `display`, or nowhere if it is None."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
