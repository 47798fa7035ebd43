"""Reading a model of the Llama family from transformers' files or from GGUF."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from shoal.errors import ShoalError
from shoal.formats.config import ConfigReader
from shoal.formats.weight_conversion import Weight
from shoal.ir.dtypes import FLOATS
from shoal.models import rope as rotary
from shoal.models.llama import EMBEDDING, OUTPUT, Llama

MAX_DEPTH = 4096
MAX_HEAD_SIZE = 4096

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
_TRANSFORMERS_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}
_HARMLESS = """
    _* *_version *_token_id *_token_ids *_dropout *_pdrop *_config_name unsloth_* output_* return_dict*
    architectures auto_map chunk_size_feed_forward dtype torch_dtype finetuning_task gradient_checkpointing
    id2label label2id num_labels problem_type initializer_range is_llama_config model_name name_or_path
    pretraining_tp task_specific_params tokenizer_class tokenizer_padding_side torchscript
    transformers.js_config use_bfloat16 use_cache attn_implementation use_flash_attention* max_length
    max_sequence_length model_max_length seq_length do_sample temperature top_k top_p num_beams
""".split()  # noqa: SIM905
"""Keys of a config that concern training, tools or sampling, and not the logits."""


def transformers_name(name: str) -> str:
    return ".".join(_TRANSFORMERS_NAMES.get(part, part) for part in name.split("."))


def from_config(config: Mapping[str, Any]) -> Llama:
    """The model that a config.json describes."""
    family = _family(config.get("model_type"), list(_TRANSFORMERS_DEFAULTS))
    settings = ConfigReader({**_TRANSFORMERS_DEFAULTS[family], **config})
    if "quantization_config" in settings:
        raise ShoalError("its kind of quantisation is not supported: load the original, or a GGUF file")
    settings.require({"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True})
    settings.require(dict.fromkeys(["rope_interleaved", "use_mrope", "is_encoder_decoder"], False))
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    depth = settings.count("num_hidden_layers", high=MAX_DEPTH)
    head_size = settings.count("head_dim", width // heads, high=MAX_HEAD_SIZE)
    biased = _QKV if family == "qwen2" else frozenset()
    for key, matrices in (("attention_bias", _ATTENTION), ("mlp_bias", _MLP)):
        if settings.get(key, bool, False) and family != "qwen2":
            biased |= matrices
    windowed, rope = _windowed_layers(settings, family, depth), rotary.from_config(settings, head_size)
    model = Llama(
        vocabulary=settings.count("vocab_size"),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        depth=depth,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        eps=settings.positive("rms_norm_eps", 1e-6),
        context=rope.context,
        frequencies=tuple(rope.frequencies.tolist()),
        rotary_gain=rope.gain,
        biased=biased,
        head_norms=family == "qwen3",
        tied=settings.get("tie_word_embeddings", bool, False),
        window=settings.count("sliding_window") if windowed else None,
        windowed_layers=windowed,
    )
    settings.refuse_others([*_HARMLESS, "model_type", *["sliding_window"] * (family != "llama")])
    return _checked(model)


def with_safetensors(model: Llama, tensors: Mapping[str, Weight]) -> tuple[Llama, dict[str, Weight]]:
    """The model and its weights. An output matrix counts wherever there is one, as in transformers."""
    model = dataclasses.replace(model, tied=model.tied and transformers_name(OUTPUT) not in tensors)
    learned = {name: each for name, each in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    return model, _weights(model, learned, transformers_name)


def from_gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Weight]) -> tuple[Llama, dict[str, Weight]]:
    family = _family(metadata.get("general.architecture"), ["llama", "qwen2", "qwen3"])
    settings, learned = ConfigReader(metadata, f"{family}."), dict(tensors)
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    depth = settings.count("block_count", high=MAX_DEPTH)
    head_size = settings.count("attention.key_length", width // heads, high=MAX_HEAD_SIZE)
    settings.require({"attention.value_length": head_size, "rope.dimension_count": head_size})
    settings.require({"attention.causal": True, "expert_count": 0, "expert_used_count": 0})
    rope = rotary.from_gguf(settings, head_size, learned.pop("rope_freqs.weight", None))
    window = settings.count("attention.sliding_window", 0, low=0) if family == "llama" else 0
    model = Llama(
        vocabulary=math.prod(tensors[EMBEDDING].shape[:1]) if EMBEDDING in tensors else 0,
        width=width,
        mlp_width=settings.count("feed_forward_length"),
        depth=depth,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        eps=settings.positive("attention.layer_norm_rms_epsilon"),
        context=rope.context,
        frequencies=tuple(rope.frequencies.tolist()),
        rotary_gain=rope.gain,
        interleaved=family == "llama",  # the converter reorders the rows of its Q and K, and not of Qwen's
        biased=frozenset(name for name in _ATTENTION | _MLP if f"blk.0.{name}.bias" in tensors),
        head_norms=family == "qwen3",
        tied=OUTPUT not in tensors,
        window=window or None,
        windowed_layers=frozenset(range(depth) if window else ()),
    )
    settings.refuse_others(
        ["vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"]
    )
    return _checked(model), _weights(model, learned, str)


def _family(name: object, supported: list[str]) -> str:
    if not isinstance(name, str) or name not in supported:
        found = (
            f"the architecture {name!r} is not supported" if name is not None else "it names no architecture"
        )
        raise ShoalError(f"{found}: use a model of the type {', '.join(supported[:-1])} or {supported[-1]}")
    return name


def _checked(model: Llama) -> Llama:
    if model.heads % model.kv_heads:
        raise ShoalError(f"its {model.heads} heads cannot share {model.kv_heads} key heads evenly")
    if model.head_size % 2:
        raise ShoalError(f"its heads have {model.head_size} features, which rotation cannot pair")
    return model


def _windowed_layers(settings: ConfigReader, family: str, depth: int) -> frozenset[int]:
    if family == "llama":
        return frozenset()
    first = 0
    if family != "mistral":
        first = settings.count("max_window_layers", 28, low=0)
    slides = settings.get("use_sliding_window", bool, False) or family == "mistral"
    slides = slides and "sliding_window" in settings
    known = ["full_attention", "sliding_attention"][: 1 + slides]
    kinds = settings.get("layer_types", list, [known[slides and layer >= first] for layer in range(depth)])
    if len(kinds) != depth or any(kind not in known for kind in kinds):
        raise ShoalError(f"layer_types must say {' or '.join(known)} for each of the {depth} layers")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")


def _weights(model: Llama, tensors: dict[str, Weight], stored_as: Callable[[str], str]) -> dict[str, Weight]:
    """Take the model's weights out of `tensors`, of which none may be left over."""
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
        raise ShoalError(f"it has a tensor {min(tensors)!r}, for which its architecture has no place")
    return weights
