"""`Scanner`, which lets a parser of streamed text be written as if the whole text were there.

A parser is a generator. It yields when it needs more text, and is resumed when some has arrived.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]


class MarkupError(Exception):
    """The text is not what the format has at this point."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and has not been consumed."""
        self.has_ended = False
        self.consumed: list[str] = []
        """The consumed text, which a parser may clear, or put back with `rewind`."""

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.consumed.append(taken)
        return taken

    def rewind(self) -> None:
        self.text, self.consumed = "".join(self.consumed) + self.text, []

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while len(self.text) < count and not self.has_ended:
            yield
        return self.text[:count]

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.take(len(self.text) - len(self.text.lstrip()))

    def looking_at(self, *options: str) -> Reading[str | None]:
        """The option that comes next after any white space, if one does. Nothing is consumed."""
        while True:
            text = self.text.lstrip()
            if (found := next(filter(text.startswith, options), None)) is not None:
                return found
            if self.has_ended or not any(option.startswith(text) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Consume the option that comes next, and the white space before it, if one does."""
        if (found := (yield from self.looking_at(*options))) is not None:
            self.take(self.text.index(found) + len(found))
        return found

    def match(self, regex: str, limit: int = 512) -> Reading[re.Match[str]]:
        """Consume a match of a regular expression, which must come within `limit` characters."""
        while not (match := re.match(regex, self.text)):
            if self.has_ended or len(self.text) > limit:
                raise MarkupError
            yield
        self.take(match.end())
        return match

    def until(self, *ends: str, emit: Callable[[str], object], trim: bool = False) -> Reading[str | None]:
        """Pass the text before the first of `ends` to `emit` as it arrives, and consume that end.

        The result is that end, or None if the text ended first. `trim` drops the white space before it.
        """
        while True:
            found = min(((self.text.index(end), end) for end in ends if end in self.text), default=None)
            if found or self.has_ended:
                size, end = found or (len(self.text), None)
                text = self.take(size)
                emit(text.rstrip() if trim and end else text)
                self.take(len(end or ""))
                return end
            safe = self.text[: len(self.text) - max((_overlap(self.text, end) for end in ends), default=0)]
            emit(self.take(len(safe.rstrip() if trim else safe)))
            yield

    def read_until(self, *ends: str) -> Reading[tuple[str, str]]:
        """The text before the first of `ends`, which must come, and that end."""
        pieces: list[str] = []
        if (end := (yield from self.until(*ends, emit=pieces.append))) is None:
            raise MarkupError
        return "".join(pieces), end


def _overlap(text: str, end: str) -> int:
    """The length of the longest suffix of `text` that is a prefix of `end`."""
    return next((size for size in range(min(len(text), len(end)), 0, -1) if text.endswith(end[:size])), 0)
