"""Compiles a grammar, and holds replies to it: the `Constraint` that the engine consults at each step."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

import llguidance
import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.llm.chat.parser import MarkupParser
from shoal.llm.grammar import trial
from shoal.llm.grammar.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
_SMALL_SCHEMAS = 2048
"""The characters of schemas that a grammar may have without needing a trial. So few cannot nest deeply."""
_MAX_DRAFT = 64


class Grammar(NamedTuple):
    lark: str
    field: str
    """The part of the request that it comes from, for error messages."""
    users_rules: str | None = None
    """A Lark grammar that `lark` refers to as `@user`."""

    def compile(self, vocabulary: Vocabulary) -> llguidance.LLMatcher:
        """A matcher at the start of the grammar, which each reply copies."""
        others = [{"name": "user", "lark_grammar": self.users_rules}] if self.users_rules else []
        source = json.dumps({"grammars": [{"lark_grammar": self.lark}, *others]})
        schemas = sum(map(len, re.findall("%json .*", self.lark)))
        if (others or schemas > _SMALL_SCHEMAS) and (reason := trial.objection(source)):
            raise ShoalError(f"{self.field} cannot be used: {reason}")
        matcher = llguidance.LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
            raise ShoalError(f"{self._blame(problem)} cannot be used: {_summary(problem)}")
        return matcher

    def _blame(self, error: str) -> str:
        """The field that the comment on the failed line names, or else the grammar's."""
        position, lines = re.match(r"at (\d+)\(", error), dict(enumerate(self.lark.split("\n"), 1))
        comment = position and re.search(r" # ([\w.\[\]]+)$", lines.get(int(position[1]), ""))
        return comment[1] if comment else self.field


class GrammarConstraint:
    """A `Constraint` that follows a grammar."""

    def __init__(self, start: llguidance.LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self._vocabulary = start.deep_copy(), vocabulary

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()[:_MAX_DRAFT]

    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ShoalError(f"the reply cannot follow its grammar: {_summary(self._matcher.get_error())}")


class BudgetedConstraint(GrammarConstraint):
    """Also keeps a model from spending all its tokens before the part of the reply that was asked for.

    Reasoning is closed when it has used half of them, and a series of calls when another might not fit.
    """

    def __init__(
        self, start: llguidance.LLMatcher, vocabulary: Vocabulary, parser: MarkupParser, budget: int
    ) -> None:
        super().__init__(start, vocabulary)
        self._parser, self._form, self._budget = parser, parser.form, budget
        self._used = self._call_length = 0
        self._closing: list[int] = []
        """The tokens that must come next."""
        self._is_last_call = False

    def allowed(self) -> Array:
        if not self._closing:
            return super().allowed()
        mask = np.zeros(self._vocabulary.size, np.bool_)
        mask[self._closing[0]] = True
        return mask

    def accept(self, token: int) -> None:
        super().accept(token)
        parser, form, calls = self._parser, self._form, self._parser.finished_calls
        parser.feed(self._vocabulary.pieces[token].decode(errors="replace"))
        self._used += 1
        self._call_length += not parser.is_reasoning
        if self._closing:
            del self._closing[0]
        elif parser.is_reasoning and form.reasoning and 2 * self._used >= self._budget:
            self._close(form.reasoning.close)
        elif parser.finished_calls > calls:
            if self._budget - self._used < 2 * self._call_length:
                self._is_last_call = True
                self._close(form.calls.close)
            self._call_length = 0

    def forced(self) -> list[int]:
        return list(self._closing) or super().forced()

    def is_complete(self) -> bool:
        return super().is_complete() or (self._is_last_call and self._matcher.is_accepting())

    def _close(self, text: str) -> None:
        """Have `text` come next, if the grammar allows it here."""
        tokens = self._vocabulary.encode(text.encode())
        if tokens and self._matcher.validate_tokens(tokens) == len(tokens):
            self._closing = tokens


def _summary(error: str) -> str:
    """llguidance's message without its excerpt of the grammar, or the position in a generated one."""
    text = re.split(r"\n\s*\d+ \| |\n<state>|<non-verbose/>|<backtrace>", error)[0]
    text = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", text)
    return " ".join(text.split())[:300]
