"""The parts of an assistant's reply, which are text, reasoning and tool calls, as they stream."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeAlias


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    """The start of a call. Its `ToolArguments` follow it directly."""

    id: str
    name: str


class ToolArguments(NamedTuple):
    """A piece of the latest call's arguments. The pieces join to a JSON object, unless the reply is cut."""

    text: str


ReplyPart: TypeAlias = Text | Reasoning | ToolCall | ToolArguments


class ReplyParser:
    """Splits one reply into its parts as its text arrives. This base class takes all of it as `Text`."""

    special_tokens: Collection[str] = ()
    """The spellings of the special tokens that `feed` must see. The others never reach it."""

    def raw_text(self, text: str) -> str:
        """A piece that `feed` gets, as a caller who streams the unparsed reply sees it."""
        return text

    def feed(self, text: str) -> list[ReplyPart]:
        return [Text(text)] if text else []

    def finish(self) -> list[ReplyPart]:
        """The parts that were held back, now that the reply has ended."""
        return []


def assistant_message(parts: Iterable[ReplyPart]) -> dict[str, Any]:
    """A reply as a message in OpenAI's form, which can be appended to the conversation."""
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for part in parts:
        if isinstance(part, ToolCall):
            call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}}
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(part, ToolArguments):
            message["tool_calls"][-1]["function"]["arguments"] += part.text
        else:
            key = "content" if isinstance(part, Text) else "reasoning_content"
            message[key] = message.get(key, "") + part.text
    return message
