"""Turns a text, a conversation or token ids into a validated prompt that fits the context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.ir.dtypes import as_array
from shoal.llm.chat.reply import ReplyParser
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.request import Constraint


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


class Prompt(NamedTuple):
    """The tokens of a prompt, and the makers of the objects that each reply to it needs."""

    tokens: list[int]
    is_chat: bool = False
    new_constraint: Callable[[], Constraint | None] = lambda: None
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
        return Prompt(tokens)

    def chat_prompt(self, chat: Chat) -> Prompt:
        return Prompt(self.from_messages(chat.messages), is_chat=True)

    def from_text(self, text: str) -> list[int]:
        return self._within_context(self.checkpoint.read_tokenizer().encode_prompt(text, self.context))

    def from_messages(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        from shoal.llm.chat.template import render  # importing Jinja is slow, and only chats need it

        if not isinstance(template := self.checkpoint.read_template(), str) or not template:
            raise ShoalError(f"{self.name} has no chat template: use generate, or an instruction-tuned model")
        tokenizer = self.checkpoint.read_tokenizer()
        text = render(template, messages, tokenizer.named)
        return self._within_context(tokenizer.encode_prompt(text, self.context, is_chat=True))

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

    def _too_long(self, count: str, min_length: int) -> ShoalError:
        max_context = self.checkpoint.architecture.context
        advice = f", or raise context (--context), up to {max_context}" if min_length <= max_context else ""
        return ShoalError(
            f"the prompt has {count} tokens, and the context holds {self.context}: shorten it{advice}"
        )


def require_tokens(prompt: list[int]) -> None:
    if not prompt:
        raise ShoalError("the prompt is empty: give at least one token")
