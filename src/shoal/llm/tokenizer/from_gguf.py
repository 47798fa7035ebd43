"""Building a tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from shoal.errors import ShoalError
from shoal.formats.config import ConfigReader
from shoal.ir import Array
from shoal.llm.tokenizer.base import QWEN2_WORDS, SPACE, Tokenizer, library_errors

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "</s>"}
"""A file names one token that ends a text, and chat models have several."""


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words, which no token spans."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is itself a token skips the merges."""
    starts: bool = False
    """Whether texts begin with the start token, in a file that does not say."""
    composes: bool = False
    """Whether text is first brought to Unicode's form NFC."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _Splitting((rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",), whole_words=True, starts=True)
_QWEN2 = _Splitting((QWEN2_WORDS,), composes=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _LLAMA3._replace(patterns=(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",)),
}


def from_metadata(metadata: Mapping[str, Any]) -> Tokenizer:
    settings = ConfigReader(metadata, _PREFIX)
    if "tokens" not in settings:
        raise ShoalError("the file has no vocabulary, which text needs: pass token ids to generate_ids")
    tokens = settings.get("tokens", list)
    kinds = _per_token(settings, "token_type", np.full(len(tokens), _NORMAL))
    with library_errors():
        if settings.choice("model", ["gpt2", "llama"]) == "gpt2":
            splitting = _SPLITTINGS[settings.choice("pre", _SPLITTINGS)]
            inner, starts = _byte_level(tokens, settings.get("merges", list), splitting), splitting.starts
        else:
            inner, starts = _sentence_piece(tokens, kinds, settings), True
        inner.add_tokens(
            [
                tokenizers.AddedToken(tokens[token], normalized=False, special=kinds[token] != _USER_DEFINED)
                for token in np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL, _USER_DEFINED)))
            ]
        )
    ids = {
        key: settings.count(f"{key}_id", low=0, high=len(tokens) - 1)
        for key in ("bos_token", "eos_token")
        if f"{key}_id" in settings
    }
    start = [ids["bos_token"]] if settings.get("add_bos_token", bool, starts) and "bos_token" in ids else []
    return Tokenizer(inner, start, {key: tokens[token] for key, token in ids.items()}, starts_chats=True)


def stop_ids(metadata: Mapping[str, Any]) -> set[int]:
    settings = ConfigReader(metadata, _PREFIX)
    keys = [key for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in settings]
    tokens = settings.get("tokens", list, [])
    controls = np.flatnonzero(_per_token(settings, "token_type", np.full(len(tokens), _NORMAL)) == _CONTROL)
    endings = {int(token) for token in controls if tokens[token] in _ENDINGS}
    return endings | {settings.count(key, low=0) for key in keys}


def _per_token(settings: ConfigReader, key: str, default: Array) -> Array:
    numbers = settings.get(key, np.ndarray, default)
    if len(numbers) != len(default):
        raise ShoalError(f"{_PREFIX}{key} has {len(numbers)} entries for {len(default)} tokens")
    return numbers


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens))))


def _byte_level(tokens: list[str], merges: list[str], splitting: _Splitting) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    inner = tokenizers.Tokenizer(models.BPE(_numbered(tokens), pairs, ignore_merges=splitting.whole_words))
    if splitting.composes:
        inner.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentence_piece(tokens: list[str], kinds: Array, settings: ConfigReader) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores highest, which is a list of merges by score."""
    vocabulary, scores = _numbered(tokens), _per_token(settings, "scores", np.zeros(len(tokens)))
    ranked = [tokens[token] for token in np.argsort(-scores, kind="stable") if kinds[token] == _NORMAL]
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next((tokens[token] for token in np.flatnonzero(kinds == _UNKNOWN)), None)
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if settings.get("add_space_prefix", bool, True) else []
    inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    inner.decoder = decoders.Replace(SPACE, " ")
    return inner
