"""Tests of `llm.Model`: generation, chat, KV cache reuse, and the validation of prompts and options."""

import concurrent.futures
import gc
import itertools
import weakref

import numpy as np
import pytest
import tiny_language_models as tiny

import shoal as sh
from shoal import llm

IDS = tiny.token_ids(9)
HELLO = [{"role": "user", "content": "the quick fox"}]


def with_template(folder, template):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return llm.load(folder, "reference")


def test_text_is_the_decoding_of_the_generated_ids(model):
    tokens = list(model.generate_ids(model.encode("the lazy dog"), max_tokens=20))
    assert "".join(model.generate("the lazy dog", max_tokens=20)) == tiny.make_tokenizer().decode(tokens)
    usage = model.usage
    assert (usage.generated_tokens, usage.decode_steps, usage.finish) == (20, 19, "max_tokens")
    assert list(model.generate("the", max_tokens=0)) == []


def test_a_gguf_file_generates_the_same_text_as_safetensors(module, model, tmp_path):
    twin = llm.load(tiny.save_gguf(module, tmp_path / "m.gguf"), "reference")
    assert list(twin.chat(HELLO, max_tokens=9)) == list(model.chat(HELLO, max_tokens=9))


def test_a_stop_string_ends_the_text_ahead_of_itself(model):
    text = "".join(model.generate("the", max_tokens=30))
    stop = text[10:14]
    assert "".join(model.generate("the", max_tokens=30, stop=["never", stop])) == text[: text.index(stop)]
    assert model.usage.finish == "stop"


def test_a_seed_repeats_a_sample(model):
    samples = [list(model.generate_ids(IDS, max_tokens=12, temperature=1, seed=x)) for x in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_generation_ends_with_the_context(saved):
    model = llm.load(saved, "reference", context=12)
    assert len(list(model.generate_ids(IDS, ignore_eos=True))) == 4
    assert model.usage.finish == "context"
    with pytest.raises(sh.ShoalError, match=r"18 tokens, and the context holds 12: shorten it, or raise"):
        model.generate_ids(IDS * 2)
    with pytest.raises(sh.ShoalError, match=r"the context holds 128: shorten it$"):
        llm.load(saved, "reference", context=1000).logits(IDS * 15)


def test_generations_may_interleave_and_share_threads(model):
    prompts = [IDS, IDS[:4], tiny.token_ids(5, seed=1)]

    def start(prompt):
        return model.generate_ids(prompt, max_tokens=6, ignore_eos=True)

    alone = [tuple(start(prompt)) for prompt in prompts]
    assert list(zip(*zip(*map(start, prompts)))) == alone
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(tuple, map(start, prompts))) == alone


def test_a_chat_reuses_the_kv_cache_of_its_earlier_turns(model, saved):
    reply = "".join(model.chat(HELLO, max_tokens=5))
    first = model.usage
    for last in ("and the dog", "and then"):
        messages = [*HELLO, {"role": "assistant", "content": reply}, {"role": "user", "content": last}]
        fresh = llm.load(saved, "reference")
        assert list(model.chat(messages, max_tokens=5)) == list(fresh.chat(messages, max_tokens=5))
        assert model.usage.cached_tokens >= first.prompt_tokens - 1 > fresh.usage.cached_tokens == 0


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_only_a_gguf_file_adds_a_bos_token_that_its_template_leaves_out(module, folder, opening):
    template, ids = opening + "{{ messages[0].content }}", tiny.make_tokenizer().encode("the quick fox").ids
    path = tiny.save_gguf(module, folder / "m.gguf", metadata={"tokenizer.chat_template": template})
    for model, expected in [
        (with_template(folder, template), ids if opening else ids[1:]),
        (llm.load(path, "reference"), ids),
    ]:
        model.chat(HELLO)
        assert model.usage.prompt_tokens == len(expected)
        assert model.encode(f"{tiny.START}the quick fox") == model.encode("the quick fox") == ids


def test_a_prompt_far_past_the_context_is_refused_from_its_beginning(model):
    text = (
        "the dog " * 1_000_000 + "\udc80"
    )  # the invalid last character would raise another error if reached
    for call in (model.generate, lambda text: model.chat([{"role": "user", "content": text}])):
        with pytest.raises(sh.ShoalError, match=r"over 128 tokens, and the context holds 128: shorten it$"):
            call(text)


def test_a_long_text_of_few_tokens_is_not_refused(folder):
    absorbing = {"content": tiny.END, "lstrip": True, "special": True}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"1": absorbing})
    model = llm.load(folder, "reference")
    model.generate("the" + " " * 200_000 + tiny.END)
    assert model.usage.prompt_tokens == len(model.encode("the" + tiny.END))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_deleting_a_model_frees_it_without_the_cycle_collector(saved, device):
    gc.disable()
    try:
        model = llm.load(saved, device, quantize="Q8_0")
        list(model.chat(HELLO, max_tokens=2))
        next(model.generate("the"))
        weights = [weight.array for weight in model._checkpoint.weights.values()]
        references = [*map(weakref.ref, [model, model.program, model._checkpoint.read_tokenizer(), *weights])]
        del model, weights
        assert [each() for each in references if each() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template: use generate"),
        ("{% for %}", "template is malformed"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "template failed"),
        ("{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "memory limit"),
    ],
)
def test_a_template_that_misbehaves_is_an_error(folder, template, message):
    with pytest.raises(sh.ShoalError, match=message):
        with_template(folder, template).chat(HELLO)


def test_a_model_without_a_tokenizer_still_takes_ids(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(sh.ShoalError, match="the tokenizer is malformed"):
        llm.load(folder, "reference").generate("the")
    (folder / "tokenizer.json").unlink()
    model = llm.load(folder, "reference")
    assert len(list(itertools.islice(model.generate_ids(np.array(IDS, np.uint16)), 2))) == 2
    with pytest.raises(sh.ShoalError, match=r"no tokenizer\.json"):
        model.generate("the")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([3, -1]), "the token id -1 is outside the vocabulary of 288"),
        (lambda model: model.logits([288]), "the token id 288"),
        (lambda model: model.logits([[3]]), "one flat list"),
        (lambda model: model.logits([1.5]), "must be int64"),
        (lambda model: model.logits("the"), "expected token ids"),
        (lambda model: model.generate_ids([]), "the prompt is empty"),
        (lambda model: model.generate([3]), "expected text"),
        (lambda model: model.generate("a\udc80"), "not valid Unicode at character 1"),
        (lambda model: model.generate("a", max_new_tokens=1), "unknown option 'max_new_tokens'"),
        (lambda model: model.generate("a", max_tokens=-1), "max_tokens must be"),
        (lambda model: model.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda model: model.generate("a", top_p=1.5), "top_p must be"),
        (lambda model: model.generate("a", top_k=0.5), "top_k must be"),
        (lambda model: model.generate("a", seed=-1), "seed must be"),
        (lambda model: model.generate("a", stop=""), "none of them empty"),
        (lambda model: model.chat("hello"), "messages must be a list"),
        (lambda model: model.chat([{"role": "user"}]), "messages must be a list"),
    ],
)
def test_a_mistake_is_raised_at_the_call(model, call, message):
    with pytest.raises(sh.ShoalError, match=message):
        call(model)
