"""Readers of a call's arguments, which stream each format's syntax out as the text of a JSON object."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from shoal.llm.chat.formats import GEMMA_QUOTE
from shoal.llm.chat.scanner import MarkupError, Reading, Scanner
from shoal.llm.chat.tools import Tool, is_simple_string

Emit: TypeAlias = Callable[[str], object]

NUMBER_PATTERN = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
AFTER_STRING = ",:)]}\n"
"""LFM2's template does not escape an apostrophe, so one ends a string only if one of these follows it."""

_PUNCTUATION = {"{": "{", "[": "[", "(": "{", "}": "}", "]": "]", ")": "}", ",": ", ", ":": ": ", "=": ": "}


def read_literal(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Read a JSON object, Gemma's `{key:<|"|>text<|"|>}`, or Python's `(key='text')` or `({...})`."""
    if (yield from scanner.accept("({")):
        scanner.text = "{" + scanner.text
        yield from read_literal(scanner, emit)
        yield from scanner.match(r"\s*\)")
        return
    depth = 0
    while True:
        if quote := (yield from scanner.accept('"', "'", GEMMA_QUOTE)):
            yield from _read_string(scanner, quote, emit)
        elif mark := (yield from scanner.accept(*_PUNCTUATION)):
            emit(_PUNCTUATION[mark])
            depth += (mark in "{[(") - (mark in "}])")
        else:
            word, end = yield from scanner.read_until(*",:=)]}")
            scanner.text = scanner.consumed.pop() + scanner.text
            emit(_quoted(word.strip()) if end in ":=" else _scalar(word.strip()))
        if depth == 0:
            return


def read_xml(scanner: Scanner, tool: Tool, emit: Emit) -> Reading[None]:
    """Read Qwen's `<parameter=key>value</parameter>` elements. Only the schema tells a string from JSON."""
    if (yield from scanner.looking_at("{")):
        return (yield from read_literal(scanner, emit))
    emit("{")
    separator = ""
    while (yield from scanner.accept("<parameter=")):
        key, _ = yield from scanner.read_until(">")
        emit(f"{separator}{_quoted(key)}: ")
        separator, schema = ", ", (tool.parameters.get("properties") or {}).get(key)
        if (yield from scanner.peek()) == "\n":
            scanner.take(1)
        ends, types = ("\n</parameter>", "</parameter>"), _types(schema)
        if is_simple_string(schema) or (types == {"string"} and not tool.is_enforced):
            yield from _read_raw_string(scanner, ends, emit)
        else:
            text, _ = yield from scanner.read_until(*ends)
            emit(text if tool.is_enforced else _guess_value(text, types))
    if not (yield from scanner.looking_at("</function>")):
        raise MarkupError
    emit("}")


def _read_raw_string(scanner: Scanner, ends: tuple[str, ...], emit: Emit) -> Reading[None]:
    emit('"')
    if not (yield from scanner.until(*ends, emit=lambda text: emit(_quoted(text)[1:-1]))):
        raise MarkupError
    emit('"')


def _read_string(scanner: Scanner, quote: str, emit: Emit) -> Reading[None]:
    if quote == GEMMA_QUOTE:
        return (yield from _read_raw_string(scanner, (quote,), emit))
    emit('"')
    while end := (yield from scanner.until(quote, "\\", emit=lambda text: emit(_quoted(text)[1:-1]))):
        if end == "\\":
            emit((yield from _read_escape(scanner)))
        elif quote == "'" and (yield from scanner.peek()) not in AFTER_STRING:
            emit("'")
        else:
            emit('"')
            return
    raise MarkupError


def _read_escape(scanner: Scanner) -> Reading[str]:
    """The JSON for what follows a backslash. As in Python, one that starts no escape stands for itself."""
    letter = yield from scanner.peek()
    if digits := {"u": 4, "x": 2}.get(letter):
        if re.fullmatch(f"{letter}[0-9a-fA-F]{{{digits}}}", (yield from scanner.peek(1 + digits))):
            return "\\u" + scanner.take(1 + digits)[1:].zfill(4)
    elif letter == "'":
        return scanner.take(1)
    elif letter and letter in '"\\/bfnrt':
        return "\\" + scanner.take(1)
    return "\\\\"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _scalar(word: str) -> str:
    if word not in CONSTANTS and not re.fullmatch(NUMBER_PATTERN, word):
        raise MarkupError
    return CONSTANTS.get(word, word)


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema names, itself or in its alternatives."""
    if not isinstance(schema, dict):
        return set()
    named, alternatives = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}
    return types.union(*map(_types, alternatives if isinstance(alternatives, list) else []))


def _guess_value(text: str, types: set[str]) -> str:
    """The JSON for an unquoted value: the text itself if it is JSON of a likely type, or else a string."""
    candidate = CONSTANTS.get(text.strip(), text.strip())
    try:
        value = json.loads(candidate)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _quoted(text)
    kinds = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, type(None): {"null"}}
    kind = (kinds | {list: {"array"}, dict: {"object"}, str: set()})[type(value)]
    return candidate if kind and (kind & types or "string" not in types) else _quoted(text)
