"""`Tokenizer`, which converts text to token ids and back with the `tokenizers` library, in bounded memory."""

from __future__ import annotations

import bisect
import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from shoal.errors import ShoalError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""The character that SentencePiece vocabularies use for a space."""

WINDOW = 1 << 16
"""The number of characters that are tokenized at once. The `tokenizers` library needs some hundreds of bytes
per character, and aborts the process if it cannot allocate them."""
MAX_WINDOW = 1 << 21
_MARGIN = 1 << 10
"""Cutting a text is assumed not to change the tokens that are at least this many characters from the cut."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + offset): byte for offset, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""The byte that each character of a byte-level vocabulary stands for."""


class _Window(NamedTuple):
    """The tokens of `text[start:stop]`, with the offset in the whole text at which each token begins."""

    start: int
    stop: int
    ids: list[int]
    offsets: list[int]

    def between(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The ids and offsets of the tokens that begin within this range of the text."""
        span = slice(bisect.bisect_left(self.offsets, start), bisect.bisect_left(self.offsets, stop))
        return self.ids[span], self.offsets[span]


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, bos_ids: list[int], named: Mapping[str, str], *, bos_in_chat: bool
    ) -> None:
        """`bos_ids` begin every text, and `named` has the text of special tokens such as `bos_token`.

        `bos_in_chat` adds `bos_ids` to chat prompts too, as llama.cpp does. transformers leaves that to the
        chat template.
        """
        self.named = named
        self._is_byte_level = "ByteLevel" in str(inner.decoder)  # it may be one step of a Sequence
        self.inner, self._bos_ids, self._bos_in_chat = inner, bos_ids, bos_in_chat
        self._added = inner.get_added_tokens_decoder()
        self._has_lstrip_tokens = any(token.lstrip for token in self._added.values())

    @property
    def kind(self) -> str:
        """The tokenizer's algorithm, in words."""
        model = self.inner.model
        fallback = " with byte fallback" * getattr(model, "byte_fallback", False)
        return f"{'byte-level ' * self._is_byte_level}{type(model).__name__}{fallback}"

    def spellings(self, tokens: Iterable[int]) -> list[str]:
        """The vocabulary's entries for those of these ids that it has."""
        size = self.inner.get_vocab_size()
        return [self.inner.id_to_token(token) or "" for token in tokens if 0 <= token < size]

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. The BOS token appears once, whether or not the text already begins with it."""
        ids = self.encode_prompt(text, sys.maxsize)
        assert ids is not None
        return ids

    def encode_prompt(self, text: str, limit: int, *, is_chat: bool = False) -> list[int] | None:
        """Tokenize a prompt as `encode` does, or stop early with None if it is far over `limit` tokens."""
        if not isinstance(text, str):
            raise ShoalError(f"expected text, and got {type(text).__name__}")
        ids = self._encode(text, 0, WINDOW).ids if len(text) <= WINDOW else self._encode_long(text, limit)
        if ids is None or (is_chat and not self._bos_in_chat) or ids[: len(self._bos_ids)] == self._bos_ids:
            return ids
        return self._bos_ids + ids

    def _encode_long(self, text: str, limit: int) -> list[int] | None:
        """Tokenize a long text in overlapping windows, or return None if it is far over `limit` tokens.

        Two windows are spliced only where they agree on the tokens of their overlap. Otherwise the window
        doubles.
        """
        ids: list[int] = []
        window, done = self._window(text, 0, WINDOW), 0
        while window.stop < len(text):
            edge = window.stop
            if self._has_lstrip_tokens:  # a token past the window may absorb all the white space before it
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
        return _Window(start, start + size, encoding.ids, [start + offset for offset, _ in encoding.offsets])

    def _encode(self, text: str, start: int, size: int) -> tokenizers.Encoding:
        part = text[start : start + size]
        try:
            part.encode()
        except UnicodeEncodeError as error:
            raise ShoalError(f"the text is not valid Unicode at character {start + error.start}") from None
        with library_errors():
            return self.inner.encode(part, add_special_tokens=False)

    def piece(self, token: int) -> bytes:
        """The bytes of a token, which may be only part of a UTF-8 character. A special token has none."""
        if token in self._added and self._added[token].special:
            return b""
        spelling: str = self.inner.id_to_token(token) or ""
        if self._is_byte_level:
            is_plain = token in self._added or any(each not in _BYTES for each in spelling)
            return spelling.encode() if is_plain else bytes(_BYTES[each] for each in spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        # Decoders strip the leading space of a text's first token, so the token is decoded after itself.
        once, twice = (str(self.inner.decode([token] * count)) for count in (1, 2))
        return twice[len(once) :].encode()

    @functools.cached_property
    def adds_prefix_space(self) -> bool:
        """Whether encoding puts a space before a text's first word."""
        pieces = map(self.piece, self._encode("a", 0, 1).ids)
        return not self._is_byte_level and b"".join(pieces).startswith(b" ")

    def ids_named(self, name: str) -> set[int]:
        """A set with the id of a special token such as `eos_token`, which is empty if the model has none."""
        token = self.inner.token_to_id(self.named.get(name, ""))
        return set() if token is None else {token}


def use_byte_level(
    inner: tokenizers.Tokenizer, patterns: Sequence[str], *, nfc: bool, add_prefix_space: bool = False
) -> None:
    """Set a tokenizer up for byte-level BPE, splitting words by each of `patterns`, or as GPT-2 does."""
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=not patterns)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    if nfc:
        inner.normalizer = normalizers.NFC()


@contextlib.contextmanager
def library_errors() -> Iterator[None]:
    """Turn the errors of the `tokenizers` library into ShoalErrors.

    The library raises plain `Exception`s, and for a Rust panic a class that cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ShoalError(f"the tokenizer is malformed: {error}") from None
