"""Tests against the tokenizer cases and the chat templates of real models that come with llama.cpp."""

import jinja2
import pytest
import tiny_language_models as tiny
import transformers

import shoal as sh
from shoal.formats import gguf
from shoal.llm.chat.template import render
from shoal.llm.tokenizer import from_gguf
from shoal.llm.tokenizer.detokenizer import Detokenizer

pytestmark = pytest.mark.real_model

SEPARATOR = "\n__ggml_vocab_test__\n"
REFUSED = {"ggml-vocab-bert-bge.gguf"}
TEMPLATES = [
    "*Llama-3*",
    "*istral*",
    "*Qwen*",
    "*Phi*",
    "*granite*",
    "*SmolLM*",
    "*gemma-[0-9]*",
    "*gpt-oss*",
    "LFM2*",
]
USER = {"role": "user", "content": " What's 2 < 3?\n"}
CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
CONVERSATIONS = [
    [USER],
    [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "<think>a</think>b"},
        USER,
    ],
    [{"role": "user", "content": [{"type": "text", "text": "café?"}]}],
    [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "name": "add", "content": "3"},
    ],
]


def test_every_tokenizer_case_is_right_or_its_vocabulary_is_refused(llama_cpp_source):
    inputs = sorted((llama_cpp_source / "models").glob("ggml-vocab-*.gguf.inp"))
    assert len(inputs) >= 15
    for path in (each.with_suffix("") for each in inputs):
        metadata = gguf.read_shards(str(path)).metadata
        if path.name in REFUSED:
            with pytest.raises(sh.ShoalError, match="Shoal supports only"):
                from_gguf.from_metadata(metadata)
            continue
        tokenizer = from_gguf.from_metadata(metadata)
        texts = path.with_suffix(".gguf.inp").read_bytes().decode()
        lines = path.with_suffix(".gguf.out").read_text().splitlines()
        for text, line in zip(texts.removesuffix(SEPARATOR).split(SEPARATOR), lines, strict=True):
            ids = list(map(int, line.split()))
            assert tokenizer.encode(text) == tokenizer.encode("") + ids, (path.name, text)
            assert "".join(map(Detokenizer(tokenizer, begins_text=True).feed, ids)) == text, path.name


@pytest.mark.parametrize("pattern", TEMPLATES)
def test_a_familys_chat_templates_render_as_in_transformers(llama_cpp_source, pattern):
    named, rendered = {"bos_token": tiny.START, "eos_token": tiny.END}, 0
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.make_tokenizer(), **named)
    for path in (llama_cpp_source / "models/templates").glob(f"{pattern}.jinja"):
        theirs.chat_template = template = path.read_text(encoding="utf-8")
        for messages in CONVERSATIONS:
            try:
                expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            except (jinja2.TemplateError, TypeError):
                with pytest.raises(sh.ShoalError, match="the model's chat template"):
                    render(template, messages, named)
            else:
                assert render(template, messages, named) == expected, path.name
                rendered += 1
    assert rendered
