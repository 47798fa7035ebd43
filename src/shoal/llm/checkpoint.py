"""Locates a language model, and reads it from a Hugging Face folder or a GGUF file as a `ModelCheckpoint`."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoal.formats import gguf, hub
from shoal.formats.file_io import error_context, map_file
from shoal.formats.hf_checkpoint import CONFIG, INDEX, WEIGHTS, HfCheckpoint
from shoal.formats.weight_conversion import Weight
from shoal.ir import DType
from shoal.llm.tokenizer import from_gguf, from_hf
from shoal.llm.tokenizer.base import Tokenizer
from shoal.models import registry
from shoal.models.decoder import Decoder
from shoal.models.params import placeholder_weight

_REPOSITORY = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*(?:@[^/]+)?)/?", re.ASCII)


class ModelCheckpoint(NamedTuple):
    """A language model as read from its files: its configuration, weights, tokenizer and chat template.

    The tokenizer and the template are read on first use, so a model that lacks them can still compute logits.
    """

    architecture: Decoder
    weights: dict[str, Weight]
    stop_ids: set[int]
    read_tokenizer: Callable[[], Tokenizer]
    read_template: Callable[[], object]


def read(name: str, *, outline: bool = False) -> ModelCheckpoint:
    """Read the model that a path or a hub id names. A path that exists is never taken for a hub id.

    With `outline`, safetensors that are not on this machine are replaced by placeholders, and not downloaded.
    """
    if os.path.isdir(name):
        if not os.path.lexists(config := os.path.join(name, CONFIG)):
            raise ShoalError(f"the folder has no {CONFIG}. For a GGUF model, give the file itself")
        return _from_folder(HfCheckpoint(config), outline)
    if os.path.lexists(name) or name.lower().endswith(".gguf"):
        return _from_gguf(name)
    if repository := _REPOSITORY.fullmatch(name):
        return _from_folder(_repository(repository[1]), outline)
    if name.startswith(hub.SCHEME):
        return _from_folder(HfCheckpoint(f"{name.rstrip('/')}/{CONFIG}"), outline)
    raise ShoalError("there is no such file or folder, and it is not a hub id such as owner/repo")


def _repository(name: str) -> HfCheckpoint:
    try:
        return HfCheckpoint(f"{hub.SCHEME}{name}/{CONFIG}")
    except ShoalError as error:
        raise ShoalError(f"{error}. For a GGUF model, write {hub.SCHEME}{name}/FILE.gguf") from error


def _from_gguf(name: str) -> ModelCheckpoint:
    if not gguf.recognizes(map_file(hub.resolve(name))):
        raise ShoalError(f"it is not a GGUF file. For safetensors, give the folder with {CONFIG} in it")
    metadata, tensors = gguf.read_shards(name)
    return ModelCheckpoint(
        *registry.from_gguf(metadata, tensors),
        from_gguf.stop_ids(metadata),
        functools.cache(lambda: from_gguf.from_metadata(metadata)),
        lambda: metadata.get("tokenizer.chat_template"),
    )


def _from_folder(folder: HfCheckpoint, outline: bool) -> ModelCheckpoint:
    config = folder.json(CONFIG)
    with error_context(CONFIG):  # the config is checked before the weights, which may be a long download
        architecture = registry.from_config(config)
    read_tokenizer = functools.cache(lambda: from_hf.from_folder(folder, config))
    if not folder.has_local(WEIGHTS) and not folder.has_local(INDEX):
        if outline:
            is_half = str(config.get("dtype") or config.get("torch_dtype")).endswith("float16")
            dtype = DType.bfloat16 if is_half else DType.float32
            weights = {key: placeholder_weight(shape, dtype) for key, shape in architecture.shapes().items()}
            return ModelCheckpoint(architecture, weights, set(), read_tokenizer, lambda: None)
        for name in from_hf.FILES:
            folder.fetch_if_exists(
                name
            )  # fetching the tokenizer with the weights lets later loads work offline
    generation = from_hf.optional_json(folder, "generation_config.json")
    return ModelCheckpoint(
        architecture,
        registry.hf_weights(architecture, folder.weights()),
        _eos_ids(config) | _eos_ids(registry.text_config(config)) | _eos_ids(generation),
        read_tokenizer,
        functools.cache(lambda: from_hf.chat_template(folder)),
    )


def _eos_ids(config: Mapping[str, Any]) -> set[int]:
    eos = config.get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(type(each) is int for each in ids):
        raise ShoalError(f"eos_token_id must be a token id or a list of them, and it is {eos!r}")
    return set(ids)
