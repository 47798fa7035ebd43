"""OpenAI's `/v1/completions`, with the echo and log-probabilities that evaluation harnesses use."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from shoal.llm.completion import Completion, Delta
from shoal.llm.prompts import Prompt
from shoal.llm.request import Token
from shoal.serve.apis.choices import FINISH_REASONS, ChoicesAnswer, ChoicesBody
from shoal.serve.bodies import Json, TextInputs, parse_body, text_inputs
from shoal.serve.errors import ApiError, unsupported
from shoal.serve.logprobs import finite, token_bytes, token_text
from shoal.serve.options import Count, TopLogprobs
from shoal.serve.service import Service

MAX_CHOICES = 256
MAX_LOGPROBS = 1 << 22
"""The most log-probabilities in one response, which is held in memory."""


class CompletionsBody(ChoicesBody, kw_only=True):
    neutral: ClassVar[Json] = ChoicesBody.neutral | {"suffix": ""}

    prompt: TextInputs
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int = 1


def prepare(service: Service, data: bytearray) -> CompletionsAnswer:
    body, encoder = parse_body(data, CompletionsBody), service.generator.prompts
    if body.best_of not in (1, body.n):
        raise unsupported("best_of", "leave it out, or make it equal to n")
    inputs = text_inputs("prompt", body.prompt)
    if (count := len(inputs) * body.n) > MAX_CHOICES:
        raise ApiError(f"the prompts and n make {count} choices, and the limit is {MAX_CHOICES}", param="n")
    prompts = [
        encoder.text_prompt(tokens, body.response_format, body.grammar or None)
        for tokens in (encoder.from_text(x) if isinstance(x, str) else encoder.from_ids(x) for x in inputs)
    ]
    _check_logprobs(body, prompts, encoder.context)
    is_scored = body.echo and body.logprobs is not None
    completions = body.complete(
        service,
        prompts,
        body.n,
        max_tokens=body.max_tokens,
        stop=body.stop,
        logprobs=body.logprobs,
        prompt_logprobs=is_scored,
        # lm-evaluation-harness asks for one token and drops the last entry, so EOS must have an entry too.
        ignore_eos=body.ignore_eos or (is_scored and body.max_tokens == 1),
    )
    return CompletionsAnswer(service, body, completions, list(zip(inputs, prompts)))


def _check_logprobs(body: CompletionsBody, prompts: Sequence[Prompt], context: int) -> None:
    tokens = sum(min(len(prompt.tokens) * body.echo + body.max_tokens, context) for prompt in prompts)
    if body.logprobs is not None and (count := tokens * body.n * (body.logprobs + 1)) > MAX_LOGPROBS:
        message = f"the request asks for up to {count} logprobs, and the limit is {MAX_LOGPROBS}: split it"
        raise ApiError(message, param="logprobs")


class CompletionsAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        service: Service,
        body: CompletionsBody,
        completions: Sequence[Completion],
        prompts: Sequence[tuple[str | list[int], Prompt]],
    ) -> None:
        super().__init__(service, body, completions)
        self._body, self._prompts = body, prompts
        self._end_ids = () if body.ignore_eos else service.generator.prompts.stop_ids
        self._offsets: dict[int, int] = {}
        """The length of the text so far, for each choice that has begun."""

    def whole_choice(self, index: int, deltas: list[Delta]) -> Json:
        """The choice with the text of these deltas, after the prompt if they are its first."""
        completion, text, tokens, offsets = self.completions[index], "", list[Token](), list[int]()
        if self._body.echo and index not in self._offsets:
            text, offsets = self._echo(*self._prompts[index // self._body.n])
            tokens += completion.prompt_logprobs
        start = self._offsets.get(index, 0)
        for delta in deltas:
            if delta.token:
                tokens.append(delta.token)
                offsets.append(start + len(text))
            text += delta.text
        self._offsets[index] = start + len(text)
        last = deltas[0].token
        reason = FINISH_REASONS[completion.usage.finish]
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(tokens, offsets),
            "finish_reason": "stop" if reason and last and last.id in self._end_ids else reason,
        }

    def choice_chunks(self, index: int, deltas: list[Delta]) -> Iterator[Json]:
        yield self.whole_choice(index, deltas)

    def _echo(self, given: str | list[int], prompt: Prompt) -> tuple[str, list[int]]:
        """A prompt's text, and the offset of each token in it."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(token_bytes(self.tokenizer, token)) for token in prompt.tokens]
        text = given if isinstance(given, str) else "".join(pieces) + decoder.decode(b"", final=True)
        added = max(sum(map(len, pieces)) - len(text), 0)  # a BOS token or a space that the tokenizer added
        return text, [max(at, 0) for at in itertools.accumulate(map(len, pieces[:-1]), initial=-added)]

    def _logprobs(self, tokens: list[Token], offsets: list[int]) -> Json:
        return {
            "tokens": [self._text(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, Any]:
        """The likeliest tokens, and the token itself. Of two with the same text, the likelier is kept."""
        top: dict[str, Any] = {}
        for each, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._text(each), finite(logprob))
        return top

    def _text(self, token: int) -> str:
        return token_text(token_bytes(self.tokenizer, token))
