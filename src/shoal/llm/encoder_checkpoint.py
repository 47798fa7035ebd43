"""Finds an ONNX text encoder in a folder or on the hub, and reads its graph, tokenizer and length limit."""

from __future__ import annotations

import itertools
import os
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from shoal import formats
from shoal.errors import ShoalError
from shoal.formats import hub
from shoal.formats.file_io import error_context
from shoal.formats.hf_checkpoint import CONFIG, HfCheckpoint
from shoal.formats.model_config import ConfigReader
from shoal.ir import Array
from shoal.llm.model_names import hub_uri
from shoal.llm.tokenizer.base import library_errors
from shoal.llm.tokenizer.from_hf import VOCABULARY, optional_json

DEFAULT_MAX_TOKENS = 512
"""The length limit of a model whose files state none."""
MAX_TOKENS = 32_768
CHARACTERS_PER_TOKEN = 32
"""Only this many characters are tokenized for each token that fits, which bounds the tokenizer's memory."""

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
_ROBERTA_LIKE = ("camembert", "mpnet", "roberta", "xlm-roberta")
"""The model types that number their positions from just after the id of the padding token."""


class Encoding(NamedTuple):
    """One row of an encoder's input, special tokens included."""

    ids: Array
    type_ids: Array


class EncoderCheckpoint:
    """The encoder that a hub id, a folder, or the path or `hf://` URI of a .onnx file names."""

    def __init__(self, name: str) -> None:
        onnx_file = _find_onnx_file(name)
        self.root = _find_root(onnx_file)
        """The path or URI of the folder with the tokenizer and the configuration."""
        self.folder = HfCheckpoint(f"{self.root}/{VOCABULARY}")
        self.config, sentence_config = self.settings(CONFIG), self.settings(_SENTENCE_CONFIG)
        is_roberta = self.config.get("model_type", str, "") in _ROBERTA_LIKE
        self.pad_id = max(self.config.count("pad_token_id", 1 if is_roberta else 0, low=-1), 0)
        self.first_position = self.pad_id + 1 if is_roberta else 0
        self.has_max_seq_length = "max_seq_length" in sentence_config
        self.tokenizer = EncoderTokenizer(
            self.folder.text(VOCABULARY),
            self._max_tokens(sentence_config),
            lowercase=sentence_config.get("do_lower_case", bool, False),
        )
        self.graph = formats.load(onnx_file)

    def settings(self, name: str) -> ConfigReader:
        """A reader for an optional JSON file, whose errors name the file."""
        prefix = f"{name}: "
        return ConfigReader({prefix + k: v for k, v in optional_json(self.folder, name).items()}, prefix)

    def _max_tokens(self, sentence_config: ConfigReader) -> int:
        """The longest input: sentence-transformers' limit or else the tokenizer's, if positions reach it."""
        tokenizer_config, limits = self.settings(_TOKENIZER_CONFIG), []
        if "max_seq_length" in sentence_config:
            limits.append(sentence_config.count("max_seq_length"))
        # transformers writes 1e30 for a tokenizer that has no limit.
        elif (stated := tokenizer_config.positive("model_max_length", 1e30)) < 1e9:
            limits.append(int(stated))
        if "max_position_embeddings" in self.config:
            limits.append(self.config.count("max_position_embeddings") - self.first_position)
        return min(MAX_TOKENS, *limits) if limits else DEFAULT_MAX_TOKENS


class EncoderTokenizer:
    """Tokenizes texts, and joins one or two of them with the model's special tokens, such as [CLS] and [SEP].

    The `tokenizers` library can truncate and join too, but it also builds every combination of the pieces
    that it cuts off a pair, and it would tokenize a query again for each document.
    """

    def __init__(self, definition: str, max_tokens: int, *, lowercase: bool) -> None:
        self.max_tokens, self._lowercase = max_tokens, lowercase
        self.max_characters = CHARACTERS_PER_TOKEN * max_tokens
        with error_context(VOCABULARY), library_errors():
            self._inner = tokenizers.Tokenizer.from_str(definition)
            self._inner.no_padding()
            self._inner.no_truncation()
            self._templates = {count: self._template(count) for count in (1, 2)}
        self.vocabulary_size: int = self._inner.get_vocab_size()
        if self.room(2) < 2:
            raise ShoalError(f"its limit of {max_tokens} tokens leaves no room for text")

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text's first `max_characters` characters, without special tokens."""
        if not isinstance(text, str):
            raise ShoalError(f"expected text, and got {type(text).__name__}")
        head = text[: self.max_characters]
        try:
            head.encode()
        except UnicodeEncodeError as error:
            raise ShoalError(f"the text is not valid Unicode at character {error.start}") from None
        with library_errors():
            encoding = self._inner.encode(head.lower() if self._lowercase else head, add_special_tokens=False)
        return list(encoding.ids)

    def room(self, texts: int) -> int:
        """The number of tokens that are left for one or two texts beside their special tokens."""
        return self.max_tokens - sum(text is None for text, _, _ in self._templates[texts])

    def join(self, *texts: Sequence[int]) -> Encoding:
        ids: list[int] = []
        type_ids: list[int] = []
        for text, special_id, type_id in self._templates[len(texts)]:
            part = [special_id] if text is None else texts[text]
            ids += part
            type_ids += [type_id] * len(part)
        return Encoding(np.array(ids, np.int32), np.array(type_ids, np.int32))

    def _template(self, count: int) -> list[tuple[int | None, int, int]]:
        """The parts of an input of `count` texts: (a text's index or None, a special token, a type id)."""
        probe = self._inner.encode("a", "a" if count == 2 else None)
        # Without a post-processor, the library does not record which text a token came from.
        texts = probe.sequence_ids if self._inner.post_processor else probe.type_ids
        parts: list[tuple[int | None, int, int]] = []
        for text, run in itertools.groupby(zip(texts, probe.ids, probe.type_ids), lambda token: token[0]):
            parts += itertools.islice(run, None if text is None else 1)  # one part stands for a whole text
        if {text for text, _, _ in parts} - {None} != set(range(count)):
            raise ShoalError("it gives no token for the text 'a'")
        return parts


def _find_onnx_file(name: str) -> str:
    if not os.path.lexists(name):
        name = hub.canonical(os.path.expanduser(name.strip()))
    if not os.path.isdir(name) and name.lower().endswith(".onnx"):
        if not _exists(name):
            raise ShoalError("there is no such file. One on the hub is named as hf://owner/repo/FILE.onnx")
        return name if name.startswith(hub.SCHEME) else _absolute(name)
    if (root := _absolute(name) if os.path.isdir(name) else hub_uri(name)) is None:
        raise ShoalError("it is not a folder, a .onnx file or a hub id such as owner/repo")
    # Through a file that the repository has, the absence of another is cached, so later loads work offline.
    anchor = f"{root}/{VOCABULARY}"
    folder = HfCheckpoint(anchor) if _exists(anchor) else None
    for file in _ONNX_FILES:
        if folder.fetch_if_exists(file) if folder else _exists(f"{root}/{file}"):
            return f"{root}/{file}"
    raise ShoalError(
        f"it has neither {' nor '.join(_ONNX_FILES)}. Name its .onnx file in full, use a repository that has "
        f"one (as those of Xenova and onnx-community do), or make a folder with one: "
        f"`optimum-cli export onnx --model MODEL FOLDER`"
    )


def _find_root(onnx_file: str) -> str:
    """The folder that has a graph's tokenizer: the graph's own, or for `onnx/`, preferably the one above."""
    folder = posixpath.dirname(onnx_file)
    parent, base = posixpath.split(folder)
    has_parent = base == "onnx" and (not folder.startswith(hub.SCHEME) or "/" in hub.parse(onnx_file).path)
    for root in [parent, folder] if has_parent else [folder]:
        if _exists(f"{root}/{VOCABULARY}"):
            return root
    raise ShoalError(f"it has no {VOCABULARY}: save one with transformers' `AutoTokenizer.save_pretrained`")


def _absolute(path: str) -> str:
    return os.path.abspath(path).replace(os.sep, "/")


def _exists(source: str) -> bool:
    """Whether there is a file at a path or a URI. A hub file is downloaded unless it is cached."""
    try:
        return os.path.lexists(hub.resolve(source))
    except hub.NoSuchFile:
        return False
