"""OpenAI's responses API, through the official client."""

import itertools
import json
from typing import Literal

import pydantic
import pytest
from live_server import HELLO, THOUGHT_AND_CALLS, WEATHER

TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture(params=["whole", "stream"])
def create(server, request):
    """A function that gets a response, either whole or from the client's stream helper."""

    def create(**options):
        options = {"model": "any", "input": HELLO[0]["content"]} | options
        if request.param == "whole":
            return server.openai.responses.create(**options)
        with server.openai.responses.stream(**options) as stream:
            return list(stream)[-1].response

    return create


def test_a_response_has_the_text_counts_and_logprobs_of_the_same_chat(server, create):
    messages, limits = [{"role": "system", "content": "Be brief."}, *HELLO], {"top_logprobs": 2}
    chat = server.openai.chat.completions.create(
        model="any", messages=messages, max_tokens=8, logprobs=True, **limits
    )
    response = create(instructions="Be brief.", max_output_tokens=8, metadata={"a": "b"}, **limits)
    assert (response.output_text, response.metadata) == (chat.choices[0].message.content, {"a": "b"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert response.usage.input_tokens_details.cached_tokens > 0
    logprobs, expected = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [entry.bytes for entry in logprobs] == [entry.bytes for entry in expected]


def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(server, create):
    with server.saying(THOUGHT_AND_CALLS):
        response = create(tools=TOOLS, reasoning={"effort": "low"})
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text, response.status) == (
        "Both.",
        "Let me look.",
        "completed",
    )
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Paris"}]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    with server.recording_chats() as chats:
        create(input=[*HELLO, *response.output, *results], tools=TOOLS, max_output_tokens=1)
    _, turn, *tool_messages = chats[0].messages
    assert (turn["reasoning_content"], turn["content"]) == ("Both.", "Let me look.")
    assert (
        [x["id"] for x in turn["tool_calls"]]
        == [x["tool_call_id"] for x in tool_messages]
        == [x.call_id for x in calls]
    )
    assert chats[0].tools == [{"type": "function", "function": WEATHER}]


def test_events_come_in_the_apis_order(server):
    with server.saying(THOUGHT_AND_CALLS):
        events = list(server.openai.responses.create(model="any", input="Go", tools=TOOLS, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(field, has_part=True):
        kinds = [f"{field}.delta", f"{field}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *kinds, "content_part.done"] if has_part else kinds),
            "output_item.done",
        ]

    items = item("reasoning_text") + item("output_text") + item("function_call_arguments", False) * 2
    kinds = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]
    assert kinds == ["created", "in_progress", *items, "completed"]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert (
        "".join(x.delta for x in events if x.type.endswith("delta") and x.item_id == done[3].id)
        == done[3].arguments
    )


def test_a_text_format_holds_the_reply(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Paris"]

    assert isinstance(
        server.openai.responses.parse(model="any", input="Go", text_format=Place).output_parsed, Place
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_chosen_function_is_called(create, choice):
    (call,) = create(tools=[{"type": "function", "name": "other"}, *TOOLS], tool_choice=choice).output
    assert call.name == "weather" and json.loads(call.arguments).keys() == {"city"}


def test_a_request_like_codexs_is_served_with_its_namespaces(server, create):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    request = {
        "instructions": "You write code.",
        "tools": [{"type": "namespace", "name": "mcp__sky__", "description": "The sky", "tools": TOOLS}],
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"x-codex-installation-id": "1"}},
    }
    history = [message("developer", "No network."), message("user", "<cwd>/</cwd>"), message("user", "Go")]
    (call,) = create(input=history, tool_choice="required", **request).output
    assert (call.namespace, call.name) == ("mcp__sky__", "weather")
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}]
    with server.recording_chats() as chats:
        create(input=history, max_output_tokens=1, **request)
    system, user, turn, _ = chats[0].messages
    assert (system["content"], user["content"]) == ("You write code.\n\nNo network.", "<cwd>/</cwd>\n\nGo")
    assert (
        turn["tool_calls"][0]["function"]["name"]
        == chats[0].tools[0]["function"]["name"]
        == "mcp__sky__weather"
    )
