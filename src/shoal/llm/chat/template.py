"""Renders a conversation with a model's Jinja chat template, as transformers' `apply_chat_template` does."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from shoal.errors import ShoalError
from shoal.llm.chat.resource_limits import MAX_DEPTH, Budget
from shoal.llm.chat.sandbox import Sandbox

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MAX_ERROR_LENGTH = 1000


def render(source: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]) -> str:
    """The prompt text for a conversation, up to the start of the assistant's next reply.

    It is thread-safe.
    """
    template, plain = _compile(source), _plain_messages(messages)
    with _as_shoal_errors("failed"), Budget(plain):
        return template.render(
            named_tokens, messages=plain, tools=None, documents=None, add_generation_prompt=True
        )


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    with _as_shoal_errors("is malformed"), Budget([]):
        return _SANDBOX.load(source)


@contextlib.contextmanager
def _as_shoal_errors(outcome: str) -> Iterator[None]:
    try:
        yield
    except ShoalError:
        raise
    except Exception as error:  # a template can raise whatever Python's operators and compiler do
        reason = "it ran out of memory" if isinstance(error, MemoryError) else str(error) or repr(error)
        raise ShoalError(f"the model's chat template {outcome}: {reason[:_MAX_ERROR_LENGTH]}") from None


def _plain_messages(messages: Any) -> list[dict[str, Any]]:
    plain = _plain(messages) if isinstance(messages, Sequence) else None
    if not (plain and isinstance(plain, list | tuple) and all(map(_is_message, plain))):
        raise ShoalError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    return [_normalized(message) for message in plain]


def _plain(value: Any, depth: int = 0) -> Any:
    """A deep copy of a value in built-in types, so that a template cannot reach the caller's objects."""
    if depth > MAX_DEPTH // 2:
        raise ShoalError(f"the messages nest values deeper than the limit of {MAX_DEPTH // 2}")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # for a string enum this gives the value, and `str` would give the name
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return _plain(value.item(), depth + 1)
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    if hasattr(value, "model_dump"):  # a message may be a Pydantic model, as in OpenAI's client
        return _plain(value.model_dump(), depth + 1)
    raise ShoalError(f"messages must be a list of JSON objects, and these hold a {type(value).__name__}")


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("role"), str)):
        return False
    return isinstance(item.get("content"), str | list | tuple | dict) or bool(item.get("tool_calls"))


def _normalized(message: dict[str, Any]) -> dict[str, Any]:
    """A chat message without its None values. Any reasoning text is put under both `thinking` and
    `reasoning_content`, since templates differ in which key they read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


class _GenerationTag(Extension):
    """Supports `{% generation %}`, which marks the assistant's text for training and just prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as transformers defines it. Unlike Jinja's own, it does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise ShoalError(f"the model's chat template refuses these messages: {str(message)[:_MAX_ERROR_LENGTH]}")


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


_SANDBOX = Sandbox(
    filters={"tojson": _to_json},
    globals={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[_GenerationTag, loopcontrols],
)
