"""From the bytes of tokens to text that is safe to show."""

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
    """The text that each piece completes. A character's first bytes wait for its last."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    yield from map(decoder.decode, pieces)
    yield decoder.decode(b"", final=True)


def until_stop(texts: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """The text ahead of the first stop string, and then whether there was one. What may begin one waits."""
    held = ""
    for text in texts:
        held += text
        found = [held.index(stop) for stop in stops if stop in held]
        safe = min(found) if found else len(held) - max((_overlap(held, stop) for stop in stops), default=0)
        if safe:
            yield held[:safe]
        if found:
            return True
        held = held[safe:]
    if held:
        yield held
    return False


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    return next((size for size in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:size])), 0)
