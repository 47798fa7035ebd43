"""Tests tool calls with real models, and with the chat templates and vocabularies that llama.cpp has."""

import json

import jsonschema
import pytest
import tiny_language_models as tiny
import transformers
from chat_replies import HELLO, NAMED, Stage, function, schema_format

from shoal import llm
from shoal.formats import gguf
from shoal.llm.tokenizer import from_gguf

pytestmark = pytest.mark.real_model

RENDER_CALLS = [
    *(f"meta-llama-Llama-{each}-Instruct" for each in ("3.1-8B", "3.2-3B", "3.3-70B")),
    *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"),
    *("mistralai-Ministral-3-14B-Reasoning-2512", "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"),
    *("Qwen-QwQ-32B", "Qwen3-Coder", "Qwen3.5-4B", "ibm-granite-granite-4.0", "ibm-granite-granite-4.1"),
    *("google-gemma-4-31B-it", "LFM2.5-8B-A1B", "openai-gpt-oss-120b"),
]
OTHERS = [
    *("HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct"),
    *("microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it", "unsloth-mistral-Devstral-Small-2507"),
    *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
]
ARGUMENTS = {
    "code": 'if a < b:\n    print("it\'s 5 €")',
    "digits": "123",
    "exact": True,
    "options": {"depth": -2.5, "names": ["a", "b c"], "none": None},
    "sizes": [1, 2],
}
TYPES = {"code": "string", "digits": "string", "exact": "boolean", "options": "object", "sizes": "array"}
RUN = function("run", **{key: {"type": kind, "description": "A value"} for key, kind in TYPES.items()})
WEATHER = function("get_weather", ["city"], city={"type": "string", "description": "The city's name"})
WEATHER["function"]["description"] = "Get the current weather in a city"


@pytest.fixture
def read_template(llama_cpp_source):
    return lambda name: (llama_cpp_source / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def calls(*arguments):
    functions = [{"name": "run", "arguments": each} for each in arguments]
    made = [{"id": f"abcdefgh{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def their_text(template, messages, **options):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.make_tokenizer(), **NAMED)
    return theirs.apply_chat_template(messages, [RUN], chat_template=template, tokenize=False, **options)


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_calls_that_a_template_renders_are_allowed_and_parse_back(read_template, name):
    template = read_template(name)
    arguments = [ARGUMENTS, {}][: 1 if "Llama" in name or "gpt-oss" in name else 2]
    before = their_text(template, HELLO, add_generation_prompt=True)
    after = their_text(template, [*HELLO, calls(*arguments)])
    shared = next((i for i, (a, b) in enumerate(zip(before, after)) if a != b), len(before))
    reply = after[shared:].strip("\n")
    for end in (tiny.END, "<|eot_id|>", "<|end_of_text|>", "<|call|>", "<|tool_response>"):
        reply = reply.removesuffix(end)
    # These prompts end with reasoning markup, which the rendering of an earlier turn lacks.
    reply = {"Qwen-QwQ-32B": "<t", "google-gemma-4-31B-it": "<|"}.get(name, "") + reply
    stage = Stage(template)
    prompt = stage.prompt(tools=[RUN])
    assert stage.accepts(prompt, reply), reply
    assert stage.read(prompt, reply) == {"content": "", "calls": [("run", each) for each in arguments]}


@pytest.mark.parametrize("name", RENDER_CALLS)
def test_a_round_trip_renders_as_in_transformers(read_template, name):
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Done"}
    template, start = read_template(name), [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = their_text(template, [*start, calls(ARGUMENTS), result], add_generation_prompt=True)
    assert Stage(template).text([*start, calls(json.dumps(ARGUMENTS)), result], tools=[RUN]) == expected


@pytest.mark.parametrize("name", RENDER_CALLS + OTHERS)
def test_no_template_loses_a_tool_a_call_a_result_or_a_part(read_template, name):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    message = calls('{"code": "CALL_A"}', '{"code": "CALL_B"}') | {"content": "So", "reasoning_content": "Hm"}
    for call in message["tool_calls"]:
        call["id"] += "_too_long"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": parts(f"RESULT_{letter}")}
        for call, letter in zip(message["tool_calls"], "AB")
    ]
    messages = [{"role": "user", "content": parts("USER_A", "USER_B")}, message, *results]
    bare = {"type": "function", "function": {"name": "TOOL_A"}}
    text = Stage(read_template(name)).text(messages, tools=[RUN, bare])
    for expected in ("TOOL_A", "USER_A", "USER_B", "CALL_A", "CALL_B", "RESULT_A", "RESULT_B"):
        assert expected in text
    assert "'text'" not in text and '"text"' not in text


@pytest.mark.parametrize(
    ("vocabulary", "template"),
    [
        ("llama-bpe", "meta-llama-Llama-3.2-3B-Instruct"),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
        ("qwen35", "Qwen3.5-4B"),
        ("gemma-4", "google-gemma-4-31B-it"),
    ],
)
def test_random_tokens_of_a_real_vocabulary_are_valid(llama_cpp_source, read_template, vocabulary, template):
    metadata = gguf.read_shards(str(llama_cpp_source / f"models/ggml-vocab-{vocabulary}.gguf")).metadata
    stage = Stage(read_template(template), from_gguf.from_metadata(metadata), from_gguf.stop_ids(metadata))
    tool = function(
        "f", ["a", "b é"], **{"a": {"type": "string", "maxLength": 9}, "b é": {"enum": ["x y", 1]}}
    )
    schema = tool["function"]["parameters"] | {"additionalProperties": False}
    for seed in range(3):
        prompt = stage.prompt(response_format=schema_format(schema))
        jsonschema.validate(
            json.loads(stage.message(prompt, stage.sample(prompt, seed, 200))["content"]), schema
        )
        prompt = stage.prompt(tools=[tool], tool_choice="required")
        jsonschema.validate(stage.message(prompt, stage.sample(prompt, seed, 300))["calls"][0][1], schema)


def test_granite_calls_a_tool_and_answers_from_its_result():
    model = llm.load("ibm-granite/granite-3.1-1b-a400m-instruct", context=1024)
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    messages.append(model.chat(messages, tools=[WEATHER], max_tokens=60).message)
    (call,) = messages[-1]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    result = json.dumps({"temperature": "17 C", "sky": "foggy"})
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    answer = model.chat(messages, tools=[WEATHER], max_tokens=60).message
    assert "17" in answer["content"] and "tool_calls" not in answer


def test_smollm_whose_template_has_no_tools_makes_a_required_call():
    model = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=1024)
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    (call,) = model.chat(messages, tools=[WEATHER], tool_choice="required", max_tokens=80).message[
        "tool_calls"
    ]
    assert "Paris" in json.loads(call["function"]["arguments"])["city"]
