"""Tests of writing language models as GGUF, against transformers, the `gguf` package and llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import tiny_language_models as tiny
import tokenizers
from family_variants import FIRST_VARIANTS, VARIANTS
from testing_utils import assert_close

import shoal as sh
from shoal import llm
from shoal.formats.quantization_mixes import MIX_NAMES, find_mix
from shoal.llm import checkpoint, gguf_conversion
from shoal.llm.tokenizer.base import SPACE, use_byte_level
from shoal.llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS

IDS = tiny.token_ids(40)
TEXT = "the dog's 12345 friends\n\n  follow \N{EURO SIGN}"
LLAMA_CPP_SETTINGS = {
    "gpt_oss": {"rope_parameters": VARIANTS["gpt_oss"][1]["rope_parameters"] | {"truncate": True}},
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "phi3 with longrope": {"original_max_position_embeddings": 256},
    "qwen3_5 with equal head counts": {"linear_key_head_dim": 20, "attention_bias": False},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "yarn with a factor": {
        "rope_parameters": VARIANTS["yarn"][1]["rope_parameters"] | {"attention_factor": 0.9}
    },
}
"""Changes to the variants that have settings which llama.cpp does not read, or a context below its least."""
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that gives a variant's transformers module and the folder that it is saved in."""

    def save(variant, **changes):
        module = tiny.make_module(VARIANTS[variant][0], **VARIANTS[variant][1] | changes)
        return module, tiny.save_folder(module, tmp_path_factory.mktemp("model"))

    return save


@pytest.fixture
def write(tmp_path):
    def write(source, mix="F32"):
        gguf_conversion.quantize(str(source), str(path := tmp_path / f"{mix}.gguf"), find_mix(mix), 1)
        return path

    return write


@pytest.fixture
def folder(saved, tmp_path):
    return tiny.save_folder(saved("llama")[0], tmp_path / "model")


@pytest.fixture
def llama_cpp():
    from benchmarks.llm import llama_cpp_baseline

    return llama_cpp_baseline


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def fields(path):
    return {name: (field.types, field.contents()) for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_is_written_so_that_it_reads_back(variant, saved, write):
    module, folder = saved(variant)
    tiny.assert_same_logits(llm.load(write(folder), "reference"), module, IDS, 2e-4)


@pytest.mark.real_model
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_transformers_logits(variant, saved, write, llama_cpp):
    module, folder = saved(variant, **LLAMA_CPP_SETTINGS.get(variant, {}))
    engine = llama_cpp.LlamaCpp(write(folder), 256, llama_cpp.Setting(False, "F32"))
    # llama.cpp looks GELU up in a table of float16.
    assert_close(
        engine.all_logits(IDS), tiny.expected_logits(module, IDS), 5e-2 if "gemma" in variant else 2e-3
    )


@pytest.mark.real_model
@pytest.mark.parametrize("variant", FIRST_VARIANTS)
def test_every_mix_has_the_types_that_llama_quantize_chooses(variant, saved, write, llama_cpp, tmp_path):
    sizes = {"hidden_size": 256}
    if variant == "llama":
        sizes |= {"num_hidden_layers": 17, "intermediate_size": 256, "num_key_value_heads": 1}
    source = write(saved(variant, **sizes)[1])
    for mix in MIX_NAMES[:-1] if variant == "llama" else ("Q4_K_M", "MXFP4_MOE"):
        llama_cpp.quantize(source, tmp_path / "theirs.gguf", mix)
        assert tensor_types(write(source, mix)) == tensor_types(tmp_path / "theirs.gguf"), mix


def test_a_mix_gives_more_bits_to_sensitive_tensors(saved, write):
    _, folder = saved("llama", hidden_size=256, head_dim=8)
    path = write(folder, "Q4_K_M")
    types = {name.removesuffix(".weight"): kind for name, kind in tensor_types(path).items()}
    expected = {"token_embd": "Q4_K", "output": "Q6_K", "output_norm": "F32", "blk.0.attn_v": "Q4_K"}
    expected |= {"blk.1.attn_v": "Q6_K", "blk.0.ffn_down": "Q5_0", "blk.1.ffn_down": "Q8_0"}
    assert expected.items() <= types.items()
    at_load = llm.load(folder, "reference", quantize="Q4_K_M")
    assert_close(llm.load(path, "reference").logits(IDS), at_load.logits(IDS), 1e-4)


def test_a_gguf_source_keeps_its_metadata_and_may_be_split(saved, write, tmp_path):
    module, _ = saved("llama")
    tiny.save_gguf(module, tmp_path / "m.gguf", metadata={"custom.offset": -3}, split_max_tensors=15)
    source = tmp_path / "m-00001-of-00002.gguf"
    path = write(source, "Q8_0")
    kept = {key: x for key, x in fields(source).items() if not key.startswith(("GGUF.", "split."))}
    assert kept == {key: fields(path)[key] for key in kept} and "split.count" not in fields(path)
    tiny.assert_same_logits(llm.load(path, "reference"), module, IDS, 0.1)
    with pytest.warns(UserWarning, match="in Q8_0 are quantised a second time"):
        write(path, "Q4_0")
    with pytest.raises(sh.ShoalError, match="would replace the model itself"):
        write(path, "Q8_0")


def test_the_tokenizer_template_and_stop_tokens_are_kept(folder, write):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[1, 7])
    original, copy = checkpoint.read(str(folder)), checkpoint.read(str(write(folder)))
    assert copy.read_tokenizer().encode(TEXT) == original.read_tokenizer().encode(TEXT)
    assert (copy.stop_ids, copy.read_template()) == ({1, 7}, tiny.TEMPLATE)


def test_the_pre_tokenizer_is_known_by_how_it_splits_text(folder, write):
    tokenizer, expected = (
        tiny.make_tokenizer(),
        ("smollm", "llama-bpe", "qwen2", "qwen35", "gpt-4o", "tekken"),
    )
    for name in expected:
        use_byte_level(tokenizer, PRE_TOKENIZERS[name].patterns, nfc=PRE_TOKENIZERS[name].nfc)
        tokenizer.model.ignore_merges = PRE_TOKENIZERS[name].ignore_merges
        tokenizer.save(str(folder / "tokenizer.json"))
        assert fields(write(folder))["tokenizer.ggml.pre"][1] == name
    use_byte_level(tokenizer, ["o"], nfc=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(sh.ShoalError, match="GGUF has no name for"):
        write(folder)


@pytest.mark.parametrize("prepend_scheme", ["first", "never"])
def test_sentence_piece_merges_become_scores(folder, write, prepend_scheme):
    merges = [("h", "e"), ("t", "h"), (SPACE, "t"), (f"{SPACE}t", "he"), (SPACE, SPACE)]
    pieces = [*tiny.SENTENCE_PIECE_BASE, SPACE, *"eht", *map("".join, reversed(merges))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, prepend_scheme, split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "unk_token": "<unk>"}))
    path = write(folder)
    assert checkpoint.read(str(path)).read_tokenizer().encode(TEXT) == tokenizer.encode(TEXT).ids
    assert np.bincount(fields(path)["tokenizer.ggml.token_type"][1]).tolist() == [0, 10, 1, 1, 0, 20, 256]


def test_a_model_without_a_tokenizer_takes_ids(folder, saved, write):
    (folder / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="has no tokenizer.json"):
        tiny.assert_same_logits(llm.load(write(folder), "reference"), saved("llama")[0], IDS)


def test_a_setting_that_gguf_cannot_hold_is_refused(saved, write):
    _, folder = saved("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    with pytest.raises(sh.ShoalError, match="this qwen2 model cannot be written as GGUF: GGUF has no keys"):
        write(folder)
