"""Each bad request gets a refusal that names its cause, in its API's own form."""

import copy
import json

import anthropic
import openai
import pytest
from live_server import HELLO

from shoal.serve.bodies import MAX_BODY_BYTES

CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{x}" for x in ("chat/completions", "completions", "responses", "messages")
)
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "the", "max_tokens": 1},
    RESPONSES: {"input": "the", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
}
IMAGE = {"type": "image", "source": {"type": "url", "url": "about:blank"}}


def refusal(response, status=400):
    """The message of an error, after checking its status and its form."""
    body = response.json()
    assert response.status_code == status, body
    if response.url.path.startswith(MESSAGES):
        kind = "request_too_large" if status == 413 else "invalid_request_error"
        assert (body["type"], body["error"]["type"]) == ("error", kind)
        return body["error"]["message"]
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return openai.types.ErrorObject.model_validate(body["error"]).message


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (CHAT, {"messages": None}, "missing required field `messages`"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"grammar": "start: ("}, "grammar"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"temperature": "hot"}, "temperature: Expected `float | null`, got `str`"),
        (CHAT, {"temperature": -1}, "temperature must be"),
        (CHAT, {"max_tokens": -1}, "max_tokens"),
        (CHAT, {"n": 17}, "n: Expected `int` <= 16"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"stop": ["x"] * 65}, "stop"),
        (CHAT, {"stop": "x" * 257}, "stop"),
        (CHAT, {"logit_bias": {"999": 1}}, "outside the vocabulary"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias"),
        (
            CHAT,
            {"modalities": ["text", "audio"]},
            'modalities is not supported: leave it out, or give ["text"]',
        ),
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"temprature": 0}, "temprature is not supported"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt is not supported"),
        (TEXT, {"suffix": "end"}, "suffix is not supported"),
        (TEXT, {"best_of": 3}, "best_of is not supported"),
        (TEXT, {"prompt": []}, "prompt is an empty list"),
        (TEXT, {"prompt": [[]]}, "the prompt is empty"),
        (TEXT, {"prompt": ["the", 3]}, "prompt mixes"),
        (TEXT, {"prompt": [999]}, "outside the vocabulary"),
        (TEXT, {"prompt": ["a"] * 129, "n": 2}, "258 choices, and the limit is 256"),
        (TEXT, {"prompt": ["a"] * 256, "logprobs": 20, "max_tokens": 999}, "logprobs, and the limit is"),
        (
            RESPONSES,
            {"previous_response_id": "resp_1"},
            "previous_response_id is not supported: the server stores",
        ),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"truncation": "auto"}, "truncation is not supported"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity is not supported"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}]},
            "tools[0] is not supported: it is a 'web_search' tool",
        ),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0] is not supported"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        (RESPONSES, {"input": [{"content": "hi"}]}, "input[0] is a message, which needs a role"),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "content[0] is not supported"),
        (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        (MESSAGES, {"container": "c"}, "container is not supported"),
        (MESSAGES, {"stop_sequences": [""]}, "none of them empty"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, path, change, cause):
    for stream in (False, True):
        assert cause in refusal(server.http.post(path, json=VALID[path] | change | {"stream": stream}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"messages": NaN}', "not a JSON object"),
        (b'{"temperature": 1e999}', "not a JSON object"),
        (b'{"model": "\xff"}', "not a JSON object"),
        (b'{"model": "\\ud800"}', "not a JSON object"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not a JSON object"),
        (b'{"metadata": ' + b"[" * 128 + b"]" * 128 + b"}", "limit of 128 levels"),
        (b'{"metadata": ' + b"[" * 100_000, "limit of 128 levels"),
    ],
    ids=range(9),
)
def test_a_malformed_body_is_refused(server, content, cause):
    for path in (CHAT, MESSAGES):
        assert cause in refusal(server.http.post(path, content=content))


def test_a_large_body_is_refused_whether_or_not_its_length_is_declared(server):
    assert "8 MiB" in refusal(server.http.post(MESSAGES, content=bytes(MAX_BODY_BYTES + 1)), 413)
    assert "8 MiB" in refusal(server.http.post(CHAT, content=iter([bytes(1 << 20)] * 9)), 413)
    assert "compressed" in refusal(server.http.post(CHAT, headers={"content-encoding": "zstd"}), 415)


def test_wrong_routes_and_missing_encoders_are_explained(server):
    assert refusal(server.http.post("/v1/images"), 404) == "Not Found: POST /v1/images"
    assert refusal(response := server.http.get(MESSAGES), 405) and response.headers["allow"] == "POST"
    assert "--embed" in refusal(server.http.post("/v1/embeddings", json={"input": "a"}))
    assert "--rerank" in refusal(server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}))


def test_the_clients_raise_their_own_errors(server):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.responses.create(model="any", input="a", background=True)
    assert (refused.value.param, refused.value.code) == ("background", "unsupported_parameter")
    long = {"model": "any", "messages": [{"role": "user", "content": "x " * 2000}], "max_tokens": 1}
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.chat.completions.create(**long)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: .* the context holds 1024"):
        server.anthropic.messages.create(**long)


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
RICH = {
    CHAT: {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "r"}]},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "seed": 1,
        "top_k": 1,
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"a": 1},
    },
    TEXT: {"prompt": [[5]], "logprobs": 1, "echo": True, "stop": ["a"], "temperature": 1, "top_k": 2},
    RESPONSES: {
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "s"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
    },
}


def mutations(value):
    """Copies of a JSON value, each with one of its members replaced by something of another shape."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        for replacement in (None, 10**30, [[]], {}, *mutations(value[key])):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed


@pytest.mark.parametrize("path", RICH)
def test_no_change_of_one_value_causes_a_server_error(server, path):
    limit = {key: 0 for key in VALID[path] if key.startswith("max")}
    assert server.http.post(path, json=RICH[path] | limit).status_code == 200
    for body in mutations(RICH[path]):
        assert server.http.post(path, json=body | limit).status_code in (200, 400), json.dumps(body)
