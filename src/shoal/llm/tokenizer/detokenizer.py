"""Streaming detokenization, which holds back incomplete UTF-8 characters and partial stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Sequence

from shoal.errors import ShoalError
from shoal.llm.tokenizer.base import Tokenizer


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(each, str) and each for each in stops):
        raise ShoalError(f"stop must be text or a list of texts, none of them empty, and it is {stop!r}")
    return list(stops)


class Detokenizer:
    """Turns tokens into text, one at a time, up to the first stop string.

    `begins_text` drops the space before a first word, if the tokenizer adds one there. Special tokens have
    no text, except those whose spellings are in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        begins_text: bool = False,
        shown: Collection[str] = (),
    ) -> None:
        self.match: str | None = None
        """The stop string that ended the text."""
        self._tokenizer, self._stops, self._pending = tokenizer, stops, ""
        self._trims = begins_text and tokenizer.adds_prefix_space
        self._shown = {tokenizer.inner.token_to_id(spelling): spelling.encode() for spelling in shown}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        """The text that a token completes. What could be the start of a stop string is held back."""
        piece = self._shown.get(token) or self._tokenizer.piece(token)
        if self._trims and piece:
            piece, self._trims = piece.removeprefix(b" "), False
        return self._release(self._decoder.decode(piece))

    def flush(self) -> str:
        """The text that was held back, now that no token follows."""
        if self.match is not None:
            return ""
        return self._release(self._decoder.decode(b"", final=True)) + self._pending

    def _release(self, text: str) -> str:
        text = self._pending + text
        if matches := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            (end, self.match), self._pending = min(matches), ""
            return text[:end]
        end = len(text) - max((_overlap(text, stop) for stop in self._stops), default=0)
        self._pending = text[end:]
        return text[:end]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest suffix of `text` that is a prefix of `stop`."""
    return next((size for size in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:size])), 0)
