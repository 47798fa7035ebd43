"""Streaming detokenization, which holds back incomplete UTF-8 characters and partial stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Generator, Iterable, Iterator, Sequence

from shoal.errors import ShoalError


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(each, str) and each for each in stops):
        raise ShoalError(f"stop must be text or a list of texts, none of them empty, and it is {stop!r}")
    return list(stops)


def characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yield the text that each token's bytes complete. A partial UTF-8 character waits for its last byte."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    yield from map(decoder.decode, pieces)
    yield decoder.decode(b"", final=True)


def until_stop(texts: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Yield the text before the first stop string, and return whether one was found.

    Text that could be the start of a stop string is held back until it is known not to be.
    """
    pending = ""
    for text in texts:
        pending += text
        matches = [pending.index(stop) for stop in stops if stop in pending]
        safe = min(matches or (len(pending) - _overlap(pending, x) for x in stops), default=len(pending))
        if safe:
            yield pending[:safe]
        if matches:
            return True
        pending = pending[safe:]
    if pending:
        yield pending
    return False


def _overlap(text: str, stop: str) -> int:
    """The length of the longest suffix of `text` that is a prefix of `stop`."""
    return next((size for size in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:size])), 0)
