"""Finds a checkpoint's family of language model, and matches the checkpoint's tensors to its weights."""

from __future__ import annotations

import importlib
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal.errors import ShoalError
from shoal.formats.weight_conversion import Weight
from shoal.ir.dtypes import FLOATS
from shoal.models import experts, families
from shoal.models.config import Config
from shoal.models.decoder import EMBEDDING, FAMILIES, OUTPUT, Decoder

for _module in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_module.name}")

_IGNORED_KEYS = """
    _* *_version *_token_id *_token_ids *_dropout *_pdrop *_config_name unsloth_* output_* return_dict*
    architectures auto_map chunk_size_feed_forward dtype torch_dtype finetuning_task gradient_checkpointing
    id2label label2id num_labels problem_type initializer_range is_llama_config model_name name_or_path
    pretraining_tp task_specific_params tokenizer_class tokenizer_padding_side torchscript model_type
    transformers.js_config use_bfloat16 use_cache attn_implementation use_flash_attention* max_length
    max_sequence_length model_max_length seq_length do_sample temperature top_k top_p num_beams
    cache_implementation router_aux_loss_coef
""".split()  # noqa: SIM905
"""Patterns for the keys of config.json that concern training, tools or sampling, and so leave the logits
alone."""
_IGNORED_GGUF_KEYS = ["tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"]
_TEXT_MODEL_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "lm_head.": "lm_head.",
}
"""Where multimodal checkpoints keep their text model's tensors, and the prefix that those have alone."""


def text_config(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config.json that describes the language model. A multimodal model nests it."""
    if not isinstance(text := document.get("text_config"), dict):
        return document
    inherited = ("model_type", "tie_word_embeddings", "quantization_config", "eos_token_id", "dtype")
    return {key: document[key] for key in inherited if key in document} | text


def from_config(document: Mapping[str, Any]) -> Decoder:
    """The model that a config.json describes. A feature that Shoal does not implement is an error."""
    by_type = {name: family for family in FAMILIES for name in family.model_types}
    values = text_config(document)
    family = by_type[_known(values.get("model_type"), by_type)]
    config = Config({**family.defaults, **values})
    config.require({"is_causal": True, "rope_interleaved": False, "is_encoder_decoder": False})
    model = family(config)
    if config.is_unread("quantization_config"):
        raise ShoalError("its kind of quantisation is not supported: load the original, or a GGUF file")
    config.finish(_IGNORED_KEYS)
    return model


def hf_weights(model: Decoder, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """A model's weights under their GGUF names, from the tensors of a transformers checkpoint.

    As in transformers, an `lm_head` in the file is used even if the config says that the embeddings are tied.
    """
    if any("language_model." in name for name in tensors):
        tensors = {
            plain + name.removeprefix(prefix): tensor
            for prefix, plain in _TEXT_MODEL_PREFIXES.items()
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
    model.tie_word_embeddings &= model.hf_name(OUTPUT) not in tensors
    learned = {name: each for name, each in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    learned = model.from_hf(learned)
    return _take_weights(model, experts.from_hf(learned) if model.experts else learned, model.hf_name)


def from_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, Weight], *, is_permuted: bool = True
) -> tuple[Decoder, dict[str, Weight]]:
    """The model that a GGUF file's metadata describes, and its weights."""
    name = _known(metadata.get("general.architecture"), (family.gguf_architecture for family in FAMILIES))
    implied = {
        f"{name}.vocab_size": math.prod(tensors[EMBEDDING].shape[:1]) if EMBEDDING in tensors else 1,
        f"{name}.tie_word_embeddings": OUTPUT not in tensors,
    }

    def config_for(family: type[Decoder]) -> Config:
        defaults = {f"{name}.{key}": value for key, value in family.gguf_defaults.items()}
        return Config({**defaults, **metadata, **implied}, f"{name}.", family.gguf_keys, tensors)

    matching = [x for x in FAMILIES if x.gguf_architecture == name and x.matches_gguf(config_for(x))]
    family = max(matching, key=lambda family: len(family.__mro__))  # the most specific one
    config = config_for(family)
    config.is_permuted = is_permuted
    config.require({"attention.causal": True})
    model = family(config)
    if not model.experts:
        config.require({"expert_count": 0, "expert_used_count": 0})
    config.finish(_IGNORED_GGUF_KEYS)
    stored = experts.from_gguf(config.tensors) if model.experts else config.tensors
    return model, _take_weights(model, stored, str)


def _known(name: object, supported: Iterable[str]) -> str:
    *others, last = names = sorted(set(supported))
    if not isinstance(name, str) or name not in names:
        cause = "it names no architecture" if name is None else f"the architecture {name!r} is not supported"
        raise ShoalError(f"{cause}: use a model of the type {', '.join(others)} or {last}")
    return name


def _take_weights(
    model: Decoder, tensors: dict[str, Weight], stored_as: Callable[[str], str]
) -> dict[str, Weight]:
    """Remove the model's weights from `tensors` and check them. A missing or extra tensor is an error."""
    weights: dict[str, Weight] = {}

    def take(name: str, shape: tuple[int, ...]) -> Weight:
        if name in weights:
            return weights[name]
        if (stored := stored_as(name)) not in tensors:
            reason = ", and tie_word_embeddings is false" if name == OUTPUT else ""
            raise ShoalError(f"it has no tensor {stored!r}{reason}: the weights are incomplete")
        weight = weights[name] = tensors.pop(stored)
        if weight.shape != shape:
            raise ShoalError(f"{stored!r} has the shape {weight.shape}, and its settings call for {shape}")
        if not weight.format and weight.dtype.name not in FLOATS:
            raise ShoalError(f"{stored!r} must hold floats, and it holds {weight.dtype}")
        return weight

    model.visit_weights(take)
    if tensors:
        raise ShoalError(f"it has a tensor {min(tensors)!r}, which its architecture does not use")
    return weights
