"""Writes the Lark grammar of a whole reply: optional reasoning, then an answer or tool calls."""

from __future__ import annotations

import re

from shoal.errors import ShoalError
from shoal.llm.chat import formats
from shoal.llm.chat.formats import SPACE, CallFormat, escape, to_regex
from shoal.llm.chat.reply_form import ReplyForm
from shoal.llm.chat.tools import ToolOffer
from shoal.llm.grammar.arguments import SHARED_RULES, argument_rules
from shoal.llm.grammar.constraint import Grammar
from shoal.llm.grammar.lark import ANY_TEXT, literal, regex

MAX_SIZE = 1 << 21

_TEXT = regex("(?s:.+)")


def reply_grammar(form: ReplyForm, answer: Grammar | None, *, drops_space: bool = False) -> Grammar:
    """The grammar for replies of a form. Without an `answer`, text is free, and only calls are held.

    `drops_space` says that the detokenizer drops a space at the start of the reply.
    """
    offer, reasoning = form.offer, form.reasoning
    rules = _call_rules(form.calls, offer, exact=form.is_fixed) if offer else []
    opening = literal(reasoning.answer) if reasoning else ""
    if offer and offer.is_required:
        body = alone = "calls"
    elif answer:
        rules.append(f"answer: {answer.lark} # {answer.field}")
        # A user's grammar may itself start with a space, which is kept only if another comes before it.
        space = "" if opening or not drops_space else '" "' if answer.users_rules else '" "?'
        body, alone = (f"{start} answer{' | calls' * bool(offer)}" for start in (opening, opening + space))
    else:
        assert offer
        body = alone = _free_text(form.calls, offer, opening, rules)
    start = alone
    if reasoning and form.start != "answer":
        rules.append(f"thought[lazy]: {regex(ANY_TEXT + escape(reasoning.close))}")
        gap = regex(r"\n\n?") + "?" if form.is_fixed and not opening else ""
        start = f"thought {literal(reasoning.resume)} {gap} ({body})"
        if form.start == "open":
            space = " ?" * drops_space if form.is_fixed else SPACE
            rules.append(f"think[lazy]: {regex(space + escape(reasoning.open))}")
            start = f"think {start} | {alone}"
    lark = "\n".join([f"start: {start}", *rules])
    if len(lark) > MAX_SIZE:
        raise ShoalError(f"tools make a grammar of {len(lark)} characters, and the limit is {MAX_SIZE}")
    field = " or ".join([*(["tools"] if offer else []), *([answer.field] if answer else [])])
    return Grammar(lark, field, answer.users_rules if answer else None)


def _free_text(format: CallFormat, offer: ToolOffer, opening: str, rules: list[str]) -> str:
    """The rule for any text with calls in it. The rules that it needs are added to `rules`."""
    if format == formats.HARMONY:
        analysis, header = formats.HARMONY_ANALYSIS, escape("<|channel|>commentary<|message|>")
        rules.append(f"preamble[lazy]: {regex(header + ANY_TEXT + escape(analysis.close))}")
        return f"{opening} {_TEXT}? | (preamble {literal(analysis.resume)})? section"
    if not format.marker:
        return f"{_TEXT}? | section"
    rules.append(f"up_to_marker[lazy]: {regex(ANY_TEXT + _marker(format))}")
    return f"(up_to_marker section)* {_TEXT}?" if offer.is_parallel else f"{_TEXT}? | up_to_marker section"


def _call_rules(format: CallFormat, offer: ToolOffer, *, exact: bool) -> list[str]:
    """The rules `section`, for what follows a marker, and `calls`, for a reply of nothing but calls."""
    open, separator, tail, close = (
        regex(to_regex(each, exact=exact))
        for each in (format.open, format.separator, format.tail, format.close)
    )
    space = regex(r"[ \t\r\n]{1,20}") + "?" if format.syntax == "json" and not exact else ""
    more_calls = f"({separator} call)*" if offer.is_parallel and format.separator else ""
    next_marker = regex(r"\n?" + _marker(format))
    more_sections = f"({next_marker} section)*" if offer.is_parallel and not format.separator else ""
    alternatives = " | ".join(f"head_{i} {space} arguments_{i}" for i in range(len(offer.callable)))
    rules = [
        f"calls: {regex(_marker(format))} section {more_sections}",
        f"section: {open} call {more_calls} {close}",
        f"call: ({alternatives}) {tail}",
        *SHARED_RULES[format.syntax],
    ]
    for index, tool in enumerate(offer.callable.values()):
        rules.append(_head_rule(f"head_{index}", format, tool.name, exact))
        rules += argument_rules(f"arguments_{index}", tool, format.syntax)
    return rules


def _marker(format: CallFormat) -> str:
    return f"(?:{'|'.join(map(escape, format.markers))})" if format.marker else ""


def _head_rule(rule: str, format: CallFormat, name: str, exact: bool) -> str:
    if format == formats.LLAMA and exact:
        # A JSON answer may start alike, so this head is split into the lexemes of JSON.
        head = formats.without_options(format.head).replace("NAME", name)
        return f"{rule}: " + " ".join(map(literal, re.findall(r'"[^"]*"|[:,] |.', head)))
    heads = [format.head, formats.HARMONY_RENDERED_HEAD] if format == formats.HARMONY else [format.head]
    pattern = regex("|".join(to_regex(head, escape(name), exact=exact) for head in heads))
    return f"{rule}{'[lazy]' * (format == formats.LLAMA)}: {pattern}"
