"""Turns a text, a conversation or token ids into a validated prompt that fits the context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.ir.dtypes import as_array
from shoal.llm.chat import formats
from shoal.llm.chat.messages import valid_messages
from shoal.llm.chat.parser import new_parser
from shoal.llm.chat.reply import ReplyParser
from shoal.llm.chat.reply_form import ReplyForm, reply_form
from shoal.llm.chat.tools import tool_offer
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.request import Constraint

if TYPE_CHECKING:
    from shoal.llm.grammar.constraint import Grammar


@dataclass(frozen=True)
class Chat:
    """A conversation, and what its next reply may be. The values have the forms of OpenAI's chat API."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    grammar: str | None = None
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    """Whether the reply continues the last message, which is the assistant's, in place of following it."""


class PromptTooLongError(ShoalError):
    """A prompt does not fit the context."""


class Prompt(NamedTuple):
    """The tokens of a prompt, and the makers of the objects that each reply to it needs."""

    tokens: list[int]
    is_chat: bool = False
    """Whether the reply begins a message, so that a space which the tokenizer adds there is dropped."""
    new_constraint: Callable[[int | None], Constraint | None] = lambda max_tokens: None
    new_parser: Callable[[], ReplyParser] = ReplyParser


class PromptEncoder(NamedTuple):
    """Encodes prompts for a model.

    It needs only the checkpoint, so a bad prompt can fail before compiling.
    """

    name: str
    checkpoint: ModelCheckpoint
    context: int

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that end a text."""
        return self.checkpoint.stop_ids | self.checkpoint.read_tokenizer().ids_named("eos_token")

    def text_prompt(
        self, tokens: list[int], response_format: Mapping[str, Any] | None = None, grammar: str | None = None
    ) -> Prompt:
        """A prompt whose continuation is plain text, which a format or a grammar may hold."""
        if not (answer := _answer_grammar(response_format, grammar)):
            return Prompt(tokens)
        return self._constrained(tokens, ReplyForm(has_fixed_answer=True), answer, is_chat=False)

    def chat_prompt(self, chat: Chat) -> Prompt:
        """Validate and render a chat. This may take a while, since it also compiles the reply's grammar."""
        from shoal.llm.chat import conversation  # importing Jinja is slow, and only chats need it

        if not isinstance(template := self.checkpoint.read_template(), str) or not template:
            raise ShoalError(f"{self.name} has no chat template: use generate, or an instruction-tuned model")
        tokenizer, messages = self.checkpoint.read_tokenizer(), valid_messages(chat.messages)
        offer = tool_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        answer = _answer_grammar(chat.response_format, chat.grammar)
        prefill = conversation.prefill(messages, chat.continue_final_message)
        variables = {**tokenizer.named, **conversation.template_variables(chat.template_args)}
        tools, is_new = offer.definitions if offer else None, prefill is None
        text = conversation.render_chat(template, messages, tools, variables, continues=not is_new)
        form = reply_form(template, text, prefill, offer, has_fixed_answer=answer is not None)
        tokens = self._within_context(tokenizer.encode_prompt(text, self.context, is_chat=True))
        if form.offer or answer:
            return self._constrained(tokens, form, answer, is_chat=is_new)
        special = formats.special_ids(tokenizer, formats.tokens_of(form.reasoning) if form.reasoning else ())
        return Prompt(tokens, is_new, new_parser=lambda: new_parser(form, set(special)))

    def _constrained(
        self, tokens: list[int], form: ReplyForm, answer: Grammar | None, *, is_chat: bool
    ) -> Prompt:
        from shoal.llm.grammar.constraint import BudgetedConstraint, GrammarConstraint
        from shoal.llm.grammar.replies import reply_grammar
        from shoal.llm.grammar.vocabulary import vocabulary_of

        tokenizer, room = self.checkpoint.read_tokenizer(), self.context - len(tokens)
        grammar = reply_grammar(form, answer, drops_space=is_chat and tokenizer.adds_prefix_space)
        vocabulary = vocabulary_of(tokenizer, self.checkpoint.architecture.vocab_size, self.stop_ids)
        start = grammar.compile(vocabulary)

        def new_constraint(max_tokens: int | None) -> Constraint:
            if not (form.is_fixed and (form.reasoning or form.offer)):
                return GrammarConstraint(start, vocabulary)
            return BudgetedConstraint(start, vocabulary, new_parser(form), min(max_tokens or room, room))

        return Prompt(tokens, is_chat, new_constraint, lambda: new_parser(form, vocabulary.markers))

    def from_text(self, text: str) -> list[int]:
        return self._within_context(self.checkpoint.read_tokenizer().encode_prompt(text, self.context))

    def from_messages(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.chat_prompt(Chat(messages)).tokens

    def from_ids(self, token_ids: Sequence[int] | Array) -> list[int]:
        tokens = self.valid_ids(token_ids)
        if len(tokens) > self.context:
            raise self._too_long(str(len(tokens)), len(tokens))
        return tokens

    def valid_ids(self, token_ids: Sequence[int] | Array) -> list[int]:
        if isinstance(token_ids, str):
            raise ShoalError("expected token ids, and got text: see encode and generate")
        array = as_array(token_ids, DType.int64, "the list of token ids")
        vocabulary = self.checkpoint.architecture.vocab_size
        if array.ndim != 1:
            raise ShoalError(f"the token ids must be one flat list, and their shape is {array.shape}")
        if (invalid := array[(array < 0) | (array >= vocabulary)]).size:
            raise ShoalError(f"the token id {invalid[0]} is outside the vocabulary of {vocabulary}")
        tokens: list[int] = array.tolist()
        return tokens

    def _within_context(self, tokens: list[int] | None) -> list[int]:
        """Validate a tokenizer's result, which is None if it gave up because the text was far too long."""
        if tokens is None:
            raise self._too_long(f"over {self.context}", self.context + 1)
        return self.from_ids(tokens)

    def _too_long(self, count: str, min_length: int) -> PromptTooLongError:
        max_context = self.checkpoint.architecture.context
        advice = f", or raise context (--context), up to {max_context}" if min_length <= max_context else ""
        return PromptTooLongError(
            f"the prompt has {count} tokens, and the context holds {self.context}: shorten it{advice}"
        )


def _answer_grammar(response_format: object, grammar: object) -> Grammar | None:
    if grammar is None and response_format in (None, {"type": "text"}):
        return None
    from shoal.llm.grammar.answers import answer_grammar  # only a constrained reply needs llguidance

    return answer_grammar(response_format, grammar)


def require_tokens(prompt: list[int]) -> None:
    if not prompt:
        raise ShoalError("the prompt is empty: give at least one token")
