"""Finding a model, and reading it from a folder or a GGUF file into one form."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import gguf, hub
from shoal.formats.files import error_context, map_file
from shoal.formats.hf_checkpoint import CONFIG, INDEX, WEIGHTS, HfCheckpoint
from shoal.formats.weight_conversion import Weight, block_sizes
from shoal.ir import DType
from shoal.llm.tokenizer import from_gguf, from_hf
from shoal.llm.tokenizer.base import Tokenizer
from shoal.models import llama_checkpoint
from shoal.models.llama import Llama

_REPOSITORY = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*(?:@[^/]+)?)/?", re.ASCII)
_GENERATION = "generation_config.json"


class ModelCheckpoint(NamedTuple):
    """What only text needs is read once, on demand, so a model that lacks it still gives logits."""

    architecture: Llama
    weights: dict[str, Weight]
    stop_ids: set[int]
    read_tokenizer: Callable[[], Tokenizer]
    read_template: Callable[[], object]


def read(name: str, *, outline: bool = False) -> ModelCheckpoint:
    """A path that exists is never taken for a hub id. An `outline` does without absent weights."""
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


def blank(shape: tuple[int, ...], dtype: DType, format: str | None = None) -> Weight:
    """A weight of so many elements that takes no memory."""
    size, nbytes = block_sizes(format) if format else (1, 1)
    zero = np.zeros((), np.uint8 if format else dtype.numpy)
    return Weight(np.broadcast_to(zero, (*shape[:-1], shape[-1] // size * nbytes)), format)


def _repository(name: str) -> HfCheckpoint:
    try:
        return HfCheckpoint(f"{hub.SCHEME}{name}/{CONFIG}")
    except ShoalError as error:
        raise ShoalError(f"{error}. For a GGUF model, write {hub.SCHEME}{name}/FILE.gguf") from error


def _from_gguf(name: str) -> ModelCheckpoint:
    if not gguf.recognizes(map_file(hub.resolve(name))):
        raise ShoalError(f"it is not a GGUF file. For safetensors, give the folder with {CONFIG} in it")
    metadata, tensors = gguf.read_parts(name)
    return ModelCheckpoint(
        *llama_checkpoint.from_gguf(metadata, tensors),
        from_gguf.stop_ids(metadata),
        functools.cache(lambda: from_gguf.from_metadata(metadata)),
        lambda: metadata.get("tokenizer.chat_template"),
    )


def _from_folder(folder: HfCheckpoint, outline: bool) -> ModelCheckpoint:
    config = folder.json(CONFIG)
    with error_context(CONFIG):  # ahead of the weights, which may be a long download
        architecture = llama_checkpoint.from_config(config)
    read_tokenizer = functools.cache(lambda: from_hf.from_folder(folder, config))
    if not folder.holds(WEIGHTS) and not folder.holds(INDEX):
        if outline:
            halves = str(config.get("dtype") or config.get("torch_dtype")).endswith("float16")
            dtype = DType.bfloat16 if halves else DType.float32
            weights = {key: blank(shape, dtype) for key, shape in architecture.shapes()}
            return ModelCheckpoint(architecture, weights, set(), read_tokenizer, lambda: None)
        for name in from_hf.FILES:
            folder.offers(name)  # fetched with the weights, so that one load is enough for working offline
    generation = folder.json(_GENERATION) if folder.offers(_GENERATION) else {}
    return ModelCheckpoint(
        *llama_checkpoint.with_safetensors(architecture, folder.weights()),
        _end_ids(config) | _end_ids(generation),
        read_tokenizer,
        functools.cache(lambda: from_hf.chat_template(folder)),
    )


def _end_ids(config: Mapping[str, Any]) -> set[int]:
    given = config.get("eos_token_id")
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(each) is int for each in ids):
        raise ShoalError(f"eos_token_id must be a token id or a list of them, and it is {given!r}")
    return set(ids)
