"""Validates the tools of a chat, and the choice among them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoal.llm.chat.formats import NAME_PATTERN
from shoal.llm.chat.json_values import brief, member, plain

MAX_TOOLS = 512

_ANNOTATIONS = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]
    """The JSON schema of the arguments."""
    is_enforced: bool
    """Whether the grammar holds the arguments to the schema, and not only to the format's syntax."""
    field: str
    """Where the request has the schema, for error messages."""


class ToolOffer(NamedTuple):
    """The tools that the model is shown, and which calls its reply may or must have."""

    definitions: list[dict[str, Any]]
    """The tools as a chat template takes them."""
    callable: dict[str, Tool]
    is_required: bool
    is_parallel: bool


def tool_offer(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolOffer | None:
    """Validate those fields of a chat. The result is None if the reply cannot have a call."""
    if not isinstance(parallel_tool_calls, bool | None):
        raise ShoalError(f"parallel_tool_calls must be true or false, and it is {brief(parallel_tool_calls)}")
    choice = plain(tool_choice, "tool_choice")
    name = _chosen_name(choice)
    is_required = name is not None or choice == "required"
    definitions, by_name = _definitions(tools), dict[str, Tool]()
    for index, definition in enumerate(definitions):
        tool = _tool(definition, f"tools[{index}]", is_required)
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ShoalError(f"tools has two functions named {tool.name!r}")
    if name is not None and name not in by_name:
        raise ShoalError(f"tool_choice names the function {brief(name)}, which is not in tools")
    if is_required and not by_name:
        raise ShoalError("tool_choice is 'required', and there are no tools")
    if choice == "none" or not by_name:
        return None
    if name is not None:
        return ToolOffer(definitions, {name: by_name[name]}, is_required=True, is_parallel=False)
    return ToolOffer(definitions, by_name, is_required, parallel_tool_calls is not False)


def has_only(schema: object, keywords: set[str]) -> bool:
    """Whether a schema is an object with no keywords but these and annotations such as `description`."""
    return isinstance(schema, dict) and schema.keys() <= keywords | _ANNOTATIONS


def is_simple_string(schema: Any) -> bool:
    """Whether a schema takes any string, or one of a list, so that a grammar can write it without JSON."""
    if not has_only(schema, {"type", "enum"}) or schema.get("type", "string") != "string":
        return False
    if not isinstance(choices := schema.get("enum"), list):
        return "type" in schema and "enum" not in schema
    return bool(choices) and all(isinstance(each, str) for each in choices)


def _chosen_name(choice: Any) -> str | None:
    if choice in ("auto", "none", "required", None):
        return None
    if not isinstance(choice, dict) or choice.get("type") != "function":
        raise ShoalError(
            """tool_choice must be "auto", "none", "required" or {"type": "function", "function": """
            f"""{{"name": ...}}}}, and it is {brief(choice)}"""
        )
    name: str = member(member(choice, "function", dict, "tool_choice"), "name", str, "tool_choice.function")
    return name


def _definitions(tools: object) -> list[Any]:
    if not isinstance(tools, list | tuple | None):
        raise ShoalError(f"tools must be a list, and it is {brief(plain(tools, 'tools'))}")
    if tools and len(tools) > MAX_TOOLS:
        raise ShoalError(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}")
    return list(plain(tools or [], "tools"))


def _tool(definition: Any, field: str, is_required: bool) -> Tool:
    """Validate one tool, and remove its null members, which templates would print."""
    if (kind := member(definition, "type", str, field, "function")) != "function":
        raise ShoalError(f"{field}.type is {brief(kind)}, and only 'function' is supported")
    function = member(definition, "function", dict, field)
    definition["function"] = {key: value for key, value in function.items() if value is not None}
    field += ".function"
    if not re.fullmatch(NAME_PATTERN, name := member(function, "name", str, field)):
        raise ShoalError(f"{field}.name must be 1 to 128 letters, digits or _.:/-, and it is {brief(name)}")
    member(function, "description", str, field, None)
    is_strict = member(function, "strict", bool, field, False)
    parameters = member(function, "parameters", dict, field, None) or {"properties": {}}
    field += ".parameters"
    member(parameters, "properties", dict, field, None)
    if (kind := parameters.get("type", "object")) != "object":
        raise ShoalError(f"{field}.type must be 'object', and it is {brief(kind)}")
    return Tool(name, parameters | {"type": "object"}, is_required or is_strict, field)
