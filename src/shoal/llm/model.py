"""`Model`, the public interface of a compiled language model: logits, text generation and chat."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.llm.chat.reply import ReplyParser, ReplyPart, assistant_message
from shoal.llm.completion import Completion
from shoal.llm.engine import Engine
from shoal.llm.generator import CompletionOptions, TextGenerator
from shoal.llm.prompts import Chat, Prompt
from shoal.llm.request import Request, Usage
from shoal.runtime.program import Program
from shoal.sampling.sampler import SamplingParams
from shoal.system import require_memory

if TYPE_CHECKING:
    from shoal.mesh import Pipeline

_SAMPLING_OPTIONS = frozenset(field.name for field in dataclasses.fields(SamplingParams))


class Options(TypedDict, total=False):
    """The keyword options of `generate`, `generate_batch`, `generate_ids` and `chat`."""

    max_tokens: int | None
    """The most tokens to generate. By default, generation goes on until an EOS token or a full context."""
    temperature: float
    """The sampling temperature. The default, 0, is greedy decoding."""
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    ignore_eos: bool
    response_format: Mapping[str, Any] | None
    """A format in OpenAI's form that the text must have, such as `{"type": "json_object"}`."""
    grammar: str | None
    """A grammar in Lark or GBNF syntax that the text must match."""


class Reply(Generator[str, None, None]):
    """The text of an assistant's reply, which streams as the model writes it."""

    def __init__(self, completion: Completion) -> None:
        self._parts: list[ReplyPart] = []
        self._pieces = _texts(completion, self._parts)

    @property
    def message(self) -> dict[str, Any]:
        """The whole reply as a message, with any `reasoning_content` and `tool_calls` parsed out of its text.

        What has not been streamed yet is generated first.
        """
        for _ in self:
            pass
        return assistant_message(self._parts)

    def send(self, value: None) -> str:
        return self._pieces.send(value)

    def throw(self, *error: Any) -> str:
        return self._pieces.throw(*error)


class Model:
    """A compiled language model, as `load` returns it.

    Threads may share it. Generations that run at the same time are batched, and each gives what it would
    give alone.
    """

    def __init__(self, generator: TextGenerator) -> None:
        self.name, self.session, self.context = generator.name, generator.session, generator.context
        self._generator, self._prompts, self._checkpoint = generator, generator.prompts, generator.checkpoint
        self.vocabulary = self._checkpoint.architecture.vocab_size
        self.usage = Usage()
        """The token counts and timings of the generation that began most recently."""
        self.bytes_per_token = self._checkpoint.architecture.bytes_per_token(self._checkpoint.weights)
        """The bytes of weights that one decode step reads."""

    @property
    def program(self) -> Program | Pipeline:
        """The compiled program. On a mesh, it is replaced by a new one after a rank is lost."""
        engine = self._generator.engine
        assert isinstance(engine, Engine)
        return engine.runner.program

    def logits(self, token_ids: Sequence[int] | Array) -> Array:
        """The float32 logits, of shape [len(token_ids), vocabulary].

        Row i predicts the token after token i.
        """
        tokens = self._prompts.from_ids(token_ids)
        require_memory(len(tokens) * self.vocabulary * DType.float32.itemsize, "the array of logits")
        logits = np.empty((len(tokens), self.vocabulary), np.float32)

        def keep(start: int, rows: Array) -> None:
            logits[start : start + len(rows)] = rows

        if tokens:
            request = Request(tokens, max_tokens=0, on_prompt_logits=keep, use_prefix_cache=False)
            list(Completion(self._generator.engine, request, None, ReplyParser()))
        return logits

    def generate_ids(self, token_ids: Sequence[int] | Array, **options: Unpack[Options]) -> Iterator[int]:
        """Yield the token ids that continue the prompt, without the final EOS token."""
        prompt = self._prompts.text_prompt(self._prompts.from_ids(token_ids), **_format(options))
        completion = self._complete(prompt, None, options, use_prefix_cache=False, as_text=False)
        return (delta.token.id for delta in completion if delta.token)

    def generate(
        self, prompt: str, *, stop: str | Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Iterator[str]:
        """Yield the text that continues `prompt`, up to any of the strings in `stop`."""
        return _texts(
            self._complete(self._encode(prompt, options), stop, options, use_prefix_cache=False), []
        )

    def generate_batch(
        self, prompts: Iterable[str], *, stop: str | Sequence[str] | None = None, **options: Unpack[Options]
    ) -> list[str]:
        """The text that continues each prompt. They run in batches, and give the same texts as `generate`."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ShoalError(f"generate_batch takes a list of prompts, and got {type(prompts).__name__}")
        completions = [self._complete(self._encode(x, options), stop, options) for x in prompts]
        return ["".join(delta.text for delta in deltas) for deltas in self._generator.run_all(completions)]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        template_args: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Yield the assistant's next reply. A prefix that is still in the KV cache is not computed again.

        `tools` and `tool_choice` have OpenAI's form. `template_args` are variables for the chat template.
        """
        chat = Chat(messages, tools, tool_choice, template_args=template_args, **_format(options))
        return Reply(self._complete(self._prompts.chat_prompt(chat), stop, options))

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. The ids begin with the BOS token if the model uses one."""
        return self._checkpoint.read_tokenizer().encode(text)

    def decode(self, token_ids: Sequence[int] | Array) -> str:
        """The text of some token ids, without special tokens."""
        pieces = map(self._checkpoint.read_tokenizer().piece, self._prompts.valid_ids(token_ids))
        return b"".join(pieces).decode(errors="replace")

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: a context of {self.context} on {self.session!r}>"

    def _encode(self, text: str, options: Options) -> Prompt:
        return self._prompts.text_prompt(self._prompts.from_text(text), **_format(options))

    def _complete(
        self,
        prompt: Prompt,
        stop: str | Sequence[str] | None,
        options: Mapping[str, Any],
        *,
        use_prefix_cache: bool = True,
        as_text: bool = True,
    ) -> Completion:
        """Validate the options, so that a bad one raises at the call and not at the first token."""
        if unknown := options.keys() - Options.__optional_keys__:
            known = ", ".join(Options.__annotations__)
            raise ShoalError(f"unknown option {min(unknown)!r}: the options are {known}")
        sampling = SamplingParams(**{key: options[key] for key in options.keys() & _SAMPLING_OPTIONS})
        limit, ignore_eos = options.get("max_tokens"), bool(options.get("ignore_eos"))
        settings = CompletionOptions(sampling, limit, stop, ignore_eos, use_prefix_cache=use_prefix_cache)
        completion = self._generator.complete(prompt, settings, as_text=as_text)
        self.usage = completion.usage
        return completion


def _format(options: Options) -> dict[str, Any]:
    return {"response_format": options.get("response_format"), "grammar": options.get("grammar")}


def _texts(completion: Completion, parts: list[ReplyPart]) -> Generator[str, None, None]:
    """Yield a completion's text, and collect its parts."""
    with contextlib.closing(iter(completion)) as deltas:
        for delta in deltas:
            parts += delta.parts
            if delta.text:
                yield delta.text
