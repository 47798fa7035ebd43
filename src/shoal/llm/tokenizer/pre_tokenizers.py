"""The pre-tokenizers of byte-level BPE vocabularies, under the names that llama.cpp gives them."""

from __future__ import annotations

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """How a byte-level BPE tokenizer splits text into words before merging. No token spans two words."""

    patterns: tuple[str, ...]
    """Each pattern splits the words that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is already in the vocabulary becomes that token without going through the
    merges."""
    add_bos: bool = False
    """Whether texts begin with the BOS token, if the file has no `add_bos_token` key."""
    nfc: bool = False
    """Whether text is first normalised to the Unicode form NFC."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CL100K = rf"{_WORDS}|{_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_O200K = rf"(?:{_CASED_WORDS}){_CONTRACTION}?|{_DIGITS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
QWEN2_PATTERN = rf"{_WORDS}|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN35_PATTERN = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK_WORDS = (
    r"\s?[\p{LC}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C88}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]]+"
)
"""Runs of the letters that have a case, less the blocks that DeepSeek's own list of letters leaves out."""
_DEEPSEEK_SCRIPTS = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_BY_ALIASES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_CL100K,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_CL100K,)),
    "glm4 glm5": PreTokenizer((_CL100K,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((QWEN2_PATTERN,), nfc=True),
    "stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": PreTokenizer((QWEN2_PATTERN,)),
    "qwen35": PreTokenizer((QWEN35_PATTERN,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_O200K,)),
    "superbpe": PreTokenizer((r"\p{N}+", r"(?=(\d{3})+(?!\d))")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_WORDS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_SCRIPTS, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_ALIASES.items() for name in names.split()}
"""The pre-tokenizer for each value of a GGUF file's `tokenizer.ggml.pre`."""
