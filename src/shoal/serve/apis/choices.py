"""What OpenAI's chat and completions APIs share: a list of choices, streamed in chunks, with usage."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from shoal.llm.completion import Completion, Delta
from shoal.llm.request import Usage
from shoal.serve.answer import Answer, event, new_id
from shoal.serve.bodies import Json
from shoal.serve.options import Count, GenerationBody, N, StopString, StopStrings
from shoal.serve.service import Service

FINISH_REASONS = {None: None, "end": "stop", "stop": "stop", "max_tokens": "length", "context": "length"}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody, kw_only=True):
    n: N = 1
    max_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    response_format: Json | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class ChoicesAnswer(Answer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: ChoicesBody, completions: Sequence[Completion]) -> None:
        super().__init__(completions, is_stream=body.stream)
        self.tokenizer = service.generator.checkpoint.read_tokenizer()
        self._n, self._unfinished = body.n, len(completions)
        self._has_usage_chunk = bool(body.stream_options.include_usage)
        self._header = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.generator.name,
        }

    @abstractmethod
    def whole_choice(self, index: int, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def choice_chunks(self, index: int, deltas: list[Delta]) -> Iterator[Json]:
        """The streamed pieces of a choice. If it has ended, the last has its `finish_reason`."""

    def whole(self, deltas: Sequence[list[Delta]]) -> Json:
        choices = [self.whole_choice(index, each) for index, each in enumerate(deltas)]
        return {**self._header, "choices": choices, **self._totals()}

    def events(self, index: int, deltas: list[Delta]) -> Iterator[bytes]:
        """Unless a chunk of usage was asked for, the usage comes with the last choice.

        That chunk has no choices, which breaks the many clients that read `choices[0]` of every chunk.
        """
        for choice in self.choice_chunks(index, deltas):
            self._unfinished -= choice["finish_reason"] is not None
            totals = {} if self._unfinished or self._has_usage_chunk else self._totals()
            yield event({**self._header, "choices": [choice], **totals})

    def closing(self) -> Iterator[bytes]:
        if self._has_usage_chunk:
            yield event({**self._header, "choices": [], **self._totals()})
        yield b"data: [DONE]\n\n"

    def _totals(self) -> Json:
        """The usage, in which a prompt counts once for all its choices, and the first choice's timings."""
        usages = [completion.usage for completion in self.completions]
        prompt = sum(usage.prompt_tokens for usage in usages[:: self._n])
        cached = sum(usage.cached_tokens for usage in usages[:: self._n])
        generated = sum(usage.generated_tokens for usage in usages)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage, "timings": _timings(usages[0])}


def _timings(usage: Usage) -> Json:
    """The engine's time on a completion, under llama-server's names."""
    computed = usage.prompt_tokens - usage.cached_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * usage.prefill_seconds,
        "prompt_per_token_ms": _ratio(1000 * usage.prefill_seconds, computed),
        "prompt_per_second": _ratio(computed, usage.prefill_seconds),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": 1000 * usage.decode_seconds,
        "predicted_per_token_ms": _ratio(1000 * usage.decode_seconds, usage.decode_steps),
        "predicted_per_second": _ratio(usage.decode_steps, usage.decode_seconds),
        "draft_n_accepted": usage.speculated_tokens,
    }


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
