"""Lines for a person. Names come from models and from other machines, and must not drive the terminal."""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

Say: TypeAlias = Callable[[str], None]

_RATION, _RATION_SECONDS = 20, 60.0


def plain(text: str) -> str:
    """`text` with its control characters spelled out."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.expandtabs().split("\n")))


def say(text: str) -> None:
    """On standard error."""
    print(plain_lines(text), file=sys.stderr, flush=True)


def silently(text: str) -> None:
    pass


def deduplicated(say: Say) -> Say:
    """Peers retry and waits poll, and a person needs to hear of each thing once."""
    recent: deque[str] = deque(maxlen=4)

    def once(text: str) -> None:
        if text not in recent:
            recent.append(text)
            say(text)

    return once


def rate_limited(say: Say) -> Say:
    """For lines that anyone on the network can cause. Those beyond 20 a minute are dropped."""
    times: deque[float] = deque(maxlen=_RATION)

    def within_ration(text: str) -> None:
        if len(times) < _RATION or time.monotonic() - times[0] > _RATION_SECONDS:
            times.append(time.monotonic())
            say(text)

    return within_ration
