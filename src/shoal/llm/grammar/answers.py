"""Validates `response_format` and `grammar`, and turns them into rules of llguidance's Lark dialect."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from shoal.errors import ShoalError
from shoal.llm.chat.json_values import brief, member, plain
from shoal.llm.grammar.constraint import Grammar

MAX_SCHEMA_SIZE = 1 << 18
MAX_GRAMMAR_SIZE = 1 << 16

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""The only white space between values is one space, so no model can spend its tokens on more."""
_SAMPLING_OPTION = re.compile(r"(?m)^[\s?!]*[\w-]+\s*\[[^\]\n]*\b(temperature|stop)\s*=")


def answer_grammar(response_format: object, grammar: object) -> Grammar | None:
    """What holds the answer, if anything does. Its `lark` is the body of one rule."""
    schema = None if response_format is None else _schema(plain(response_format, "response_format"))
    if schema is not None and grammar is not None:
        raise ShoalError("give either response_format or grammar, not both")
    if grammar is not None:
        return Grammar("@user", "grammar", _to_lark(grammar))
    field = "response_format.json_schema.schema"
    return None if schema is None else Grammar(json_rule(schema, field), field)


def json_rule(schema: Any, field: str) -> str:
    """The rule for the JSON values that match a schema."""
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ShoalError(f"{field} has {brief(schema)} in place of a schema")
    if "x-guidance" in schema:
        raise ShoalError(f"{field} has the keyword x-guidance, which is not supported")
    try:
        text = json.dumps(schema | {"x-guidance": _ONE_LINE}, allow_nan=False)
    except (ValueError, TypeError) as error:
        raise ShoalError(f"{field} is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_SIZE:
        raise ShoalError(f"{field} has {len(text)} characters, and the limit is {MAX_SCHEMA_SIZE}")
    return f"%json {text}"


def _schema(format: Any) -> dict[str, Any] | None:
    kind = member(format, "type", str, "response_format")
    if kind not in ("text", "json_object", "json_schema"):
        raise ShoalError(
            f"response_format.type must be 'text', 'json_object' or 'json_schema', and it is {brief(kind)}"
        )
    known = {"type", "json_schema"} if kind == "json_schema" else {"type"}
    if unknown := [key for key, value in format.items() if key not in known and value is not None]:
        raise ShoalError(
            f"response_format of type {kind!r} has no member {brief(unknown[0])}: a schema goes in "
            '{"type": "json_schema", "json_schema": {"schema": ...}}'
        )
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    wrapper = member(format, "json_schema", dict, "response_format")
    schema: dict[str, Any] = member(wrapper, "schema", dict, "response_format.json_schema")
    return schema


def _to_lark(grammar: object) -> str:
    if not isinstance(grammar, str):
        raise ShoalError(f"grammar must be text in Lark or GBNF syntax, and it is a {type(grammar).__name__}")
    if len(grammar) > MAX_GRAMMAR_SIZE:
        raise ShoalError(f"grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_SIZE}")
    try:
        lark = any_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exceptions, and RecursionError
        reason = " ".join(str(error).split())[:300]
        raise ShoalError(f"grammar is not Lark with a `start` rule, and not valid GBNF: {reason}") from None
    if option := _SAMPLING_OPTION.search(lark):
        raise ShoalError(f"grammar has a rule with the option {option[1]}, which is not supported")
    return lark
