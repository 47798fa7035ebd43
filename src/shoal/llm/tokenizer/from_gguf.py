"""Builds a tokenizer from the vocabulary in a GGUF file's metadata, and finds the tokens that end a reply."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.ir import Array
from shoal.llm.tokenizer.base import SPACE, Tokenizer, library_errors, use_byte_level
from shoal.llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "</s>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "[EOS]"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|ifm|im_end|>"),
    *("[e~[", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"),
}
"""The spellings of the tokens that end a generation. A GGUF file names one EOS token, but chat models have
several, and code models also stop at the padding and the file separators of fill-in-the-middle."""
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_HARMONY_MARKERS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
"""The tokens that separate the reasoning, tool calls and answer within one reply of gpt-oss."""
_PHI3_KEEPS_SPACE = {"<unk>", "<s>", "<|endoftext|>"}
"""Phi-3's added tokens absorb the white space after them, except for these."""


def from_metadata(metadata: Mapping[str, Any]) -> Tokenizer:
    settings = ConfigReader(metadata, _PREFIX)
    if "tokens" not in settings:
        raise ShoalError("the file has no vocabulary, which text needs: pass token ids to generate_ids")
    tokens = settings.get("tokens", list)
    types = _token_types(settings, tokens)
    model = settings.choice("model", ["gpt2", "llama", "gemma4"])
    with library_errors():
        if model == "llama":
            inner, add_bos = (
                _sentence_piece(tokens, types, settings),
                settings.get("add_bos_token", bool, True),
            )
        elif model == "gemma4" or settings.get("pre", str, "") == "gemma4":
            inner, add_bos = _gemma4(tokens, settings), True  # early files wrongly turn the BOS token off
        else:
            pre = _pre_tokenizer(settings)
            bpe = models.BPE(_numbered(tokens), _merges(settings), ignore_merges=pre.ignore_merges)
            inner, add_bos = tokenizers.Tokenizer(bpe), settings.get("add_bos_token", bool, pre.add_bos)
            use_byte_level(inner, pre.patterns, nfc=pre.nfc)
        inner.add_tokens(_added_tokens(tokens, types, str(metadata.get("general.name"))))
    ids = {
        key: settings.count(f"{key}_id", low=0, high=len(tokens) - 1)
        for key in ("bos_token", "eos_token")
        if f"{key}_id" in settings
    }
    bos = [ids["bos_token"]] if add_bos and "bos_token" in ids else []
    return Tokenizer(inner, bos, {key: tokens[token] for key, token in ids.items()}, bos_in_chat=True)


def stop_ids(metadata: Mapping[str, Any]) -> set[int]:
    """The ids of all the tokens that end a generation."""
    settings = ConfigReader(metadata, _PREFIX)
    ends, markers = _known_by_spelling(settings.get("tokens", list, []))
    declared = {settings.count(key, low=0) for name in _END_KEYS if (key := f"{name}_token_id") in settings}
    return {*ends.values(), *declared} - {*markers.values()}


def _known_by_spelling(tokens: list[str]) -> tuple[dict[str, int], dict[str, int]]:
    """The ids of the tokens that end a generation, and of the markers that only divide a reply into parts."""
    wanted = _END_TOKENS | _HARMONY_MARKERS
    found = {token: index for index, token in enumerate(tokens) if token in wanted}
    is_harmony = {"<|return|>", "<|call|>"} <= found.keys() or {"<|flush|>", "<|calls|>"} <= found.keys()
    markers = {token: found.pop(token) for token in _HARMONY_MARKERS & found.keys() if is_harmony}
    if "<eos>" in found:  # in Gemma's vocabulary, </s> is HTML's closing tag for struck-out text
        found.pop("</s>", None)
    return {token: index for token, index in found.items() if token in _END_TOKENS}, markers


def _token_types(settings: ConfigReader, tokens: list[str]) -> Array:
    """Each token's type, corrected for the converters that did not mark end tokens as control tokens.

    Harmony's markers are made visible, because a reply cannot be read without them.
    """
    types = _per_token(settings, "token_type", tokens, _NORMAL).copy()
    ends, markers = _known_by_spelling(tokens)
    ends.pop("</s>", None)  # it is an ordinary token in Qwen's vocabulary, so the file's type decides
    types[list(ends.values())] = _CONTROL
    types[list(markers.values())] = _USER_DEFINED
    return types


def _added_tokens(tokens: list[str], types: Array, model_name: str) -> list[AddedToken]:
    """The tokens that are found in a text before it is split into words."""
    is_phi3 = bool(re.search("phi-?3", model_name, re.IGNORECASE))  # no metadata key holds `rstrip`
    return [
        AddedToken(
            tokens[index],
            normalized=False,
            special=types[index] != _USER_DEFINED,
            rstrip=is_phi3 and tokens[index] not in _PHI3_KEEPS_SPACE,
        )
        for index in np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED)))
    ]


def _pre_tokenizer(settings: ConfigReader) -> PreTokenizer:
    if settings.get("pre", str, ""):
        return PRE_TOKENIZERS[settings.choice("pre", sorted(PRE_TOKENIZERS))]
    warnings.warn(
        f"the file names no pre-tokenizer in {_PREFIX}pre, so llama.cpp's default is used, which may split "
        "text differently from the model's training and make its output worse: get a newer conversion",
        stacklevel=1,
    )
    return PRE_TOKENIZERS["default"]


def _per_token(settings: ConfigReader, key: str, tokens: list[str], default: int) -> Array:
    """An array from the metadata that must have one entry for each token of the vocabulary."""
    numbers = settings.get(key, np.ndarray, np.full(len(tokens), default))
    if len(numbers) != len(tokens):
        raise ShoalError(f"{_PREFIX}{key} has {len(numbers)} entries for {len(tokens)} tokens")
    return numbers


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens))))


def _merges(settings: ConfigReader) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in settings.get("merges", list)]


def _gemma4(tokens: list[str], settings: ConfigReader) -> tokenizers.Tokenizer:
    """Build Gemma 4's tokenizer: BPE over the characters of whole lines, with SentencePiece's spellings."""
    inner = tokenizers.Tokenizer(models.BPE(_numbered(tokens), _merges(settings), byte_fallback=True))
    inner.normalizer, inner.decoder = normalizers.Replace(" ", SPACE), decoders.Replace(SPACE, " ")
    inner.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    return inner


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
