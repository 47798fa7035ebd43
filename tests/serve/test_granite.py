"""The real Granite calls a tool of its own accord, and uses the result, through each API."""

import json

import pytest
from live_server import live_server

pytestmark = pytest.mark.real_model

NAME, DESCRIPTION = "get_weather", "Get the current weather in a city"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
QUESTION = [{"role": "user", "content": "What is the weather in Paris right now?"}]
RESULT = '{"temperature_celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def granite():
    with live_server("ibm-granite/granite-3.1-1b-a400m-instruct", "cpu", context=1024) as server:
        yield server


def test_chat_completions(granite):
    request = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 48}
    message = granite.openai.chat.completions.create(messages=QUESTION, **request).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (NAME, {"city": "Paris"})
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert (
        "17"
        in granite.openai.chat.completions.create(messages=messages, **request).choices[0].message.content
    )


def test_responses(granite):
    request = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 48}
    with granite.openai.responses.stream(input=QUESTION, **request) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == (NAME, {"city": "Paris"})
    items = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "17" in granite.openai.responses.create(input=items, **request).output_text


def test_messages(granite):
    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}
    request = {"model": "any", "tools": [tool], "max_tokens": 48}
    with granite.anthropic.messages.stream(messages=QUESTION, **request) as stream:
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == (NAME, {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in granite.anthropic.messages.create(messages=messages, **request).content[0].text
