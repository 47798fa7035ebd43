"""Tests of reading mixtures of experts: the layouts of their files, their settings, and what they cost."""

import functools
import json

import llama_cpp_converter
import numpy as np
import pytest
import tiny_language_models as tiny
import torch
from family_variants import VARIANTS
from safetensors.numpy import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import shoal as sh
from shoal import llm
from shoal.formats.expert_stacking import DeferredWeight
from shoal.ir import DType
from shoal.llm import checkpoint, loading
from shoal.models import registry
from shoal.models.decoder import Decoder
from shoal.models.params import placeholder_weight
from shoal.system.immutable_arrays import is_immutable

IDS = tiny.token_ids(30)
pytestmark = pytest.mark.filterwarnings("error:the model's configuration has unknown keys")


@functools.cache
def module_of(variant):
    return tiny.make_module(VARIANTS[variant][0], **VARIANTS[variant][1])


def assert_loads(path, module):
    tiny.assert_same_logits(llm.load(path, "reference", kv_dtype="float32"), module, IDS, 2e-4)


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def expert_weights(path):
    return [x for name, x in checkpoint.read(str(path)).weights.items() if name.endswith("_exps.weight")]


@pytest.mark.parametrize("variant", ["qwen3_moe", "mixtral", "granitemoe"])
def test_stacked_experts_load_as_views_of_their_file(variant, tmp_path):
    tiny.save_folder(module_of(variant), tmp_path, save_original_format=False)
    assert_loads(tmp_path, module_of(variant))
    assert not any(isinstance(x, DeferredWeight) or x.array.flags.owndata for x in expert_weights(tmp_path))


def test_a_tensor_per_expert_is_a_view_if_they_are_evenly_spaced(tmp_path):
    module = module_of("mixtral")
    whole = expert_weights(tiny.save_folder(module, tmp_path))
    assert all(not isinstance(x, DeferredWeight) and is_immutable(x.array) for x in whole)
    tensors, shards = load_file(tmp_path / "model.safetensors"), {}
    (tmp_path / "model.safetensors").unlink()
    for shard, is_first in (("a", True), ("b", False)):
        names = [name for name in tensors if (".experts.0." in name) == is_first]
        save_file({name: tensors[name] for name in names}, tmp_path / shard)
        shards |= dict.fromkeys(names, shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert all(isinstance(x, DeferredWeight) for x in expert_weights(tmp_path))
    assert_loads(tmp_path, module)


def test_other_experts_are_stacked_at_the_first_load_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    folder = tiny.save_folder(module_of("qwen3_moe"), tmp_path / "model")
    stacked, array = [], DeferredWeight.array.fget
    monkeypatch.setattr(DeferredWeight, "array", property(lambda x: stacked.append(x.shape) or array(x)))
    loading.outline(folder)
    assert stacked == []
    for _ in range(2):
        assert_loads(folder, module_of("qwen3_moe"))
        assert len(stacked) == 6


def gguf_metadata(module, architecture, extra):
    settings = {stored: getattr(module.config, key, None) for key, stored in Decoder.gguf_keys.items()}
    return {f"{architecture}.{key}": value for key, value in (settings | extra).items() if value}


def fused(tensors, layer):
    parts = [tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight") for name in ("gate", "up")]
    tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(parts, 1)


def per_expert(tensors, layer):
    for name in ("gate", "up", "down"):
        for expert, matrix in enumerate(tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight")):
            tensors[f"blk.{layer}.ffn_{name}.{expert}.weight"] = matrix


@pytest.mark.parametrize("layout", [fused, per_expert])
def test_gguf_files_with_fused_or_separate_experts_load(layout, tmp_path):
    module = module_of("qwen3_moe")
    weights = checkpoint.read(str(tiny.save_folder(module, tmp_path))).weights
    layout(tensors := {name: x.array for name, x in weights.items()}, 1)
    path = tiny.write_gguf(
        tmp_path / "model.gguf", gguf_metadata(module, "qwen3moe", {}), tensors, "qwen3moe"
    )
    assert_loads(path, module)
    assert not any(isinstance(x, DeferredWeight) for x in expert_weights(path))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 7}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts_per_tok": 1}),
        ("qwen3_moe", {"mlp_only_layers": [1], "attention_bias": True}),
        ("mixtral", {"sliding_window": 7, "num_experts_per_tok": 4}),
        ("gpt_oss", {"swiglu_limit": 1.5, "swiglu_alpha": 1.0, "attention_bias": False}),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_settings_that_gguf_does_not_store_are_read_from_a_folder(family, settings, tmp_path):
    module = tiny.make_module(family, **VARIANTS[family][1] | settings)
    assert_loads(tiny.save_folder(module, tmp_path), module)


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss module, and a folder that holds its experts as the published checkpoints do, in MXFP4."""
    module, rng = tiny.make_module("gpt_oss", **VARIANTS["gpt_oss"][1]), np.random.default_rng(0)

    def pack(tensors):
        for name, weight in module.named_parameters():
            if name.endswith("_proj"):
                experts, columns, rows = tensors.pop(name).shape
                blocks = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
                scales = rng.integers(121, 125, blocks.shape[:-1], np.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                unpacked = convert_moe_packed_tensors(
                    *map(torch.tensor, (blocks, scales)), dtype=torch.float32
                )
                weight.data.copy_(unpacked)

    edit_tensors(folder := tiny.save_folder(module, tmp_path / "model"), pack)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    tiny.edit_json(folder / "config.json", quantization_config=quantization)
    return module, folder


def test_mxfp4_experts_stay_packed(mxfp4):
    module, folder = mxfp4
    assert_loads(folder, module)
    loaded = loading.outline(folder)[0].params["blk.0.ffn_up_exps.weight"].type
    (folder / "model.safetensors").unlink()
    assert loading.outline(folder)[0].params["blk.0.ffn_up_exps.weight"].type == loaded
    assert (loaded.dtype.name, loaded.shape) == ("uint8", (6, 32, 2 * 17))


@pytest.mark.real_model
def test_mxfp4_blocks_are_those_of_llama_cpps_converter(mxfp4, llama_cpp_source, tmp_path):
    module, folder = mxfp4
    with llama_cpp_converter.converter(llama_cpp_source) as convert:
        assert_loads(path := convert(folder, tmp_path / "model.gguf"), module)
    for ours, theirs in zip(expert_weights(folder), expert_weights(path), strict=True):
        assert ours.format == theirs.format == "MXFP4"
        assert np.array_equal(ours.array, theirs.array)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x, name: x.pop(f"{name}_scales"), "it has MXFP4 blocks, and no scales"),
        (lambda x, name: x.update({f"{name}_scales": np.zeros((6, 64), "u1")}), "a uint8 scale for each"),
    ],
)
def test_damaged_mxfp4_experts_are_refused(mxfp4, edit, message):
    edit_tensors(mxfp4[1], lambda tensors: edit(tensors, "model.layers.0.mlp.experts.down_proj"))
    with pytest.raises(sh.ShoalError, match=message):
        llm.load(mxfp4[1], "reference")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"1.w1.weight": None}, "no such tensor for expert 1"),
        ({"3.w1.weight": None}, r"has the shape \(3, 96, 64\), and its settings call for \(4, 96, 64\)"),
        ({"2.w2.weight": np.zeros((64, 96), "f2")}, "differs from .* in its shape or type"),
        ({"down_proj": np.zeros((4, 64, 96), "f")}, "twice, in different layouts"),
        ({"gate_up_proj": np.zeros(4, "f")}, "must be a matrix for each expert"),
    ],
)
def test_damaged_experts_are_refused(changes, message, tmp_path):
    def edit(tensors):
        for suffix, array in changes.items():
            tensors.pop(name := f"model.layers.0.block_sparse_moe.experts.{suffix}", None)
            tensors |= {} if array is None else {name: array}

    edit_tensors(tiny.save_folder(module_of("mixtral"), tmp_path), edit)
    with pytest.raises(sh.ShoalError, match=message):
        llm.load(tmp_path, "reference")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, .* from 1 to 4"),
        ("granitemoe", {"num_local_experts": 0}, "num_local_experts is 0"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "supports only 'mxfp4'"),
    ],
)
def test_impossible_settings_are_refused(family, changes, message):
    with pytest.raises(sh.ShoalError, match=message):
        registry.from_config(module_of(family).config.to_dict() | changes)


def test_a_token_reads_only_its_own_experts(tmp_path):
    module = module_of("granitemoe")
    sizes = {name: x.numel() * 4 for name, x in module.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    model = llm.load(tiny.save_folder(module, tmp_path), "reference")
    assert model.bytes_per_token == sum(sizes.values()) - experts + experts * 3 // 5


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"max_window_layers": 2, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("mixtral", {"router_jitter_noise": 0.01, "sliding_window": None}),
        ("granitemoe", {"activation_function": "silu", "rope_scaling": None}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 32}),
    ],
)
def test_the_config_of_an_older_transformers_gives_the_same_model(family, keys, tmp_path):
    folder = tiny.save_folder(module_of(family), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope} | keys
    if family == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))
    assert_loads(folder, module_of(family))


def test_a_gpt_oss_file_without_yarns_truncation_key_does_not_truncate():
    model = registry.from_config(module_of("gpt_oss").config.to_dict())
    settings = {
        "rope.freq_base": 100.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 32,
    }
    metadata = gguf_metadata(module_of("gpt_oss"), "gpt-oss", settings) | {"general.architecture": "gpt-oss"}
    tensors = {name: placeholder_weight(shape, DType.float32) for name, shape in model.shapes().items()}
    loaded, _ = registry.from_gguf(metadata, tensors)
    assert np.array_equal(loaded.rope.rope.frequencies, model.rope.rope.frequencies)
