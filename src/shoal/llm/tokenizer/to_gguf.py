"""Describes a Hugging Face tokenizer as GGUF metadata, from which llama.cpp and `from_gguf` rebuild it."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers

from shoal.errors import ShoalError
from shoal.llm.tokenizer import from_gguf
from shoal.llm.tokenizer.base import SPACE, Tokenizer, use_byte_level
from shoal.llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS

_PREFIX = "tokenizer.ggml."
NO_VOCABULARY = {f"{_PREFIX}model": "none"}

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ID_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused\d+>")
"""Matches the control tokens that many tokenizers fail to mark as special."""
_LOWEST_SCORE = -1e9
_PROBE = (
    "It's 12345678 o'clock, HE'LL say: camelCase XMLHttp a/b!/\n`x`+$y<=z_w  two   spaces \t\r\n\n\n  (end)."
    "\n3.14 caf\u00e9 \u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597dabc\u3002\u3072\u3089 \ud55c\uae00 "
    "\u041f\u0440\u0438 \u0663\u0664 \U0001f999!!  "
)
"""A text that any two different pre-tokenizers split differently."""


def metadata(tokenizer: Tokenizer, vocab_size: int, stop_ids: Iterable[int]) -> dict[str, Any]:
    """The `tokenizer.ggml` keys for a model that has `vocab_size` embeddings and ends texts at `stop_ids`."""
    inner = tokenizer.inner
    model = json.loads(inner.to_str())["model"]
    if model["type"] != "BPE":
        raise ShoalError(f"its tokenizer is of the kind {model['type']}, and only BPE can be written to GGUF")
    tokens, types = _tokens(inner, vocab_size)
    if model["byte_fallback"]:
        fields = _sentence_piece(inner, model["merges"], tokens, types, tokenizer.named.get("unk_token"))
    else:
        fields = {"model": "gpt2", "pre": _pre_tokenizer_name(inner, model["ignore_merges"])}
        fields["merges"] = [" ".join(pair) for pair in model["merges"]]
    fields |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    fields |= _special_ids(tokenizer, vocab_size, stop_ids)
    result = {_PREFIX + key: value for key, value in fields.items()}
    copy = from_gguf.from_metadata(result)
    with contextlib.suppress(ShoalError):  # a vocabulary may lack tokens for some of the probe's characters
        if copy.encode(_PROBE) != tokenizer.encode(_PROBE):
            warnings.warn("GGUF cannot hold the tokenizer exactly: some texts get other ids", stacklevel=1)
    return result


def _tokens(inner: tokenizers.Tokenizer, vocab_size: int) -> tuple[list[str], list[int]]:
    """The spelling and the type of each token. Embeddings that have no token get a placeholder."""
    added, tokens, types = inner.get_added_tokens_decoder(), [], []
    for index in range(vocab_size):
        token, kind = inner.id_to_token(index), _NORMAL
        if token is None:
            token, kind = f"[PAD{index}]", _UNUSED
        elif index in added and (added[index].special or _LOOKS_SPECIAL.fullmatch(token)):
            kind = _CONTROL
        elif index in added:  # llama.cpp looks for these in the text before it rewrites spaces
            token, kind = token.replace(SPACE, " "), _USER_DEFINED
        tokens.append(token)
        types.append(kind)
    return tokens, types


def _sentence_piece(
    inner: tokenizers.Tokenizer,
    merges: list[list[str]],
    tokens: list[str],
    types: list[int],
    unknown: str | None,
) -> dict[str, Any]:
    """The keys of a SentencePiece vocabulary, whose scores order the merges. This also updates `types`."""
    for index, token in enumerate(tokens):
        if token == unknown or _BYTE_TOKEN.fullmatch(token):
            types[index] = _UNKNOWN if token == unknown else _BYTE
    scores = {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([scores.get(token, _LOWEST_SCORE) for token in tokens], np.float32),
        "add_space_prefix": _words(inner, "a")[0].startswith(SPACE),
    }


def _pre_tokenizer_name(inner: tokenizers.Tokenizer, ignore_merges: bool) -> str:
    """Find the pre-tokenizer of llama.cpp that splits text into the same words."""
    words, blank, names = _words(inner, _PROBE), tokenizers.Tokenizer(tokenizers.models.BPE()), []
    for name, candidate in PRE_TOKENIZERS.items():
        use_byte_level(blank, candidate.patterns, nfc=False)
        if _words(blank, _PROBE) == words:
            names.append(name)
    if not names:
        raise ShoalError("its tokenizer splits text into words in a way that GGUF has no name for")
    nfc = _words(inner, "e\u0301") == _words(inner, "\u00e9")

    def agreement(name: str) -> tuple[bool, bool]:
        return PRE_TOKENIZERS[name].ignore_merges == ignore_merges, PRE_TOKENIZERS[name].nfc == nfc

    return max(names, key=agreement)


def _words(inner: tokenizers.Tokenizer, text: str) -> list[str]:
    """The pieces of a text that a tokenizer passes to its BPE model."""
    text = inner.normalizer.normalize_str(text) if inner.normalizer else text
    return [word for word, _ in inner.pre_tokenizer.pre_tokenize_str(text)] if inner.pre_tokenizer else [text]


def _special_ids(tokenizer: Tokenizer, vocab_size: int, stop_ids: Iterable[int]) -> Mapping[str, int | bool]:
    """The keys for the special tokens' ids. GGUF has room for three that end a text."""
    named = tokenizer.named
    ids = {key: tokenizer.inner.token_to_id(named[name]) for name, key in _ID_KEYS.items() if name in named}
    if bos := tokenizer.encode(""):
        ids["bos"] = bos[0]
    ends = [each for each in dict.fromkeys([ids.get("eos"), *sorted(stop_ids)]) if each is not None]
    ids |= zip(("eos", "eot", "eom"), ends)
    valid = {f"{key}_token_id": x for key, x in ids.items() if x is not None and 0 <= x < vocab_size}
    return valid | {"add_bos_token": bool(bos)}
