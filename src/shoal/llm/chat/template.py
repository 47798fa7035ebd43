"""Renders a conversation with a model's Jinja chat template, as transformers' `apply_chat_template` does."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from shoal.errors import ShoalError
from shoal.llm.chat.json_values import plain
from shoal.llm.chat.resource_limits import Budget
from shoal.llm.chat.sandbox import Sandbox

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MAX_ERROR_LENGTH = 1000


def render(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """The prompt text for a conversation, by default up to the start of the assistant's next reply.

    `variables` are plain values, such as `bos_token` and `tools`. It is thread-safe.
    """
    template, copies = _compile(source), [_normalized(each) for each in plain(messages, "messages")]
    values = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
    with _as_shoal_errors("failed"), Budget([*copies, values, *(values["tools"] or ())]):
        return template.render(values, messages=copies)


def is_reserved(name: str) -> bool:
    """Whether a variable is one that Shoal or the sandbox sets, and that a caller may not replace."""
    return name in ("messages", "tools", "add_generation_prompt") or name in _SANDBOX.globals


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
