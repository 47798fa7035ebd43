"""Finds out what a chat template can render, by rendering small conversations and looking for their texts."""

from __future__ import annotations

import functools
from typing import Any

from shoal.errors import ShoalError
from shoal.llm.chat.messages import Message
from shoal.llm.chat.template import render

_FIRST, _SECOND = "probe_first", "probe_second"
_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A", "parameters": _PARAMETERS},
}


class Capabilities:
    """What one template handles. Each answer is found when it is first needed."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._takes_parts: dict[str, bool] = {}

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._render([_USER])

    @functools.cached_property
    def shows_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return _FIRST in self._render([_USER], {"type": "function", "function": {"name": _FIRST}})

    @functools.cached_property
    def shows_calls(self) -> bool:
        return _FIRST in self._render([_USER, _calls(_FIRST), _result("")])

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        return _SECOND in self._render([_USER, _calls(_FIRST, _SECOND), _result("")])

    @functools.cached_property
    def shows_results(self) -> bool:
        return _SECOND in self._render([_USER, _calls(_FIRST), _result(_SECOND)])

    @functools.cached_property
    def shows_system(self) -> bool:
        return _FIRST in self._render([{"role": "system", "content": _FIRST}, _USER])

    @functools.cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message may come after other messages."""
        return _FIRST in self._render([_USER, _ASSISTANT, {"role": "system", "content": _FIRST}, _USER])

    @property
    def has_developer_role(self) -> bool:
        return "'developer'" in self._source or '"developer"' in self._source

    def drops_role(self, role: str) -> bool:
        """Whether the template silently leaves out the messages of a role that it never mentions."""
        if role in self._source:
            return False
        text = self._render([{"role": "user", "content": _FIRST}, {"role": role, "content": _SECOND}])
        return _FIRST in text and _SECOND not in text

    def takes_parts(self, role: str) -> bool:
        """Whether the content of a role's messages may be a list of text parts."""
        role = role if role in ("system", "assistant", "tool") else "user"
        if role not in self._takes_parts:
            parts = [{"type": "text", "text": text, "probe_key": 0} for text in (_FIRST, _SECOND)]
            text = self._render(_around(role, parts))
            # A template that fails on plain text too may want parts with members of its own.
            self._takes_parts[role] = (_SECOND in text and "probe_key" not in text) or not (
                text or self._render(_around(role, _FIRST))
            )
        return self._takes_parts[role]

    def _render(self, messages: list[Message], tool: dict[str, Any] = _TOOL) -> str:
        try:
            return render(self._source, messages, {"bos_token": "", "eos_token": "", "tools": [tool]})
        except ShoalError:
            return ""


capabilities = functools.lru_cache(maxsize=16)(Capabilities)


def _calls(*values: str) -> Message:
    functions = [{"name": "probe_tool", "arguments": {"a": value}} for value in values]
    calls = [{"id": f"call0000{i}", "type": "function", "function": x} for i, x in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(content: Any) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": "call00000"}


def _around(role: str, content: Any) -> list[Message]:
    """A conversation in which a message of this role is in a natural place."""
    message = {"role": role, "content": content}
    if role == "tool":
        return [_USER, _calls(""), _result(content)]
    return {"system": [message, _USER], "assistant": [_USER, message, _USER]}.get(role, [message])
