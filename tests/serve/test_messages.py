"""Anthropic's messages API, through the official client."""

from typing import Literal

import pydantic
import pytest
from live_server import HELLO, THOUGHT_AND_CALLS, WEATHER

TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]


@pytest.fixture(params=["whole", "stream"])
def create(server, request):
    """A function that gets a message, either whole or from the client's stream helper."""

    def create(**options):
        options = {"model": "claude", "messages": HELLO, "max_tokens": 300} | options
        if request.param == "whole":
            return server.anthropic.messages.create(**options)
        with server.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return create


def test_a_message_has_the_text_and_the_counts_of_the_same_chat(server, create):
    system = "You are a fox that jumps over lazy dogs."
    messages = [{"role": "system", "content": system}, *HELLO]
    chat = server.openai.chat.completions.create(model="any", messages=messages, max_tokens=8)
    message = create(system=system, max_tokens=8)
    assert [block.text for block in message.content] == [chat.choices[0].message.content]
    usage = message.usage
    assert (message.stop_reason, usage.output_tokens) == (
        "max_tokens",
        8,
    ) and usage.cache_read_input_tokens > 0
    counted = server.anthropic.messages.count_tokens(
        model="claude", system=system, messages=HELLO
    ).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == chat.usage.prompt_tokens


def test_tokens_are_counted_past_the_context(server):
    messages = [{"role": "user", "content": "z" * 5000}]
    assert (
        5000 < server.anthropic.messages.count_tokens(model="claude", messages=messages).input_tokens < 5030
    )


def test_a_reply_says_why_it_ended(server, create):
    with server.saying("one, two"):
        ended, stopped = create(), create(stop_sequences=["zz", ", "])
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("one, two", "end_turn", None)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        ", ",
    )
    with server.saying(""):
        assert [block.text for block in create().content] == [""]


def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(server, create):
    with server.saying(THOUGHT_AND_CALLS):
        message = create(tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Both.", "Let me look.", "tool_use")
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Oslo"), ("weather", "Paris")]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "timeout", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    with server.recording_chats() as chats:
        create(messages=history, tools=TOOLS, max_tokens=1)
    functions = [{"name": "weather", "arguments": f'{{"city": "{city}"}}'} for city in ("Oslo", "Paris")]
    assert chats[0].messages[1:] == [
        {
            "role": "assistant",
            "content": "Let me look.",
            "reasoning_content": "Both.",
            "tool_calls": [{"id": x.id, "type": "function", "function": y} for x, y in zip(calls, functions)],
        },
        {"role": "tool", "tool_call_id": calls[0].id, "content": "rain"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": "Error: timeout"},
        {"role": "user", "content": "Well?"},
    ]
    assert chats[0].tools == [{"type": "function", "function": WEATHER}]
    assert chats[0].template_args["enable_thinking"] is False


def test_a_call_that_is_cut_short_does_not_ask_for_the_tool(server, create):
    with server.saying(THOUGHT_AND_CALLS):
        whole = create(tools=TOOLS).usage.output_tokens
        message = create(tools=TOOLS, max_tokens=whole - 18)
    assert (message.stop_reason, message.content[-1].type, message.content[-1].input) == (
        "max_tokens",
        "tool_use",
        {},
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_tool_is_called(create, choice):
    (call,) = create(tools=TOOLS, tool_choice=choice).content
    assert call.input in ({"city": "Oslo"}, {"city": "Paris"})


def test_a_prefill_is_continued(server, create):
    message = create(messages=[*HELLO, {"role": "assistant", "content": "jumps"}], max_tokens=6)
    prompt = "user: the quick brown fox<|im_end|>assistant: jumps"
    text = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 6}).json()["choices"][0]
    assert message.content[0].text == text["text"]


def test_an_output_format_holds_the_reply(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Paris"]

    message = server.anthropic.messages.parse(
        model="claude", messages=HELLO, max_tokens=99, output_format=Place
    )
    assert isinstance(message.parsed_output, Place)


def test_a_request_like_claude_codes_is_served_with_a_stable_prompt(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {
            "type": "text",
            "text": "x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch=a5145;",
        },
        {"type": "text", "text": "You write code.", **cached},
    ]
    notes = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes"}}
    with server.recording_chats() as chats, server.saying("Done"):
        with server.anthropic.beta.messages.stream(
            model="claude-sonnet-4-5",
            max_tokens=32000,
            system=system,
            messages=[{"role": "user", "content": [notes, {"type": "text", "text": "Fix it", **cached}]}],
            tools=[TOOLS[0] | cached],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["interleaved-thinking-2025-05-14"],
        ) as stream:
            assert stream.get_final_text() == "Done"
    assert [message["content"] for message in chats[0].messages] == ["You write code.", "Notes\n\nFix it"]
    assert chats[0].template_args == {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
