"""Creates and caches SmolLM2's GGUF files, written by the `gguf` package and quantised by llama.cpp."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.llm import llama_cpp_baseline
from benchmarks.pretrained_models import EXPORTS
from shoal.formats import hub
from shoal.system import atomic_path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M")


def gguf_path(kind: str) -> Path:
    path = EXPORTS / f"smollm2-135m-{kind}.gguf"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            if kind == "BF16":
                _convert(scratch)
            else:
                llama_cpp_baseline.quantize(gguf_path("BF16"), scratch, kind)
    return path


def _convert(path: Path) -> None:
    """Convert SmolLM2's Hugging Face checkpoint to a BF16 GGUF file, as llama.cpp's converter would."""
    import gguf
    import ml_dtypes  # noqa: F401  (importing it registers bfloat16 with NumPy)
    from safetensors.numpy import load_file

    config, tokenizer, tokenizer_config = (
        json.loads(_fetch(f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(REPOSITORY)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for original, array in load_file(_fetch("model.safetensors")).items():
        name = str(names.get_name(original, try_suffixes=[".weight"]))
        if count := {"attn_q": heads, "attn_k": kv_heads}.get(name.split(".")[-2]):
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(name, array.astype("float32"))
        else:
            writer.add_tensor(name, array.view("uint8"), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _fetch(name: str) -> Path:
    return hub.resolve(f"{hub.SCHEME}{REPOSITORY}/{name}")
