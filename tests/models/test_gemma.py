"""Gemma's published layouts, and the settings that GGUF cannot hold. test_families.py has the rest."""

import json

import pytest
import tiny_language_models as tiny
import torch
import transformers
from family_variants import VARIANTS
from safetensors.numpy import load_file, save_file

import shoal as sh
from shoal import llm
from shoal.formats import gguf
from shoal.ir import DType
from shoal.llm import loading
from shoal.models import registry
from shoal.models.params import placeholder_weight
from shoal.nn.cache import step_sizes
from shoal.plan.cost.cost_model import CostModel

IDS = tiny.token_ids(40)
GEMMA3 = VARIANTS["gemma3"][1] | {"final_logit_softcapping": None}
GEMMA4 = VARIANTS["gemma4 with shared KV and per-layer embeddings"][1]
K_EQ_V = VARIANTS["gemma4 with K = V"][1] | {"hidden_size_per_layer_input": 0}
GEMMA4_26B = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
pytestmark = pytest.mark.filterwarnings("error:the model's configuration has unknown keys")


def assert_agrees(folder, module):
    tiny.assert_same_logits(llm.load(folder, "reference"), module, IDS, 2e-4)


def save_multimodal(folder, model_type, text, vision, **options):
    module = tiny.make_module(f"{model_type}_text", **text)
    config = transformers.AutoConfig.for_model(model_type, text_config=module.config, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(module.model.state_dict())
    tiny.save_folder(whole, folder, **options)
    return module


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window_pattern": 2, "query_pre_attn_scalar": 7, "attn_logit_softcapping": 1.0},
        {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True},
        {"sliding_window_pattern": 1, "hidden_activation": "gelu", "tie_word_embeddings": False},
    ],
)
def test_gemma3_settings_that_gguf_cannot_hold(settings, tmp_path):
    module = tiny.make_module("gemma3_text", **GEMMA3 | {"num_hidden_layers": 2} | settings)
    assert_agrees(tiny.save_folder(module, tmp_path), module)


@pytest.mark.parametrize(
    ("model_type", "settings", "older_keys"),
    [
        (
            "gemma3_text",
            GEMMA3 | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
            {
                "rope_parameters": None,
                "layer_types": None,
                "rope_theta": 500,
                "rope_local_base_freq": 50,
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "cache_implementation": "hybrid",
            },
        ),
        (
            "gemma4_text",
            K_EQ_V,
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_the_older_keys_of_the_published_models(model_type, settings, older_keys, tmp_path):
    module = tiny.make_module(model_type, **settings)
    tiny.edit_json(tiny.save_folder(module, tmp_path) / "config.json", **older_keys)
    assert_agrees(tmp_path, module)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "gemma4_unified"])
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    text = {"model_type": f"{model_type}_text"}
    stated = json.loads(transformers.AutoConfig.for_model(**text).to_json_string(use_diff=False))
    sparse, full = (
        registry.from_config({"model_type": model_type, "text_config": x}) for x in (text, stated)
    )
    assert repr(vars(sparse) | {"_read_values": None}) == repr(vars(full) | {"_read_values": None})


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma3_loads_its_text_model(prefix, tmp_path):
    vision, is_old = VISION | {"image_size": 32}, prefix == "language_model.model."
    module = save_multimodal(tmp_path, "gemma3", GEMMA3, vision, save_original_format=is_old)
    assert f"{prefix}norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_agrees(tmp_path, module)


def test_multimodal_gemma4_loads_without_the_unused_weights_of_its_shared_layers(tmp_path):
    vision = VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}
    module = save_multimodal(tmp_path, "gemma4", GEMMA4, vision)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("k_proj", "v_proj", "k_norm"):
        layer = f"model.language_model.layers.{{}}.self_attn.{name}.weight"
        tensors[layer.format(2)] = tensors[layer.format(0)]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_agrees(tmp_path, module)


def test_a_token_reads_one_row_of_the_packed_per_layer_table(tmp_path):
    def costs(rows):
        module = tiny.make_module("gemma4_text", **GEMMA4 | {"vocab_size_per_layer_input": rows})
        folder = tiny.save_folder(module.to(torch.bfloat16), tmp_path / str(rows))
        graph, capacity = loading.outline(folder, quantize="Q8_0")
        assert graph.params["per_layer_token_embd.weight"].type.nbytes == rows * 128 // 32 * 34
        sizes = step_sizes(**loading.typical_step(capacity))
        planned = sum(cost.nbytes for cost in CostModel(graph, sizes).graph_costs())
        return llm.load(folder, "reference").bytes_per_token, planned

    assert costs(tiny.VOCABULARY) == costs(10 * tiny.VOCABULARY)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"num_kv_shared_layers": 26}, "no KV cache to share"),
        ({"num_kv_shared_layers": 30}, "num_kv_shared_layers is 30"),
        ({"intermediate_size": [1, 2]}, "for each of 30 layers"),
        ({"per_layer_config": {"00": {"head_dim": 8}}}, "per_layer_config.00.head_dim is 8"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "cannot share 3 KV heads"),
    ],
)
def test_impossible_gemma4_settings_are_refused(settings, message):
    with pytest.raises(sh.ShoalError, match=message):
        registry.from_config({"model_type": "gemma4_text", **settings})


@pytest.mark.real_model
def test_the_metadata_of_a_published_gemma4_file(llama_cpp_source):
    metadata, _ = gguf.read_shards(str(llama_cpp_source / "models/ggml-vocab-gemma-4.gguf"))
    config = transformers.Gemma4TextConfig(**GEMMA4_26B)
    shapes = registry.from_config(config.to_dict()).shapes()
    model, _ = registry.from_gguf(metadata, {x: placeholder_weight(shapes[x], DType.float16) for x in shapes})
    assert model.shapes() == shapes
    assert model.windows == [1024 if kind == "sliding_attention" else None for kind in config.layer_types]
