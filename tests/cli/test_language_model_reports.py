"""Tests of what `inspect`, `bench`, `run` and `compile` do with a language model."""

import gguf
import pytest
import tiny_language_models as tiny

from shoal.llm.model import Model


@pytest.fixture(scope="module")
def module():
    return tiny.make_module()


@pytest.fixture(scope="module")
def folder(module, tmp_path_factory):
    return tiny.save_folder(module, tmp_path_factory.mktemp("model"))


def test_inspect_describes_a_folder(shoal, module, folder):
    report = shoal(f"inspect {folder} --json")
    assert (report["family"], report["hidden_size"], report["max_context"]) == ("llama", 64, 128)
    assert report["param_elements"] == report["weight_bytes"] / 4 == module.num_parameters()
    assert report["kv_cache_bytes_per_token"] == 2 * 2 * 2 * 16 * 4  # K and V, layers, heads, head_dim, bytes
    assert report["chat_template"] == tiny.TEMPLATE
    assert report["tokenizer"] == {
        "kind": "byte-level BPE",
        "start_tokens": ["<s>"],
        "end_tokens": [tiny.END],
    }
    assert "512 B a token" in shoal(f"inspect {folder}")
    assert "token_embd.weight" in shoal(f"inspect {folder} --graph")


def test_inspect_counts_a_gguf_files_types_and_needs_no_tokenizer(shoal, module, tmp_path):
    def pack(matrix):
        return gguf.quantize(matrix, gguf.GGMLQuantizationType.Q8_0), "Q8_0"

    tiny.save_gguf(module, tmp_path / "m.gguf", pack, {"tokenizer.ggml.model": "rwkv"})
    types = shoal(f"inspect {tmp_path} --json")["weight_types"]
    elements = sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)
    assert types["Q8_0"] == {"tensors": 16, "elements": elements, "bytes": elements // 32 * 34}
    assert types["float32"]["tensors"] == 5
    assert "none: tokenizer.ggml.model is 'rwkv'" in shoal(f"inspect {tmp_path}/m.gguf")


def test_bench_times_whole_prompts_and_the_decode_steps_after_them(shoal, folder, monkeypatch):
    usages, generate = [], Model.generate_ids

    def record(model, *arguments, **options):
        yield from generate(model, *arguments, **options)
        usages.append((model.usage.prompt_tokens, model.usage.cached_tokens, model.usage.decode_steps))

    monkeypatch.setattr(Model, "generate_ids", record)
    report = shoal(f"bench {folder} --device reference --context 12 --runs 2 --json")
    assert usages[1:] == [(9, 0, 3)] * 2
    assert (report["prompt_tokens"], report["decode_steps"], report["runs"]) == (9, 3, 2)
    assert min(report["prefill_tokens_per_second"], report["decode_tokens_per_second"]) > 0
    assert "for a prompt of 5 tokens" in shoal(f"bench {folder} --device reference --prompt-tokens 5 -n 1")


def test_bench_refuses_what_does_not_fit_or_apply(shoal, folder):
    assert "do not fit the context of 128" in shoal(f"bench {folder} --prompt-tokens 128", 1)
    assert "not for language models" in shoal(f"bench {folder} --trace t.json", 2)
    assert "--prompt-tokens" in shoal("bench model.onnx -n 3", 2)


@pytest.mark.parametrize("command", ["run", "compile"])
def test_a_command_for_graphs_names_the_right_one(shoal, folder, command):
    for name in (folder, "owner/repo:Q4_K_M"):
        assert f"`shoal chat {name}` or `shoal generate {name}" in shoal(f"{command} {name}", 1)


@pytest.mark.filterwarnings("always")
def test_a_warning_is_one_plain_line(cli, module, tmp_path):
    path = tiny.save_gguf(module, tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": ""})
    (line,) = cli(["inspect", path]).err.splitlines()
    assert line.startswith("warning: the file names no pre-tokenizer")
