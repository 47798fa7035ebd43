"""Lark rules for a call's arguments in each syntax: held to the tool's schema, or only well formed."""

from __future__ import annotations

import json
import re
from typing import Any

from shoal.llm.chat.arguments import AFTER_STRING, CONSTANTS, NUMBER_PATTERN
from shoal.llm.chat.formats import GEMMA_QUOTE, SPACE, escape
from shoal.llm.chat.tools import Tool, has_only, is_simple_string
from shoal.llm.grammar.answers import json_rule
from shoal.llm.grammar.lark import ANY_TEXT, literal, regex

_DEFINITIONS = {"$defs", "definitions"}
_MAX_NATIVE_PROPERTIES = 64

_BARE_KEY = SPACE + r"""[^ \t\r\n,:=(){}\[\]"'<][^\r\n,:=(){}\[\]"'<]*"""
_QUOTE, _AFTER = escape(GEMMA_QUOTE), escape(AFTER_STRING)
_STRINGS = r'"(?:[^"\\]|\\(?s:.))*"' + rf"|'(?:'*(?:[^'\\{_AFTER}]|\\(?s:.))|[{_AFTER}])*'+"
_SCALARS = "|".join([NUMBER_PATTERN, *CONSTANTS])
_XML_KEY = SPACE + r"<parameter=[^>\n]+>"
_SPACED_OBJECT = json.dumps({"type": "object", "x-guidance": {"whitespace_pattern": r"[ \t\r\n]{1,20}"}})


def _mark(punctuation: str) -> str:
    return regex(SPACE + escape(punctuation))


_LITERALS = [
    f"value: string | object | array | {regex(f'{SPACE}(?:{_SCALARS})')}",
    f'object: {_mark("{")} [pair ("," pair)*] {_mark("}")}',
    f'array: {_mark("[")} [value ("," value)*] {_mark("]")}',
    f'pair: (string | {regex(_BARE_KEY)}) ":" value',
    f"string: gemma_string | {regex(f'{SPACE}(?:{_STRINGS})')}",
    f"gemma_string[lazy]: {regex(SPACE + _QUOTE + ANY_TEXT + _QUOTE)}",
]
SHARED_RULES = {
    "json": [f"any_arguments: %json {_SPACED_OBJECT}"],
    "xml": [
        f"any_arguments: ({regex(_XML_KEY)} raw_string)*",
        f"raw_string[lazy]: {regex(ANY_TEXT + '</parameter>')}",
    ],
    "python": [
        f'any_arguments: "(" [keyword ("," keyword)*] {_mark(")")}',
        f'keyword: {regex(_BARE_KEY)} "=" value',
        *_LITERALS,
    ],
    "gemma": ["any_arguments: object", f"raw_string[lazy]: {regex(ANY_TEXT + _QUOTE)}", *_LITERALS],
}
"""The rules that `argument_rules` refers to, by syntax."""
_BRACKETS = {"xml": ("", "", ""), "python": ("(", ", ", ")"), "gemma": ("{", ",", "}")}
_AROUND_JSON = {"xml": ("\n", ""), "python": ("(", ")")}


def argument_rules(name: str, tool: Tool, syntax: str) -> list[str]:
    """The rule `name` for a tool's arguments, and those that it needs. Comments name the tool's field."""
    if not tool.is_enforced:
        return [f"{name}: any_arguments"]
    schema = _closed(tool.parameters)
    if syntax == "json" or not _has_native_form(schema):
        before, after = map(literal, _AROUND_JSON.get(syntax, ("", "")))
        return [f"{name}: {before} {json_rule(schema, tool.field)} {after} # {tool.field}"]
    rules, items = [], []
    for index, (key, value) in enumerate(schema["properties"].items()):
        if isinstance(value, dict) and "'$ref'" in repr(value):
            value = value | {each: schema[each] for each in _DEFINITIONS & schema.keys()}
        rules.append(f"{name}_{index}: {_property(key, value, syntax, tool.field)} # {tool.field}")
        items.append((f"{name}_{index}", key in schema.get("required", ())))
    before, separator, after = map(literal, _BRACKETS[syntax])
    return [f"{name}: {before} {_series(items, separator)} {after}", *rules]


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbid the arguments that a schema does not list, unless it says what to do with them."""
    required, properties = schema.get("required", []), schema.get("properties")
    if (
        has_only(schema, {"type", "properties", "required", *_DEFINITIONS})
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    ):
        return schema | {"additionalProperties": False}
    return schema


def _has_native_form(schema: dict[str, Any]) -> bool:
    """Whether a schema is only a list of independent properties. Others are written as one JSON object."""
    rest = {key: value for key, value in schema.items() if key != "additionalProperties"}
    return (
        schema.get("additionalProperties") is False
        and _closed(rest) is not rest
        and len(schema["properties"]) <= _MAX_NATIVE_PROPERTIES
        and all(re.fullmatch(r"[\w.-]+", str(key)) for key in schema["properties"])
        and not re.search(r"'\$ref': '(?!#/(\$defs|definitions)/)", repr(schema))
    )


def _property(key: str, schema: Any, syntax: str, field: str) -> str:
    if syntax == "python":
        return f"{literal(f'{key}=')} {json_rule(schema, field)}"
    start, quote, end = f"{key}:", GEMMA_QUOTE, ""
    if syntax == "xml":
        start, quote, end = f"\n<parameter={key}>\n", "", "\n</parameter>"
    if not is_simple_string(schema):
        return f"{literal(start)} {json_rule(schema, field)} {literal(end)}"
    if "enum" not in schema:
        return f"{literal(start + quote)} raw_string"
    return f"{literal(start + quote)} ({' | '.join(literal(x + quote + end) for x in schema['enum'])})"


def _series(items: list[tuple[str, bool]], separator: str) -> str:
    """Some rules in order, with separators between. Each comes with whether it is required."""
    later = [f"({separator} {rule}){'' if is_required else '?'}" for rule, is_required in items]
    options = []
    for index, (rule, is_required) in enumerate(items):
        options.append(" ".join([rule, *later[index + 1 :]]))
        if is_required:
            return f"({' | '.join(options)})"
    return f"({' | '.join(options)})?" if options else ""
