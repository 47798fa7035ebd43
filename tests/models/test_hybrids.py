"""What is particular to the families with recurrent layers: their published files, and their state."""

import json

import llama_cpp_converter
import numpy as np
import pytest
import safetensors.torch
import tiny_language_models as tiny
from family_variants import VARIANTS

import shoal as sh
from shoal import llm
from shoal.models import registry

IDS = tiny.token_ids(9)
pytestmark = pytest.mark.filterwarnings("error:the model's configuration has unknown keys")

LFM2_350M = json.loads("""{
    "model_type": "lfm2", "block_auto_adjust_ff_dim": true, "block_dim": 1024, "block_ff_dim": 6656,
    "block_ffn_dim_multiplier": 1.0, "block_mlp_init_scale": 1.0, "block_multiple_of": 256,
    "block_norm_eps": 1e-05, "block_out_init_scale": 1.0, "block_use_swiglu": true,
    "block_use_xavier_init": true, "conv_L_cache": 3, "conv_bias": false, "conv_dim": 1024,
    "conv_dim_out": 1024, "conv_use_xavier_init": true, "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "hidden_size": 1024, "max_position_embeddings": 128000, "norm_eps": 1e-05, "num_attention_heads": 16,
    "num_heads": 16, "num_hidden_layers": 16, "num_key_value_heads": 8, "rope_theta": 1000000.0,
    "tie_embedding": true, "use_pos_enc": true, "vocab_size": 65536
}""")
QWEN3_5_SMALLEST = json.loads("""{
    "model_type": "qwen3_5", "image_token_id": 248056, "vision_config": {"depth": 12}, "text_config": {
        "model_type": "qwen3_5_text", "attention_bias": false, "attn_output_gate": true,
        "full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu", "hidden_size": 1024,
        "intermediate_size": 3584, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_value_head_dim": 128,
        "max_position_embeddings": 262144, "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": false, "num_attention_heads": 8, "num_hidden_layers": 24,
        "num_key_value_heads": 2, "rms_norm_eps": 1e-06, "tie_word_embeddings": true, "vocab_size": 248320,
        "mamba_ssm_dtype": "float32", "rope_parameters": {
            "mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "default",
            "rope_theta": 10000000, "partial_rotary_factor": 0.25
        }
    }
}""")


def make(variant, **changes):
    return tiny.make_module(VARIANTS[variant][0], **VARIANTS[variant][1] | changes)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A module, and a folder that holds it as published: beside a vision tower and an MTP layer."""
    module = make("qwen3_5")
    folder = tiny.save_folder(module, tmp_path_factory.mktemp("model"))
    text = {name: x.detach() for name, x in module.named_parameters()}
    tensors = {name.replace("model.", "model.language_model."): x for name, x in text.items()}
    tensors |= {
        name.replace("model.layers.1", "mtp.layers.0"): x.clone() for name, x in text.items() if ".1." in name
    }
    tensors |= {
        name: text["model.norm.weight"].clone() for name in ("mtp.norm.weight", "model.visual.norm.weight")
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    text_config = json.loads((folder / "config.json").read_text()) | {"architectures": None}
    (folder / "config.json").write_text(
        json.dumps(config | {"text_config": text_config, "vision_config": {}})
    )
    return module, folder


def test_published_configurations_are_read_without_warnings():
    lfm2, qwen = registry.from_config(LFM2_350M), registry.from_config(QWEN3_5_SMALLEST)
    assert (lfm2.intermediate_size, sum(lfm2.recurrent_layers)) == (4608, 10)
    assert (len(qwen.rope.rope.frequencies), qwen.recurrent_layers) == (32, [True, True, True, False] * 6)


def test_value_heads_must_share_the_key_heads_evenly():
    with pytest.raises(sh.ShoalError, match="its 24 value heads cannot share 16 key heads evenly"):
        registry.from_config(QWEN3_5_SMALLEST["text_config"] | {"linear_num_value_heads": 24})


def test_a_multimodal_checkpoint_loads_its_text_model(qwen):
    tiny.assert_same_logits(llm.load(qwen[1], "reference"), qwen[0], IDS)


@pytest.mark.real_model
def test_the_mtp_layer_of_a_gguf_file_is_skipped(qwen, llama_cpp_source, tmp_path):
    with llama_cpp_converter.converter(llama_cpp_source) as convert:
        path = convert(qwen[1], tmp_path / "model.gguf")
    assert b"blk.2.nextn." in path.read_bytes()
    tiny.assert_same_logits(llm.load(path, "reference"), qwen[0], IDS)


def test_lfm2s_convolutions_may_have_biases(tmp_path):
    module = make("lfm2", conv_bias=True)
    tiny.assert_same_logits(llm.load(tiny.save_folder(module, tmp_path), "reference"), module, IDS)


def test_chat_turns_give_the_replies_of_a_fresh_model(qwen):
    def reply(model, messages):
        return "".join(model.chat(messages, max_tokens=1)), model.usage.cached_tokens

    model, first = llm.load(qwen[1], "reference"), [{"role": "user", "content": "the fox"}]
    longer, edited = (
        [*first, {"role": "assistant", "content": "a"}, *first],
        [{"role": "user", "content": "the dog"}],
    )
    for messages, continues in (first, False), (longer, True), (longer, True), (edited, False):
        text, cached_tokens = reply(model, messages)
        assert (text, cached_tokens > 0) == (reply(llm.load(qwen[1], "reference"), messages)[0], continues)


def test_generations_may_interleave(qwen):
    model, prompts = llm.load(qwen[1], "reference"), [IDS, IDS[:4], IDS[:6] + IDS[:1]]
    steps = list(zip(*(model.generate_ids(prompt, max_tokens=4, ignore_eos=True) for prompt in prompts)))
    for prompt, tokens in zip(prompts, zip(*steps)):
        logits = tiny.expected_logits(qwen[0], [*prompt, *tokens])
        np.testing.assert_array_equal(tokens, logits[len(prompt) - 1 : -1].argmax(-1))
