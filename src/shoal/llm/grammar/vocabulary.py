"""A model's vocabulary as llguidance needs it: the bytes that each token adds to the text."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection

import llguidance
import tokenizers

from shoal.llm.chat.formats import ALL_MARKERS, special_ids
from shoal.llm.tokenizer.base import Tokenizer

_vocabularies: weakref.WeakKeyDictionary[Tokenizer, Vocabulary] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Vocabulary:
    """The tokens of one model.

    The special tokens of calls and reasoning count as their spellings, so grammars describe only text, and
    are the same whether or not a model has such tokens. Other special tokens never match.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        markers = {x: id for x, id in special_ids(tokenizer, ALL_MARKERS).items() if id not in stop_ids}
        self.markers = set(markers)
        """The special tokens that count as text, which the reply's parser must therefore see."""
        known = {id: text.encode() for text, id in markers.items()} | dict.fromkeys(stop_ids, b"")
        self.size = size
        self.pieces = [known[id] if id in known else tokenizer.piece(id) for id in range(size)]
        # llguidance needs a stop token, so a model that has none gets one that it can never sample.
        self.pieces.append(b"")
        stops = sorted(id for id in stop_ids if 0 <= id < size) or [size]
        self.encode = _Encoder(tokenizer.inner, self.pieces, stops[0])
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self.encode), eos_token=stops)


class _Encoder:
    """Tokenizes text from the middle of a reply, into tokens whose bytes are exactly that text.

    Its attributes are those that `llguidance.TokenizerWrapper` reads.
    """

    def __init__(self, inner: tokenizers.Tokenizer, pieces: list[bytes], stop_id: int) -> None:
        # llguidance marks a token that has no text with the byte 0xFF before its name.
        self.tokens = [x or b"\xff" + (inner.id_to_token(id) or "<>").encode() for id, x in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id = stop_id, None
        self._inner = inner
        self._single_bytes = {piece[0]: id for id, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        for prefix in ("", "\n"):  # SentencePiece puts a space before a text, but not after a line break
            ids = self._inner.encode(prefix + text.decode(errors="ignore"), add_special_tokens=False).ids
            pieces = [self.tokens[id] if id < len(self.tokens) else b"\xff" for id in ids]
            for start in range(3):
                if b"".join(pieces[start:]) == text:
                    return list(ids[start:])
        # The text spells a special token, or the tokenizer normalizes it.
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]


def vocabulary_of(tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> Vocabulary:
    """A tokenizer's vocabulary, which is built on first use, and freed with the tokenizer."""
    with _lock:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = Vocabulary(tokenizer, size, stop_ids)
        return _vocabularies[tokenizer]
