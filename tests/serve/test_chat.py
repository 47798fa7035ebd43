"""OpenAI's chat API and list of models, through the official client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import tiny_language_models as tiny
import torch
from live_server import HELLO, THOUGHT_AND_CALLS, WEATHER
from public_api import ROOT

from shoal.sampling.sampler import SamplingParams

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]
PROMPT_IDS = tiny.make_tokenizer().encode("user: the quick brown fox<|im_end|>assistant: ").ids


def create(server, **options):
    return server.openai.chat.completions.create(
        **{"model": "any", "messages": HELLO, "max_tokens": 8} | options
    )


def texts(server, **options):
    return [choice.message.content for choice in create(server, **options).choices]


def test_a_reply_is_that_of_transformers(server, module):
    expected = module.generate(torch.tensor([PROMPT_IDS]), max_new_tokens=8)[0, len(PROMPT_IDS) :].tolist()
    reply = create(server)
    assert reply.choices[0].message.content == tiny.make_tokenizer().decode(expected)
    assert (reply.choices[0].finish_reason, reply.model) == ("length", server.generator.name)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT_IDS), 8)
    assert reply.timings["predicted_n"] == 8 and reply.timings["predicted_per_second"] > 0


def test_the_stream_helper_assembles_the_same_reply(server):
    text = 'Two lines\n\ndata: "ünïcode" 🐟'
    with server.saying(text), server.openai.chat.completions.stream(model="any", messages=HELLO) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        (choice,) = stream.get_final_completion().choices
    assert len(pieces) > 10 and "".join(pieces) == text
    assert (choice.message.content, choice.message.role, choice.finish_reason) == (text, "assistant", "stop")


def test_the_last_chunk_has_the_usage_and_a_choice_unless_a_chunk_of_usage_is_asked_for(server):
    messages = [{"role": "user", "content": "a prompt that fills several pages of the cache " * 3}]
    *earlier, last = create(server, messages=messages, stream=True, n=2)
    assert all(chunk.choices and not chunk.usage for chunk in earlier)
    assert last.choices[0].finish_reason == "length" and last.usage.completion_tokens == 16
    assert last.usage.prompt_tokens_details.cached_tokens < 16

    *earlier, last = create(server, messages=messages, stream=True, stream_options={"include_usage": True})
    assert not last.choices and not any(chunk.usage for chunk in earlier)
    assert last.timings["cache_n"] == last.usage.prompt_tokens_details.cached_tokens > 32
    assert create(server, messages=messages, extra_body={"cache_prompt": False}).timings["cache_n"] == 0


def test_choice_i_has_the_seed_plus_i_even_past_the_size_of_a_batch(server):
    choices = texts(server, n=6, seed=7, temperature=1)
    assert len(set(choices)) == 6
    assert texts(server, seed=12, temperature=1) == choices[5:]
    streamed = [""] * 6
    for chunk in create(server, n=6, seed=7, temperature=1, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == choices


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_transformers(server, module, stream):
    reply = create(server, logprobs=True, top_logprobs=3, max_tokens=4, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    ids = list(PROMPT_IDS)
    assert len(entries) == 4
    for entry in entries:
        expected = torch.tensor(tiny.expected_logits(module, ids)[-1]).log_softmax(0).topk(3)
        np.testing.assert_allclose([x.logprob for x in entry.top_logprobs], expected.values, atol=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob
        ids.append(int(expected.indices[0]))
    assert (
        bytes(x for entry in entries for x in entry.bytes).decode(errors="replace")
        == texts(server, max_tokens=4)[0]
    )


def test_stop_strings_and_limits_end_a_reply(server):
    with server.saying("one, two, three"):
        assert texts(server, stop=[", t", "zz"], max_tokens=99) == ["one"]
        assert texts(server, stop="", max_tokens=10**9) == ["one, two, three"]
        assert create(server, max_completion_tokens=2).usage.completion_tokens == 2


def test_sampling_options_reach_the_sampler(server):
    greedy, letter = texts(server), tiny.make_tokenizer().token_to_id("z")
    assert texts(server, logit_bias={str(letter): 100}) == ["z" * 8]
    assert create(server, logit_bias={"1": 100}).usage.completion_tokens == 0
    assert create(server, logit_bias={"1": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 8
    assert texts(server, temperature=5, seed=-3, extra_body={"top_k": -1}) != greedy
    for option in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0}):
        assert texts(server, temperature=5, extra_body=option) == greedy
    penalised = texts(server, extra_body={"repetition_penalty": 0.1})
    assert texts(server, extra_body={"repeat_penalty": 0.1}) == penalised != greedy


def test_a_request_overrides_the_defaults_field_by_field(start_server, server):
    other = start_server(sampling=SamplingParams(temperature=2, top_k=9, seed=1))
    assert texts(other, top_p=0.7) == texts(server, temperature=2, top_p=0.7, seed=1, extra_body={"top_k": 9})
    assert texts(other, temperature=0) == texts(server)
    (model,) = other.openai.models.list()
    assert (model.default_sampling["temperature"], model.default_sampling["top_k"]) == (2, 9)


def test_concurrent_requests_get_what_they_get_alone(server):
    def ask(index):
        return texts(server, messages=[{"role": "user", "content": f"dog {index} " * index}])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == list(map(ask, range(8)))


def test_what_real_clients_send_without_meaning_anything_is_accepted(server):
    idle = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "service_tier": "auto",
        "audio": None,
        "n": None,
    }
    idle |= {"modalities": ["text"], "mirostat": 0, "typical_p": 1.0, "tools": [], "stop": [], "seed": -1}
    reply = server.http.post(PATH, content=json.dumps({"messages": HELLO, "max_tokens": 8} | idle)).json()
    assert [reply["choices"][0]["message"]["content"]] == texts(server)


def test_the_guides_example_runs(server, capsys):
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/guides/serve.md").read_text(), re.DOTALL)
    with server.saying("Paris."):
        exec(example.replace("http://127.0.0.1:8080", server.url), {})
    assert capsys.readouterr().out == "Paris.Paris.\n"


def test_both_clients_list_the_model(server):
    name = server.generator.name
    assert [(model.id, model.context_length) for model in server.openai.models.list()] == [(name, 1024)]
    assert [model.id for model in server.anthropic.models.list()] == [name]
    assert server.openai.models.retrieve(name).id == server.anthropic.models.retrieve(name).id == name
    with pytest.raises(openai.NotFoundError, match="there is no model 'gpt'"):
        server.openai.models.retrieve("gpt")


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_have_their_own_fields(server, stream):
    request = {"model": "any", "messages": HELLO, "tools": TOOLS}
    with server.saying(THOUGHT_AND_CALLS):
        if stream:
            with server.openai.chat.completions.stream(**request) as events:
                (choice,) = events.get_final_completion().choices
        else:
            (choice,) = server.openai.chat.completions.create(**request).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.reasoning, message.content) == (
        "Both.",
        "Both.",
        "Let me look.",
    )
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Paris"}]
    assert (choice.finish_reason, calls[1].function.name) == ("tool_calls", "weather")
    assert calls[0].id != calls[1].id


def test_even_a_random_model_makes_a_required_call_whose_result_can_be_sent_back(server):
    (choice,) = create(server, tools=TOOLS, tool_choice="required", max_tokens=200).choices
    (call,) = choice.message.tool_calls
    assert choice.message.content is None and Place.model_validate_json(call.function.arguments)
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert create(server, messages=messages, tools=TOOLS, max_tokens=1).usage.completion_tokens == 1


def test_a_schema_or_a_grammar_holds_the_reply(server):
    parsed = server.openai.chat.completions.parse(model="any", messages=HELLO, response_format=Place)
    assert isinstance(parsed.choices[0].message.parsed, Place)
    assert texts(server, extra_body={"grammar": 'root ::= "yes" | "no"'}) in (["yes"], ["no"])


def test_reasoning_effort_and_kwargs_become_template_variables(server):
    with server.recording_chats() as chats:
        create(server, max_tokens=0)
        create(server, max_tokens=0, reasoning_effort="none")
        create(
            server, max_tokens=0, reasoning_effort="low", extra_body={"chat_template_kwargs": {"thinking": 0}}
        )
    assert [chat.template_args for chat in chats] == [
        None,
        {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"},
        {"enable_thinking": True, "thinking": 0, "reasoning_effort": "low"},
    ]
