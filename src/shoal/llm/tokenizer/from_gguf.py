"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.ir import Array
from shoal.llm.tokenizer.base import QWEN2_PATTERN, SPACE, Tokenizer, library_errors, use_byte_level

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_EOS_LIKE = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "</s>"}
"""Control tokens that also end a generation. A GGUF file names one EOS token, but chat models have
several."""


class _PreTokenizer(NamedTuple):
    """How a byte-level BPE tokenizer splits text into words before merging. No token spans two words."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """Whether a word that is already in the vocabulary becomes that token without going through the
    merges."""
    add_bos: bool = False
    """Whether texts begin with the BOS token, if the file has no `add_bos_token` key."""
    nfc: bool = False
    """Whether text is first normalised to the Unicode form NFC."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_PATTERN = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_LLAMA3 = _PreTokenizer((_LLAMA3_PATTERN,), ignore_merges=True, add_bos=True)
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _PreTokenizer((QWEN2_PATTERN,), nfc=True)),
    "tekken": _LLAMA3._replace(patterns=(rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)),
}


def from_metadata(metadata: Mapping[str, Any]) -> Tokenizer:
    settings = ConfigReader(metadata, _PREFIX)
    if "tokens" not in settings:
        raise ShoalError("the file has no vocabulary, which text needs: pass token ids to generate_ids")
    tokens = settings.get("tokens", list)
    types = _per_token(settings, "token_type", tokens, _NORMAL)
    with library_errors():
        if settings.choice("model", ["gpt2", "llama"]) == "gpt2":
            patterns, ignore_merges, add_bos, nfc = _PRE_TOKENIZERS[settings.choice("pre", _PRE_TOKENIZERS)]
            merges = [merge.partition(" ")[::2] for merge in settings.get("merges", list)]
            inner = tokenizers.Tokenizer(models.BPE(_numbered(tokens), merges, ignore_merges=ignore_merges))
            use_byte_level(inner, patterns, nfc=nfc)
        else:
            inner, add_bos = _sentence_piece(tokens, types, settings), True
        added = np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED)))
        inner.add_tokens(
            [AddedToken(tokens[x], normalized=False, special=types[x] != _USER_DEFINED) for x in added]
        )
    ids = {
        key: settings.count(f"{key}_id", low=0, high=len(tokens) - 1)
        for key in ("bos_token", "eos_token")
        if f"{key}_id" in settings
    }
    bos = [ids["bos_token"]] if settings.get("add_bos_token", bool, add_bos) and "bos_token" in ids else []
    return Tokenizer(inner, bos, {key: tokens[token] for key, token in ids.items()}, bos_in_chat=True)


def stop_ids(metadata: Mapping[str, Any]) -> set[int]:
    """The ids of all the tokens that end a generation."""
    settings = ConfigReader(metadata, _PREFIX)
    keys = [key for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in settings]
    tokens = settings.get("tokens", list, [])
    controls = np.flatnonzero(_per_token(settings, "token_type", tokens, _NORMAL) == _CONTROL)
    extra_ids = {int(token) for token in controls if tokens[token] in _EOS_LIKE}
    return extra_ids | {settings.count(key, low=0) for key in keys}


def _per_token(settings: ConfigReader, key: str, tokens: list[str], default: int) -> Array:
    """An array from the metadata that must have one entry for each token of the vocabulary."""
    numbers = settings.get(key, np.ndarray, np.full(len(tokens), default))
    if len(numbers) != len(tokens):
        raise ShoalError(f"{_PREFIX}{key} has {len(numbers)} entries for {len(tokens)} tokens")
    return numbers


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens))))


def _sentence_piece(tokens: list[str], types: Array, settings: ConfigReader) -> tokenizers.Tokenizer:
    """Build a SentencePiece tokenizer as an equivalent BPE one.

    SentencePiece merges the adjacent pair whose result scores highest, so its merges can be listed by score.
    """
    vocabulary, scores = _numbered(tokens), _per_token(settings, "scores", tokens, 0)
    ranked = [tokens[token] for token in np.argsort(-scores, kind="stable") if types[token] == _NORMAL]
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next((tokens[token] for token in np.flatnonzero(types == _UNKNOWN)), None)
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if settings.get("add_space_prefix", bool, True) else []
    inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    inner.decoder = decoders.Replace(SPACE, " ")
    return inner
