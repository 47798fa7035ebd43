"""Tiny random language models for tests, saved as transformers saves them or converted to GGUF."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from testing_utils import assert_close

VOCABULARY = 288
START, END = "<s>", "<|im_end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "assistant: "
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SENTENCE_PIECE_BASE = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
CORPUS = ["the quick brown fox jumps over the lazy dog, and then the other dog's 12345 friends follow"] * 3


def token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).tolist()


def make_module(family="llama", **settings):
    """A tiny transformers model, with weights large enough for sharp attention. No norm is 1 or bias 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in module.named_parameters():
        torch.nn.init.normal_(weight, "norm" in name, 0.2)
    for name, buffer in module.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4 stores these weights as buffers
            torch.nn.init.normal_(buffer, 1, 0.2)
    return module


def expected_logits(module, ids):
    with torch.inference_mode():
        return module(torch.tensor([ids])).logits[0].numpy()


def assert_same_logits(model, module, ids, tolerance=1e-4):
    assert_close(model.logits(ids), expected_logits(module, ids), tolerance)


def make_tokenizer():
    """A tiny byte-level BPE tokenizer, with GPT-2's pre-tokenizer, that begins each text with START."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[START, END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{START} $A", special_tokens=[(START, 0)]
    )
    return tokenizer


def save_folder(module, folder, **options):
    transformers.logging.disable_progress_bar()
    module.save_pretrained(folder, **options)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": START}, "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_gguf(path, metadata, tensors, architecture="llama", **options):
    """Write a GGUF file.

    Each tensor is an array, or a pair of its raw bytes and the name of its GGML type.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_metadata(tokenizer=None, template=TEMPLATE, **changes):
    """The GGUF metadata of a byte-level tokenizer, with `changes` to the keys under `tokenizer.ggml`."""
    stored = json.loads((tokenizer or make_tokenizer()).to_str())
    vocabulary, added = stored["model"]["vocab"], {token["content"] for token in stored["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if token in added else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    return tokenizer_keys(**fields | changes) | {"tokenizer.chat_template": template}


def tokenizer_keys(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def save_gguf(module, path, pack=lambda matrix: matrix, metadata=None, **options):
    """Save a transformers model as llama.cpp's converter would, with `pack` applied to each matrix."""
    config, rope = module.config, module.config.rope_parameters
    family = "llama" if config.model_type == "mistral" else config.model_type
    head_dim = module.model.layers[0].self_attn.head_dim
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers), {}
    for original, weight in module.named_parameters():
        name, array = names.get_name(original, [".weight", ".bias"]), weight.detach().numpy()
        if family == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        tensors[name] = pack(array) if array.ndim == 2 else array
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        settings |= {f"rope.scaling.yarn_{key}": rope[key] for key in rope if key.startswith("beta")}
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = np.float32(unscaled / module.model.rotary_emb.inv_freq.numpy())
    if config.model_type == "mistral":
        settings["attention.sliding_window"] = config.sliding_window
    prefixed = {f"{family}.{key}": value for key, value in settings.items()}
    return write_gguf(path, prefixed | vocabulary_metadata() | (metadata or {}), tensors, family, **options)
