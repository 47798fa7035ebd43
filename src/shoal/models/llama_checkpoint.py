"""Reads the configuration and weights of a Llama-family model from a Hugging Face checkpoint or GGUF."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.formats.weight_conversion import Weight
from shoal.ir.dtypes import FLOATS
from shoal.models import rope
from shoal.models.llama import EMBEDDING, OUTPUT, Llama

MAX_LAYERS = 4096
MAX_HEAD_DIM = 4096

_QKV = frozenset({"attn_q", "attn_k", "attn_v"})
_ATTENTION = _QKV | {"attn_output"}
_MLP = frozenset({"ffn_gate", "ffn_up", "ffn_down"})

_TRANSFORMERS_NAMES = {
    "token_embd": "model.embed_tokens",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_TRANSFORMERS_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}
_IGNORED_KEYS = """
    _* *_version *_token_id *_token_ids *_dropout *_pdrop *_config_name unsloth_* output_* return_dict*
    architectures auto_map chunk_size_feed_forward dtype torch_dtype finetuning_task gradient_checkpointing
    id2label label2id num_labels problem_type initializer_range is_llama_config model_name name_or_path
    pretraining_tp task_specific_params tokenizer_class tokenizer_padding_side torchscript
    transformers.js_config use_bfloat16 use_cache attn_implementation use_flash_attention* max_length
    max_sequence_length model_max_length seq_length do_sample temperature top_k top_p num_beams
""".split()  # noqa: SIM905
"""Patterns for the keys of config.json that concern training, tools or sampling, and so leave the logits
alone."""


def transformers_name(name: str) -> str:
    """The name that transformers gives to the weight with this GGUF name."""
    return ".".join(_TRANSFORMERS_NAMES.get(part, part) for part in name.split("."))


def from_config(config: Mapping[str, Any]) -> Llama:
    """The model that a config.json describes. A setting that Shoal does not implement is an error."""
    family = _family(config.get("model_type"), list(_TRANSFORMERS_DEFAULTS))
    settings = ConfigReader({**_TRANSFORMERS_DEFAULTS[family], **config})
    if "quantization_config" in settings:
        raise ShoalError("its kind of quantisation is not supported: load the original, or a GGUF file")
    settings.require({"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True})
    settings.require(dict.fromkeys(["rope_interleaved", "use_mrope", "is_encoder_decoder"], False))
    hidden_size, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    num_layers = settings.count("num_hidden_layers", high=MAX_LAYERS)
    head_dim = settings.count("head_dim", hidden_size // heads, high=MAX_HEAD_DIM)
    biased = _QKV if family == "qwen2" else frozenset()
    for key, matrices in (("attention_bias", _ATTENTION), ("mlp_bias", _MLP)):
        if settings.get(key, bool, False) and family != "qwen2":
            biased |= matrices
    windowed = _windowed_layers(settings, family, num_layers)
    model = Llama(
        vocabulary=settings.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.count("intermediate_size"),
        num_layers=num_layers,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        eps=settings.positive("rms_norm_eps", 1e-6),
        **rope.from_config(settings, head_dim)._asdict(),
        biased=biased,
        qk_norm=family == "qwen3",
        tied=settings.get("tie_word_embeddings", bool, False),
        window=settings.count("sliding_window") if windowed else None,
        windowed_layers=windowed,
    )
    settings.reject_unknown_keys([*_IGNORED_KEYS, "model_type", *["sliding_window"] * (family != "llama")])
    return model


def with_safetensors(model: Llama, tensors: Mapping[str, Weight]) -> tuple[Llama, dict[str, Weight]]:
    """Match a model to its safetensors, and return it with its weights under their GGUF names.

    As in transformers, an `lm_head` in the file is used even if the config says that the embeddings are tied.
    """
    model = dataclasses.replace(model, tied=model.tied and transformers_name(OUTPUT) not in tensors)
    learned = {name: each for name, each in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    return model, _take_weights(model, learned, transformers_name)


def from_gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Weight]) -> tuple[Llama, dict[str, Weight]]:
    """The model that a GGUF file's metadata describes, and its weights."""
    family = _family(metadata.get("general.architecture"), ["llama", "qwen2", "qwen3"])
    settings, learned = ConfigReader(metadata, f"{family}."), dict(tensors)
    hidden_size, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    num_layers = settings.count("block_count", high=MAX_LAYERS)
    head_dim = settings.count("attention.key_length", hidden_size // heads, high=MAX_HEAD_DIM)
    settings.require({"attention.value_length": head_dim, "rope.dimension_count": head_dim})
    settings.require({"attention.causal": True, "expert_count": 0, "expert_used_count": 0})
    window = settings.count("attention.sliding_window", 0, low=0) if family == "llama" else 0
    model = Llama(
        vocabulary=math.prod(tensors[EMBEDDING].shape[:1]) if EMBEDDING in tensors else 0,
        hidden_size=hidden_size,
        intermediate_size=settings.count("feed_forward_length"),
        num_layers=num_layers,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        eps=settings.positive("attention.layer_norm_rms_epsilon"),
        **rope.from_gguf(settings, head_dim, learned.pop("rope_freqs.weight", None))._asdict(),
        interleaved=family == "llama",  # llama.cpp's converter permutes Llama's Q and K rows, but not Qwen's
        biased=frozenset(name for name in _ATTENTION | _MLP if f"blk.0.{name}.bias" in tensors),
        qk_norm=family == "qwen3",
        tied=OUTPUT not in tensors,
        window=window or None,
        windowed_layers=frozenset(range(num_layers) if window else ()),
    )
    settings.reject_unknown_keys(
        ["vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"]
    )
    return model, _take_weights(model, learned, str)


def _family(name: object, supported: list[str]) -> str:
    if not isinstance(name, str) or name not in supported:
        cause = "it names no architecture" if name is None else f"the architecture {name!r} is not supported"
        raise ShoalError(f"{cause}: use a model of the type {', '.join(supported[:-1])} or {supported[-1]}")
    return name


def _windowed_layers(settings: ConfigReader, family: str, num_layers: int) -> frozenset[int]:
    """The indices of the layers that use sliding-window attention, by the rules of transformers' configs."""
    if family == "llama":
        return frozenset()
    first = 0 if family == "mistral" else settings.count("max_window_layers", 28, low=0)
    slides = settings.get("use_sliding_window", bool, False) or family == "mistral"
    slides = slides and "sliding_window" in settings
    known = ["full_attention", "sliding_attention"][: 1 + slides]
    layer_types = settings.get("layer_types", list, [known[slides and n >= first] for n in range(num_layers)])
    if len(layer_types) != num_layers or any(kind not in known for kind in layer_types):
        raise ShoalError(f"layer_types must say {' or '.join(known)} for each of the {num_layers} layers")
    return frozenset(layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention")


def _take_weights(
    model: Llama, tensors: dict[str, Weight], stored_as: Callable[[str], str]
) -> dict[str, Weight]:
    """Remove the model's weights from `tensors` and check them. A missing or extra tensor is an error."""
    weights = {}
    for name, shape in model.shapes():
        stored = stored_as(name)
        if stored not in tensors:
            reason = ", and tie_word_embeddings is false" if name == OUTPUT else ""
            raise ShoalError(f"it has no tensor {stored!r}{reason}: the weights are incomplete")
        weight = weights[name] = tensors.pop(stored)
        if weight.shape != shape:
            raise ShoalError(f"{stored!r} has the shape {weight.shape}, and its settings call for {shape}")
        if not weight.format and weight.array.dtype.name not in FLOATS:
            raise ShoalError(f"{stored!r} must hold floats, and it holds {weight.array.dtype}")
    if tensors:
        raise ShoalError(f"it has a tensor {min(tensors)!r}, which its architecture does not use")
    return weights
