"""Validates a conversation in OpenAI's form, and copies it into the form that chat templates take."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from shoal.errors import ShoalError
from shoal.llm.chat.json_values import brief, member, plain

Message: TypeAlias = dict[str, Any]

_EXPECTED = 'messages must be a list such as [{"role": "user", "content": "Hello"}]'


def valid_messages(messages: object) -> list[Message]:
    """Copies that have no null members, and always a `content`. Every call's arguments are an object."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise ShoalError(_EXPECTED)
    copies = [_message(each, f"messages[{i}]") for i, each in enumerate(plain(list(messages), "messages"))]
    _match_results(copies)
    return copies


def text_of(content: Any) -> str:
    """A message's content as one text. A line break parts any two text parts whose words would touch."""
    if isinstance(content, str):
        return content
    if not is_parts(content):
        return json.dumps(content, ensure_ascii=False)
    pieces: list[str] = []
    for text in filter(None, (part["text"] for part in content)):
        touches = pieces and not pieces[-1][-1].isspace() and not text[0].isspace()
        pieces.append("\n" + text if touches else text)
    return "".join(pieces)


def is_parts(content: object) -> bool:
    """Whether a valid message's content is a list of text parts, and not a text or a tool's JSON result."""
    return isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content)


def _message(given: Any, field: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ShoalError(f"{_EXPECTED}, and {field} has no role")
    message = {key: value for key, value in given.items() if value is not None}
    if "function_call" in message:
        raise ShoalError(f"{field}.function_call is not supported: use tool_calls")
    for key in ("tool_call_id", "reasoning_content"):
        member(message, key, str, field, None)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # some templates take the key alone as a sign of a call
    else:
        calls = member(message | {"tool_calls": _listed(message["tool_calls"])}, "tool_calls", list, field)
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if "tool_calls" in message or "reasoning_content" in message:
        message.setdefault("content", "")
    content = message["content"] = _listed(message.get("content"))
    if not isinstance(content, str | list | dict):
        raise ShoalError(f"{_EXPECTED}, and {field}.content is {brief(content)}")
    if isinstance(content, list) and (message["role"] != "tool" or any(map(_has_type, content))):
        for index, part in enumerate(content):
            _check_part(part, f"{field}.content[{index}]")
    return message


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _has_type(item: object) -> bool:
    return isinstance(item, dict) and "type" in item


def _check_part(part: Any, field: str) -> None:
    if (kind := member(part, "type", str, field)) != "text":
        raise ShoalError(f"{field} has the type {brief(kind)}, and Shoal reads only text")
    member(part, "text", str, field)


def _call(call: Any, field: str) -> dict[str, Any]:
    member(call, "id", str, field, None)
    if "function" not in call and "name" in call:  # transformers also takes a call without its wrapper
        call = call | {"function": call}
    function = member(call, "function", dict, field)
    member(function, "name", str, field := f"{field}.function")
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = plain(json.loads(arguments), f"{field}.arguments")
        except (ValueError, RecursionError):
            raise ShoalError(f"{field}.arguments is not JSON: {brief(arguments)}") from None
    if not isinstance(arguments, dict):
        raise ShoalError(f"{field}.arguments must be a JSON object, and it is {brief(arguments)}")
    beside = {"arguments": arguments} if "name" in call else {}
    return {**call, **beside, "function": function | {"arguments": arguments}}


def _match_results(messages: list[Message]) -> None:
    """Give an id to each call that has none, and to each result without one the id of the next open call."""
    waiting: dict[str, None] = {}
    numbers = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                call["id"] = call.get("id") or f"call{next(numbers):05}"
            waiting = dict.fromkeys(call["id"] for call in message["tool_calls"])
        elif message["role"] == "tool" and waiting:
            waiting.pop(message.setdefault("tool_call_id", next(iter(waiting))), None)
