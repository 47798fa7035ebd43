"""Builds a tokenizer from a Hugging Face folder, to give the same ids as transformers' `AutoTokenizer`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.formats.hf_checkpoint import HfCheckpoint
from shoal.llm.tokenizer.base import SPACE, Tokenizer, library_errors, use_byte_level
from shoal.llm.tokenizer.pre_tokenizers import QWEN2_PATTERN, QWEN35_PATTERN

_Json: TypeAlias = Mapping[str, Any]

VOCABULARY = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATE = "additional_chat_templates/default.jinja"
FILES = (VOCABULARY, _CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS, _TEMPLATE)

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "Qwen3_5Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
}
"""The default special tokens of the transformers classes that rebuild their tokenizer. Those classes take
only the vocabulary and the merges from tokenizer.json."""
_CLASS_PATTERNS = {"Qwen2Tokenizer": [QWEN2_PATTERN], "Qwen3_5Tokenizer": [QWEN35_PATTERN]}
_FORCED_CLASSES = {
    **dict.fromkeys(["mistral", "mistral3", "ministral", "ministral3", "mixtral"], ""),
    **dict.fromkeys(["phi3", "granite", "granitemoe", "olmo2"], ""),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
"""The class that `AutoTokenizer` uses for a `model_type` whatever class the files declare. With "", it uses
tokenizer.json as it is."""
_FALLBACK_CLASSES = {
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
"""The class that `AutoTokenizer` uses for a `model_type` if the files declare none."""


def from_folder(folder: HfCheckpoint, model_config: _Json) -> Tokenizer:
    if not folder.fetch_if_exists(VOCABULARY):
        raise ShoalError(
            f"the model has no {VOCABULARY}, which text needs: save one with transformers' "
            "`AutoTokenizer.save_pretrained`, or pass token ids to generate_ids"
        )
    config, text = optional_json(folder, _CONFIG), folder.text(VOCABULARY)
    with error_context(VOCABULARY), library_errors():
        stored = tokenizers.Tokenizer.from_str(text)
        defaults = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
        stored.no_padding()
        stored.no_truncation()
        bos_ids = _bos_ids(stored)
    class_name = _class_name(config, model_config, stored)
    special_map = {} if "added_tokens_decoder" in config else optional_json(folder, _SPECIAL_TOKENS)
    named, unnamed = _special_tokens(defaults | _CLASS_DEFAULTS.get(class_name, {}) | config, special_map)
    spellings = {name: token.content for name, token in named.items()}
    added = _added_tokens(folder, config, stored, {token.content for token in (*named.values(), *unnamed)})
    with library_errors():
        inner = _rebuilt(stored, class_name, config) if class_name in _CLASS_DEFAULTS else stored
        _register(inner, added, list(named.values()), unnamed)
        if class_name == "Qwen2Tokenizer":  # transformers resets the flags of its special tokens
            inner.add_tokens([AddedToken(each.content, special=True) for each in (*named.values(), *unnamed)])
        inner.encode_special_tokens = config.get("split_special_tokens") is True
    return Tokenizer(inner, bos_ids, spellings, bos_in_chat=False)


def chat_template(folder: HfCheckpoint) -> object:
    """The model's chat template.

    A template file overrides the config's, and of several, `default` is used.
    """
    if folder.has_local(_NAMED_TEMPLATE):
        return folder.text(_NAMED_TEMPLATE)
    inline = optional_json(folder, _CONFIG).get("chat_template")
    if folder.has_local(_TEMPLATE) or (not inline and folder.fetch_if_exists(_TEMPLATE)):
        return folder.text(_TEMPLATE)
    if isinstance(inline, list):
        inline = {str(each.get("name")): each.get("template") for each in inline if isinstance(each, dict)}
    return inline.get("default") if isinstance(inline, dict) else inline


def optional_json(folder: HfCheckpoint, name: str) -> dict[str, Any]:
    return folder.json(name) if folder.fetch_if_exists(name) else {}


def _bos_ids(inner: tokenizers.Tokenizer) -> list[int]:
    """The ids that a tokenizer's post-processor puts before a text, such as that of the BOS token."""
    probe = inner.encode(inner.id_to_token(0) or "")
    return probe.ids[: len(list(itertools.takewhile(lambda source: source is None, probe.sequence_ids)))]


def _class_name(config: _Json, model_config: _Json, stored: tokenizers.Tokenizer) -> str:
    """The class that `AutoTokenizer` would pick, or "" if it would use tokenizer.json as it is."""
    family = str(model_config.get("model_type"))
    declared = str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or "")
    declared = declared.removesuffix("Fast")
    if not isinstance(stored.model, models.BPE):
        return ""
    if family in _FORCED_CLASSES or not declared:
        return (_FORCED_CLASSES | _FALLBACK_CLASSES).get(family, "")
    is_byte_level = "ByteLevel" in f"{stored.pre_tokenizer}{stored.decoder}"
    return "" if declared == "LlamaTokenizer" and is_byte_level else declared


def _rebuilt(stored: tokenizers.Tokenizer, class_name: str, config: _Json) -> tokenizers.Tokenizer:
    """A tokenizer with the stored vocabulary and merges, and the pre-tokenizer of a transformers class."""
    model, prefix_space = stored.model, config.get("add_prefix_space")
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.byte_fallback = class_name in ("LlamaTokenizer", "GemmaTokenizer")
    inner = tokenizers.Tokenizer(model)
    if class_name == "LlamaTokenizer":
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
        inner.decoder = decoders.Replace(SPACE, " ")
    elif class_name == "GemmaTokenizer":
        inner.model.unk_token, inner.model.fuse_unk = "<unk>", True
        inner.normalizer, inner.decoder = normalizers.Replace(" ", SPACE), decoders.Replace(SPACE, " ")
    else:
        patterns = _CLASS_PATTERNS.get(class_name, [])
        use_byte_level(inner, patterns, nfc=bool(patterns), add_prefix_space=bool(prefix_space))
    return inner


def _special_tokens(config: _Json, special_map: _Json) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The special tokens: those that a chat template can use by name, such as `bos_token`, and the others.

    special_tokens_map.json overrides tokenizer_config.json for the standard names. For any other name, it is
    the other way round.
    """
    merged = {**config, **special_map}
    named = {name: merged.get(name) for name in _STANDARD_NAMES}
    named |= _custom_names(special_map, str | dict)
    named |= {name: each for name, each in _custom_names(config, dict).items() if "__type" in each}
    custom = _custom_names(config, str)
    by_name = [x if isinstance(x := source.get(_EXTRA), dict) else {} for source in (config, special_map)]
    named |= (custom | by_name[0]) or _typed(config, "model_specific_special_tokens", dict)
    named |= by_name[1]

    listed = config.get(_EXTRA) or config.get(_ADDITIONAL, config.get(_EXTRA))
    if isinstance(special_map.get(_EXTRA), list):
        listed = [*(listed if isinstance(listed, list) else ()), *special_map[_EXTRA]]
    elif not isinstance(listed, list) or isinstance(special_map.get(_EXTRA), dict):
        listed = _typed(special_map, _ADDITIONAL, list) or (
            _typed(config, _ADDITIONAL, list) * bool(by_name[0])
        )
    return (
        {name: _token(name, each, special=True) for name, each in named.items() if each is not None},
        [_token(_EXTRA, each, special=True) for each in listed],
    )


def _custom_names(source: _Json, kind: Any) -> dict[str, Any]:
    """The special tokens with non-standard keys, such as `image_token`, whose values are of type `kind`.

    The type check leaves out flags such as `add_bos_token`.
    """
    return {
        name: value
        for name, value in source.items()
        if name.endswith("_token") and name not in _STANDARD_NAMES and isinstance(value, kind)
    }


def _added_tokens(
    folder: HfCheckpoint, config: _Json, stored: tokenizers.Tokenizer, special: set[str]
) -> list[AddedToken]:
    """The added tokens, sorted by id.

    `added_tokens_decoder` in the config overrides the other files' lists.
    """
    by_id: dict[Any, AddedToken]
    if "added_tokens_decoder" in config:
        listed = _typed(config, "added_tokens_decoder", dict)
        by_id = {key: _token("added_tokens_decoder", each, special=False) for key, each in listed.items()}
    else:
        by_id = {
            str(key): AddedToken(text, normalized=text not in special, special=text in special)
            for text, key in optional_json(folder, _ADDED_TOKENS).items()
        }
        by_id |= {str(key): token for key, token in stored.get_added_tokens_decoder().items()}
    if bad_id := next((key for key in by_id if not (key.isdecimal() and len(key) < 11)), None):
        source, text = _CONFIG if "added_tokens_decoder" in config else _ADDED_TOKENS, by_id[bad_id].content
        raise ShoalError(f"{source}: the token {text!r} has the id {bad_id!r}, which is not a whole number")
    return [by_id[key] for key in sorted(by_id, key=int)]


def _register(
    inner: tokenizers.Tokenizer, added: list[AddedToken], named: list[AddedToken], unnamed: list[AddedToken]
) -> None:
    """Add tokens to a tokenizer in transformers' order, since each new one gets the next free id."""
    known = {token.content for token in (*inner.get_added_tokens_decoder().values(), *added)}
    tokens = [*added, *(token for token in (*named, *unnamed) if token.content not in known)]
    spellings = {token.content for token in named}
    for token in tokens:
        if token.content in spellings:
            token.special = True
    inner.add_tokens(tokens)


def _token(key: str, value: object, *, special: bool) -> AddedToken:
    """Parse a token from a config, where it is either a string or an object with `content` and flags."""
    fields: dict[str, Any] = value if isinstance(value, dict) else {"content": value}
    flags = {"special": special} | {flag: fields[flag] for flag in _FLAGS if fields.get(flag) is not None}
    if not isinstance(fields.get("content"), str) or not all(type(each) is bool for each in flags.values()):
        raise ShoalError(f"the tokenizer's {key} must be text, or an object with content, not {value!r}")
    return AddedToken(fields["content"], **flags)


def _typed(source: _Json, key: str, kind: type) -> Any:
    """The dict or list under a key of a config, which is empty if the key is absent or null."""
    value = source.get(key) or kind()
    if not isinstance(value, kind):
        raise ShoalError(f"the tokenizer's {key} must be a JSON {'object' if kind is dict else 'list'}")
    return value
