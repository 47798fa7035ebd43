"""Keeping signal handlers out of the stretch between a change of state and the return that reports it.

CPython runs a handler only when it enters a Python function, jumps backwards, or returns from a call to a C
function. Returning from a Python function, unpacking an iterator and reading an attribute run none, even if C
code does the work. So code that has changed state can get back to its caller before Ctrl-C raises anything.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in Python, where handlers could run
import _thread
import itertools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_STANDARD_SIGNALS = range(1, 32)


class QuietLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose properties acquire and release it. Unlike `with`, they run no handler after."""

    acquired = property(_thread.RLock.acquire)
    released = property(_thread.RLock.release)


def call_quietly(function: Callable[[Any], T], argument: Any) -> T:
    """Call a C function, and leave any signal that it did not handle pending."""
    (result,) = map(function, (argument,))
    return result


def with_signals_deferred(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function. Signals that arrive meanwhile are pending again when this returns or raises."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*arguments)
    found = zip(_STANDARD_SIGNALS, map(_signal.getsignal, _STANDARD_SIGNALS))
    handlers = {number: handler for number, handler in found if callable(handler)}
    arrived: list[int] = []
    deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived.append(number)
        else:  # another handler raised before this signal's own was put back
            handlers[number](number, frame)

    restore = itertools.starmap(_signal.signal, handlers.items())
    resend = map(_thread.interrupt_main, arrived)  # type: ignore[arg-type]
    try:
        for number in handlers:
            _signal.signal(number, defer)
        return function(*arguments)
    finally:
        try:
            _ = [*restore, *resend]
        finally:
            deferring = False
