"""Builds the messages and tools of a `Chat`, in OpenAI's chat form, for the APIs that have another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from shoal.serve.bodies import Json


def merge_turns(messages: Iterable[Json]) -> list[Json]:
    """Merge each run of messages with the same role, apart from tool results, as templates expect."""
    turns = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        content, reasoning = (
            "\n\n".join(x[key] for x in run if x.get(key)) for key in ("content", "reasoning_content")
        )
        calls = [call for message in run for call in message.get("tool_calls", ())]
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        turns.append({"role": role, "content": content} | {key: x for key, x in optional.items() if x})
    return turns


def reasoning_message(text: str) -> Json:
    return {"role": "assistant", "reasoning_content": text}


def call_message(call_id: str, name: str, arguments: str) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def result_message(call_id: str, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: x for key, x in fields.items() if x is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
