"""Text to token ids and back, by way of the `tokenizers` library."""

from __future__ import annotations

import bisect
import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import tokenizers

from shoal.errors import ShoalError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""How SentencePiece spells a space."""
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

WINDOW = 1 << 16
"""The characters that are tokenised at once. The library needs some hundreds of bytes for each, and aborts
the process if it cannot get them."""
MAX_WINDOW = 1 << 21
_MARGIN = 1 << 10
"""Cutting a text is taken not to change the tokens that are this many characters away."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""The byte that each character of a byte-level vocabulary stands for."""


class _Window(NamedTuple):
    """The tokens of `text[start:stop]`, with the place in the whole text where each begins."""

    start: int
    stop: int
    ids: list[int]
    places: list[int]

    def between(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The ids and places of the tokens that begin in this range."""
        span = slice(bisect.bisect_left(self.places, start), bisect.bisect_left(self.places, stop))
        return self.ids[span], self.places[span]


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, start: list[int], named: Mapping[str, str], *, starts_chats: bool
    ) -> None:
        """Every text begins with the ids `start`. `named` has the text of `bos_token` and its like.

        llama.cpp puts `start` ahead of a chat prompt too, and transformers leaves that to the template.
        """
        self.named = named
        self._is_byte_level = isinstance(inner.decoder, tokenizers.decoders.ByteLevel)
        self._inner, self._start, self._starts_chats = inner, start, starts_chats
        self._added = inner.get_added_tokens_decoder()
        self._absorbs_spaces = any(token.lstrip for token in self._added.values())

    def encode(self, text: str) -> list[int]:
        """The start token comes once, whether or not the text spells it."""
        ids = self.encode_prompt(text, sys.maxsize)
        assert ids is not None
        return ids

    def encode_prompt(self, text: str, limit: int, *, is_chat: bool = False) -> list[int] | None:
        """As `encode`, but it gives up with None once the text is seen to be well over `limit` tokens."""
        if not isinstance(text, str):
            raise ShoalError(f"expected text, and got {type(text).__name__}")
        ids = self._encode(text, 0, WINDOW).ids if len(text) <= WINDOW else self._encode_long(text, limit)
        if ids is None or (is_chat and not self._starts_chats) or ids[: len(self._start)] == self._start:
            return ids
        return self._start + ids

    def _encode_long(self, text: str, limit: int) -> list[int] | None:
        """Tokenise overlapping windows, and move on to the next only where both give the same tokens."""
        ids: list[int] = []
        window, done = self._window(text, 0, WINDOW), 0
        while window.stop < len(text):
            edge = window.stop
            if self._absorbs_spaces:  # a token past the window may take all the white space ahead of it
                edge = window.start + len(text[window.start : edge].rstrip())
            if len(ids) + len(window.between(done, edge - _MARGIN)[0]) > limit + _MARGIN:
                return None
            seam = edge - 3 * _MARGIN
            shared = window.between(seam, edge - _MARGIN)
            if seam - _MARGIN > done and shared[0]:
                following = self._window(text, window.between(seam - _MARGIN, edge)[1][0], WINDOW)
                if following.between(seam, edge - _MARGIN) == shared:
                    ids += window.between(done, seam)[0]
                    window, done = following, seam
                    continue
            if (size := 2 * (window.stop - window.start)) > MAX_WINDOW:
                raise ShoalError(
                    f"the text has no break between words after character {done}, "
                    f"and the limit for such a run is {MAX_WINDOW} characters"
                )
            window = self._window(text, window.start, size)
        return ids + window.between(done, sys.maxsize)[0]

    def _window(self, text: str, start: int, size: int) -> _Window:
        encoding = self._encode(text, start, size)
        return _Window(start, start + size, encoding.ids, [start + place for place, _ in encoding.offsets])

    def _encode(self, text: str, start: int, size: int) -> tokenizers.Encoding:
        part = text[start : start + size]
        try:
            part.encode()
        except UnicodeEncodeError as error:
            raise ShoalError(f"the text is not valid Unicode at character {start + error.start}") from None
        with library_errors():
            return self._inner.encode(part, add_special_tokens=False)

    def piece(self, token: int) -> bytes:
        """What a token adds to a text. It may be part of a character, and a special token adds nothing."""
        if token in self._added and self._added[token].special:
            return b""
        spelling: str = self._inner.id_to_token(token) or ""
        if self._is_byte_level:
            is_plain = token in self._added or any(each not in _BYTES for each in spelling)
            return spelling.encode() if is_plain else bytes(_BYTES[each] for each in spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        # Decoders trim the space from a text's first token, so this is decoded as a second one.
        once, twice = (str(self._inner.decode([token] * count)) for count in (1, 2))
        return twice[len(once) :].encode()

    def pieces(self, tokens: Iterable[int], *, begins_text: bool) -> Iterator[bytes]:
        """SentencePiece spells a text's first word with a space, which is no part of the text."""
        trims = begins_text and not self._is_byte_level
        for piece in map(self.piece, tokens):
            yield piece.removeprefix(b" ") if trims else piece
            trims = trims and not piece

    def ids_named(self, name: str) -> set[int]:
        """The id of a token such as `eos_token`, if there is one."""
        token = self._inner.token_to_id(self.named.get(name, ""))
        return set() if token is None else {token}


@contextlib.contextmanager
def library_errors() -> Iterator[None]:
    """The library raises plain Exceptions, and for a panic a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ShoalError(f"the tokenizer is malformed: {error}") from None
