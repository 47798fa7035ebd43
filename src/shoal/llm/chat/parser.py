"""Splits a streamed reply into reasoning, text and tool calls, following a `ReplyForm`."""

from __future__ import annotations

import re
import secrets
import string
from collections.abc import Callable, Collection

from shoal.llm.chat import formats
from shoal.llm.chat.arguments import read_literal, read_xml
from shoal.llm.chat.formats import ReasoningFormat, to_regex
from shoal.llm.chat.reply import Reasoning, ReplyParser, ReplyPart, Text, ToolArguments, ToolCall
from shoal.llm.chat.reply_form import ReplyForm
from shoal.llm.chat.scanner import MarkupError, Reading, Scanner

CALL_ID_LENGTH = 9
"""Mistral's templates refuse ids that are not nine letters or digits, and other templates take any."""


class MarkupParser(ReplyParser):
    """Parses optional reasoning, and then text with sections of calls in it."""

    def __init__(self, form: ReplyForm, special_tokens: Collection[str]) -> None:
        self.special_tokens = special_tokens
        is_plain = not (form.offer or form.is_fixed) and form.reasoning in (
            formats.THINK,
            formats.MISTRAL_THINK,
        )
        self._hidden = special_tokens if is_plain else ()
        self.is_reasoning = form.start == "reasoning"
        self.finished_calls = self._started_calls = 0
        self.form, self._scanner = form, Scanner()
        self._parts: list[ReplyPart] = []
        self._reading = self._read_reply()

    def raw_text(self, text: str) -> str:
        """A plain chat's text has no special tokens, but for the channels that it is unreadable without."""
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def feed(self, text: str) -> list[ReplyPart]:
        self._scanner.text += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[ReplyPart]:
        self._scanner.has_ended = True
        return self.feed("")

    def _emitter(self, kind: type[Text | Reasoning | ToolArguments]) -> Callable[[str], None]:
        def emit(text: str) -> None:
            if self._parts and type(last := self._parts[-1]) is kind:
                self._parts[-1] = kind(last[0] + text)
            elif text:
                self._parts.append(kind(text))

        return emit

    def _read_reply(self) -> Reading[None]:
        form, scanner = self.form, self._scanner
        if form.reasoning and form.start != "answer":
            yield from self._read_reasoning(form.reasoning)
        if form.offer and form.calls.marker:
            yield from self._read_text_and_calls(form.calls.markers)
        elif form.offer and (yield from scanner.looking_at("{", "<|python_tag|>")):
            scanner.consumed.clear()
            yield from self._read_section("")
        yield from scanner.until(emit=self._emitter(Text))

    def _read_reasoning(self, format: ReasoningFormat) -> Reading[None]:
        scanner = self._scanner
        if self.is_reasoning or (yield from scanner.accept(format.open)):
            self.is_reasoning = True
            yield from scanner.skip_space()
            yield from scanner.until(format.close, emit=self._emitter(Reasoning), trim=True)
            self.is_reasoning = False
            yield from scanner.skip_space()

    def _read_text_and_calls(self, markers: list[str]) -> Reading[None]:
        scanner = self._scanner
        if self.form.has_fixed_answer and not (yield from scanner.looking_at(*markers)):
            return
        while marker := (yield from scanner.until(*markers, emit=self._emitter(Text), trim=True)):
            # White space before a marker is part of the markup, unless the markup turns out to be text.
            before = scanner.consumed[-2]
            scanner.consumed = [opening := before[len(before.rstrip()) :] + marker]
            yield from self._read_section(opening)

    def _read_section(self, opening: str) -> Reading[None]:
        """Read the calls after `opening`, which has been consumed. What is not a call comes out as text."""
        scanner, format, started = self._scanner, self.form.calls, self._started_calls
        try:
            yield from self._read_call(format.open)
            while format.separator and not (yield from scanner.looking_at(format.close[0])):
                opening, started = "", self._started_calls
                yield from self._read_call(format.separator)
            opening, started = "", self._started_calls
            if format.close and (yield from scanner.looking_at(format.close.strip()[0])):
                yield from scanner.match(to_regex(format.close))
            yield from scanner.skip_space()
        except MarkupError:
            if self._started_calls > started and scanner.has_ended:
                scanner.text = ""  # the reply was cut within this call, whose arguments are out already
            else:
                scanner.rewind()
                self._emitter(Text)(scanner.take(len(opening)))

    def _read_call(self, lead: str) -> Reading[None]:
        scanner, format, offer = self._scanner, self.form.calls, self.form.offer
        head = to_regex(lead + format.head, f"(?P<name>{formats.NAME_PATTERN})")
        name = (yield from scanner.match(head + r"(?=\s*[{(<])"))["name"]
        if not offer or name not in offer.callable or (self.finished_calls and not offer.is_parallel):
            raise MarkupError
        yield from self._read_arguments(name)
        if format.tail:
            yield from scanner.match(to_regex(format.tail))
        self.finished_calls += 1
        scanner.consumed.clear()

    def _read_arguments(self, name: str) -> Reading[None]:
        alphabet, offer = string.ascii_letters + string.digits, self.form.offer
        self._parts.append(ToolCall("".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH)), name))
        self._started_calls += 1
        if offer and self.form.calls.syntax == "xml":
            yield from read_xml(self._scanner, offer.callable[name], self._emitter(ToolArguments))
        else:
            yield from read_literal(self._scanner, self._emitter(ToolArguments))


class HarmonyParser(MarkupParser):
    """Parses gpt-oss's replies: a series of messages, whose headers give a channel or a function to call."""

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.looking_at("<|channel|>", "to=")):
            yield from scanner.until(emit=self._emitter(Text))
        header: list[str] = []
        while (yield from scanner.until("<|message|>", emit=header.append)):
            yield from self._read_message("".join(header))
            header.clear()

    def _read_message(self, header: str) -> Reading[None]:
        scanner, offer = self._scanner, self.form.offer
        recipient = re.search(rf"to=functions\.({formats.NAME_PATTERN})", header)
        if offer and recipient and recipient[1] in offer.callable and (yield from scanner.looking_at("{")):
            scanner.consumed.clear()
            try:
                return (yield from self._read_arguments(recipient[1]))
            except MarkupError:
                if scanner.has_ended:
                    return
                scanner.rewind()
        self.is_reasoning = "<|channel|>analysis" in header
        ends = () if self.form.has_fixed_answer and "<|channel|>final" in header else ("<|end|>",)
        yield from scanner.until(*ends, emit=self._emitter(Reasoning if self.is_reasoning else Text))
        self.is_reasoning = False


def new_parser(form: ReplyForm, special_tokens: Collection[str] = ()) -> MarkupParser:
    """A parser for one reply, which will be shown the spellings of `special_tokens`."""
    return (HarmonyParser if form.calls == formats.HARMONY else MarkupParser)(form, special_tokens)
