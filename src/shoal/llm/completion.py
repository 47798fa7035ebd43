"""`Completion`: one generation as text. It decodes the engine's tokens, and applies stop strings."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import NamedTuple

from shoal import progress
from shoal.llm.chat.reply import ReplyParser, ReplyPart
from shoal.llm.engine import TokenSource
from shoal.llm.request import Finish, Generation, Request, Token, Usage
from shoal.llm.tokenizer.detokenizer import Detokenizer
from shoal.nn.cache import MAX_CHUNK


class Delta(NamedTuple):
    """What one token adds to a completion. The last delta may have text that was held back, and no token."""

    token: Token | None
    text: str
    """The new text as the model wrote it, with any markup of reasoning or tool calls."""
    parts: list[ReplyPart]


class Completion:
    """A request whose tokens are being generated. One thread at a time may use it.

    Iterating over it runs the engine as far as needed. If another thread is in `Engine.run_forever`, call
    `start` and then `poll` instead, which never block.
    """

    def __init__(
        self, engine: TokenSource, request: Request, detokenizer: Detokenizer | None, parser: ReplyParser
    ) -> None:
        self.usage = Usage(prompt_tokens=len(request.prompt))
        """The counts so far. Its `finish` is set when the last delta is taken."""
        self.prompt_logprobs: list[Token] = []
        """If they were asked for, the prompt's tokens with their log-probabilities. The first has none. The
        list is complete by the first delta."""
        self._engine, self._generation = engine, Generation(request)
        self._detokenizer, self._parser = detokenizer, parser

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._detokenizer.match if self._detokenizer else None

    def start(self, on_update: Callable[[], object] | None = None) -> None:
        """Queue the request. The engine's thread calls `on_update` whenever `poll` may have news."""
        self._generation.on_update = on_update
        self._engine.submit(self._generation)

    def poll(self) -> list[Delta]:
        """Take the deltas that are ready, or raise the error that ended the request.

        The engine pauses a request while many of its tokens have not been taken.
        """
        return list(iter(self._next_delta, None))

    def cancel(self) -> None:
        """Stop generating, and free the request's pages. It is harmless after the end."""
        self._generation.cancel()

    def __iter__(self) -> Generator[Delta, None, None]:
        try:
            self.start()
            self._prefill()
            while self.usage.finish is None and not self._generation.is_cancelled:
                self._engine.run_until(self._has_news)
                yield from iter(self._next_delta, None)
        finally:
            self.cancel()

    def _has_news(self) -> bool:
        return bool(self._generation.tokens) or self._generation.is_over

    def _prefill(self) -> None:
        """Show progress while a long prompt is read."""
        generation, total, done = self._generation, self.usage.prompt_tokens, 0
        self._engine.run_until(lambda: self._has_news() or generation.prefilled_tokens > 0)
        if total - generation.prefilled_tokens > MAX_CHUNK // 2:
            with progress.task("Reading the prompt", total, "tokens") as advance:
                while not self._has_news():
                    advance(generation.prefilled_tokens - done)
                    done = generation.prefilled_tokens
                    self._engine.run_until(lambda: self._has_news() or generation.prefilled_tokens > done)  # noqa: B023

    def _next_delta(self) -> Delta | None:
        generation, usage = self._generation, self.usage
        # These are read before the tokens, because the engine sets them after its last token.
        finish, error = generation.finish, generation.error
        if usage.finish is not None:
            return None
        if not generation.tokens:
            if error is not None:
                raise error
            return None if finish is None else self._last_delta(None, "", finish)
        token = generation.take()
        self._count(token)
        if token.id in generation.request.stop_ids:
            return self._last_delta(None, "", "end")
        usage.generated_tokens += 1
        text = self._detokenizer.feed(token.id) if self._detokenizer else ""
        if self.stop_string is not None:
            return self._last_delta(token, text, "stop")
        return Delta(token, self._parser.raw_text(text), self._parser.feed(text))

    def _count(self, token: Token) -> None:
        usage = self.usage
        if usage.generated_tokens:
            usage.decode_steps += 1
            usage.decode_seconds += token.seconds
            usage.speculated_tokens += token.is_speculated
        else:
            usage.cached_tokens, usage.prefill_seconds = self._generation.cached_tokens, token.seconds

    def _last_delta(self, token: Token | None, text: str, finish: Finish) -> Delta:
        self.cancel()
        text += self._detokenizer.flush() if self._detokenizer else ""
        self.usage.finish = finish if self.stop_string is None else "stop"
        return Delta(token, self._parser.raw_text(text), self._parser.feed(text) + self._parser.finish())
