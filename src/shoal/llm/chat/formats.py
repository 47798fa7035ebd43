"""The markup in which each family of models writes tool calls and reasoning, as tables.

The parser, the grammar and the rendering of earlier calls are all derived from these.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shoal.llm.tokenizer.base import Tokenizer

NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"
SPACE = r"[ \t\r\n]{0,20}"
GEMMA_QUOTE = '<|"|>'

_ATOM = re.compile(r'\s+|"[^"]*"|<[^>]*>|\[[A-Z_]+\]|[\w:.=]+|.')
_MARKER = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


class CallFormat(NamedTuple):
    """Calls are written `marker open head ARGUMENTS tail [separator head ARGUMENTS tail]... close`.

    Those fields are patterns: NAME is the function's name, ID is a call id, and parentheses mark a part
    that models may leave out.
    """

    marker: str
    """What starts a section of calls. If it is empty, a call can only be the whole reply."""
    head: str
    tail: str = ""
    open: str = ""
    close: str = ""
    separator: str = ""
    """If it is empty, each call has a section of its own."""
    syntax: Literal["json", "xml", "python", "gemma"] = "json"
    """How the arguments are written."""
    is_parallel: bool = True
    """Whether one reply may have several calls."""
    result_role: str = "tool"
    other_marker: str = ""
    """What some models write in place of `marker`."""

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.marker, self.other_marker) if marker]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """The text of some calls, which have a `name` and `arguments`, for a template that renders none."""
        head, tail = without_options(self.head), without_options(self.tail)
        texts = [head.replace("NAME", x["name"]) + self._arguments(x["arguments"]) + tail for x in calls]
        sections = [self.separator.join(texts)] if self.separator else texts
        return "\n".join(self.marker + self.open + section + self.close for section in sections)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.syntax != "python":
            return json.dumps(arguments, ensure_ascii=False)
        return f"({', '.join(f'{key}={json.dumps(x, ensure_ascii=False)}' for key, x in arguments.items())})"


class ReasoningFormat(NamedTuple):
    open: str
    close: str
    resume: str = ""
    """What always follows `close`."""
    answer: str = ""
    """What comes before an answer that is text, whether or not there was reasoning."""


_JSON_HEAD = '{"name": "NAME", "arguments": '

HERMES = CallFormat("<tool_call>", _JSON_HEAD, "}", open="\n", close="\n</tool_call>")
QWEN_XML = HERMES._replace(head="<function=NAME>", tail="\n</function>", syntax="xml")
LLAMA = CallFormat(
    "", '(<|python_tag|>){("type": "function", )"name": "NAME", "parameters": ', "}", is_parallel=False
)
MISTRAL = CallFormat("[TOOL_CALLS]", "NAME([CALL_ID]ID)[ARGS]")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", _JSON_HEAD, '(, "id": "ID")}', "[", "]", ", ")
GRANITE = CallFormat("<|tool_call|>", _JSON_HEAD, "}", "[", "]", ", ", other_marker="<tool_call>")
PHI = CallFormat("<|tool_call|>", _JSON_HEAD, "}", "[", "]<|/tool_call|>", ", ")
GEMMA = CallFormat("<|tool_call>", "call:NAME", close="<tool_call|>", syntax="gemma")
LFM = CallFormat("<|tool_call_start|>", "NAME", "", "[", "]<|tool_call_end|>", ", ", "python")
OLMO = CallFormat("<function_calls>", "NAME", "", "", "</function_calls>", "\n", "python")
HARMONY = CallFormat(
    "",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    is_parallel=False,
)
HARMONY_RENDERED_HEAD = " to=functions.NAME<|channel|>commentary (<|constrain|>)json<|message|>"
"""The other order of a call's header, which is the one that gpt-oss's template renders."""

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)

_CALL_FORMATS = [
    (["<|channel|>", "<|message|>"], HARMONY),
    (["<|tool_call>"], GEMMA),
    (["<function=", "<parameter="], QWEN_XML),
    (["<tool_call>"], HERMES),
    (["[TOOL_CALLS]", "[ARGS]"], MISTRAL),
    (["[TOOL_CALLS]"], MISTRAL_LIST),
    (["<|tool_call|>", "set available_tools"], GRANITE),
    (["<|tool_call|>", "<|start_of_role|>"], GRANITE._replace(result_role="tool_response")),
    (["<|/tool|>"], PHI),
    (["<|tool_call_start|>"], LFM),
    (["List of tools: "], LFM),
    (["<function_calls>", "<functions>", "'environment'"], OLMO._replace(result_role="environment")),
    (["<|start_header_id|>", "ipython", '"parameters": '], LLAMA),
]
"""A template has the first format whose texts are all in its source."""
_REASONING_FORMATS = [
    ("<|channel|>analysis", HARMONY_ANALYSIS),
    ("<channel|>", GEMMA_THOUGHT),
    ("[THINK]", MISTRAL_THINK),
    ("think>", THINK),
]


def call_format(template: str) -> CallFormat | None:
    """The format of the calls that a chat template teaches its model, if it has a known one."""
    return next((format for texts, format in _CALL_FORMATS if all(x in template for x in texts)), None)


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((format for text, format in _REASONING_FORMATS if text in template), None)


def tokens_of(*formats: CallFormat | ReasoningFormat) -> set[str]:
    """The parts of some formats that a vocabulary may have as special tokens."""
    texts = [field for format in formats for field in format if isinstance(field, str)]
    return {marker for text in texts for marker in _MARKER.findall(text)}


ALL_MARKERS = tokens_of(*(x for _, x in _CALL_FORMATS), *(x for _, x in _REASONING_FORMATS)) | {GEMMA_QUOTE}


def special_ids(tokenizer: Tokenizer, texts: Iterable[str]) -> dict[str, int]:
    """The ids of those texts that are special tokens, which a detokenizer drops unless told otherwise."""
    ids = {text: tokenizer.inner.token_to_id(text) for text in texts}
    return {text: id for text, id in ids.items() if id is not None and not tokenizer.piece(id)}


def to_regex(pattern: str, name: str = NAME_PATTERN, *, exact: bool = False) -> str:
    """A pattern as a regular expression, in the syntax that Python and llguidance share.

    Some white space may come before each part. An `exact` one has only the pattern's own white space, and
    none of the optional parts.
    """
    pieces = []
    for atom in _ATOM.findall(without_options(pattern) if exact else pattern):
        if atom in "()":
            pieces.append("(?:" if atom == "(" else ")?")
        elif atom.isspace():
            pieces.append(escape(atom) if exact else "")
        else:
            text = re.sub(r"(?<!_)ID", "[A-Za-z0-9]{1,32}", escape(atom)).replace("NAME", name)
            pieces.append(text if exact else SPACE + text)
    return "".join(pieces)


def escape(text: str) -> str:
    """A regular expression for exactly this text. `re.escape` writes some escapes that llguidance lacks."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


def without_options(pattern: str) -> str:
    return re.sub(r"\(.*?\)", "", pattern)
