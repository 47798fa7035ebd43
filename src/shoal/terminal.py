"""Logging to standard error, with control characters escaped.

Names come from model files and from other machines, so they must not inject terminal escape sequences.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

LogFn: TypeAlias = Callable[[str], None]
"""A function that shows one status message to the user."""

_MAX_LINES, _WINDOW_SECONDS = 20, 60.0
_MAX_HELD_LINES = 1000

_lock = threading.RLock()
_held: deque[str] | None = None
"""The messages that wait for the end of `log_held`. They may come from any thread."""


def escape(text: str) -> str:
    """Return `text` with each unprintable character replaced by its backslash escape."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def escape_lines(text: str) -> str:
    """Escape the unprintable characters of `text`, but keep its line breaks and expand its tabs."""
    return "\n".join(map(escape, text.expandtabs().split("\n")))


def log(text: str) -> None:
    """Print a message on standard error, with its control characters escaped."""
    with _lock:
        if _held is None:
            print(escape_lines(text), file=sys.stderr, flush=True)
        else:
            _held.append(text)


@contextlib.contextmanager
def log_held() -> Iterator[None]:
    """Print the messages that are logged during this block only at its end."""
    global _held
    with _lock:
        outer, held = _held, deque[str](maxlen=_MAX_HELD_LINES)
        _held = held
    try:
        yield
    finally:
        with _lock:
            _held = outer
            for text in held:
                log(text)


def null_log(text: str) -> None:
    """A log function that discards the message."""


def deduplicated(log: LogFn) -> LogFn:
    """Wrap a log function to drop repeats of its last four messages, which retry and poll loops produce."""
    recent: deque[str] = deque(maxlen=4)

    def log_once(text: str) -> None:
        if text not in recent:
            recent.append(text)
            log(text)

    return log_once


def rate_limited(log: LogFn) -> LogFn:
    """Wrap a log function to drop messages beyond 20 a minute, so that remote peers cannot flood the log."""
    times: deque[float] = deque(maxlen=_MAX_LINES)

    def log_within_limit(text: str) -> None:
        if len(times) < _MAX_LINES or time.monotonic() - times[0] > _WINDOW_SECONDS:
            times.append(time.monotonic())
            log(text)

    return log_within_limit
