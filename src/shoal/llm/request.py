"""What the engine is asked for, and what it gives back: `Request`, `Token`, `Usage` and `Generation`."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.sampling.sampler import SamplingParams

Finish: TypeAlias = Literal["end", "stop", "max_tokens", "context"]

MAX_UNREAD_TOKENS = 64
"""A request is paused while this many of its tokens wait for their consumer."""


class Constraint(Protocol):
    """Holds one reply to a grammar. Its methods run within a step, and may raise a ShoalError."""

    def allowed(self) -> Array | None:
        """A boolean mask of the tokens that may come next, [vocabulary], or None if all may.

        The tokens that end a reply are among them only where the grammar may end.
        """

    def accept(self, token: int) -> None:
        """Move past an allowed token that does not end the reply."""

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice of text. They serve as a draft."""

    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more, so that the reply ends."""


@dataclass(frozen=True)
class Request:
    """A prompt, and how to continue it."""

    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None
    stop_ids: Collection[int] = ()
    constraint: Constraint | None = None
    logprobs: int | None = None
    """If given, each token comes with its log-probability and this many of the likeliest alternatives."""
    on_prompt_logits: Callable[[int, Array], object] | None = None
    """If given, it is called with the logits at every position of the prompt, in order: each time with the
    first position and some rows."""
    use_prefix_cache: bool = True


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()
    """The likeliest tokens with their log-probabilities, from the likeliest down."""
    seconds: float = 0.0
    """The engine's time on this token. For the first, that is the prefill."""
    is_speculated: bool = False
    """Whether it came from the same forward pass as the token before it."""


@dataclass
class Usage:
    """The token counts and timings of one generation so far.

    The timings exclude whatever the caller does between tokens.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """How many of the prompt's tokens were already in the KV cache, from an earlier request."""
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    """The time of the prefill, from receiving the prompt to sampling the first token."""
    decode_steps: int = 0
    """The number of tokens sampled after the first, including one that ended the reply."""
    decode_seconds: float = 0.0
    finish: Finish | None = None
    speculated_tokens: int = 0
    """How many of the `decode_steps` took no forward pass of their own, because a draft was right."""


class Doorbell:
    """How requests wake their engine. Any thread may ring it, as may a finalizer."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.has_rung = self.has_cancellations = False

    def ring(self) -> None:
        with self.changed:
            self.has_rung = True
            self.changed.notify_all()


class Generation:
    """A request in the engine. The engine appends to `tokens`, and one consumer takes them from the left.

    The engine sets `finish` or `error` after the last token. A token that ends the reply is included.
    """

    def __init__(self, request: Request, on_update: Callable[[], object] | None = None) -> None:
        self.request, self.on_update = request, on_update
        self.tokens: deque[Token] = deque()
        self.cached_tokens = 0
        self.prefilled_tokens = 0
        """How much of the prompt is in the KV cache so far."""
        self.finish: Finish | None = None
        self.error: BaseException | None = None
        self.is_cancelled = False
        self.bell: Doorbell | None = None
        """The bell of the engine that has the request. The engine itself would make a reference cycle."""

    @property
    def is_over(self) -> bool:
        return self.finish is not None or self.error is not None or self.is_cancelled

    def take(self) -> Token:
        """Take the oldest unread token."""
        token = self.tokens.popleft()
        if len(self.tokens) == MAX_UNREAD_TOKENS - 1 and self.bell:
            self.bell.ring()
        return token

    def cancel(self) -> None:
        """End the request. The engine's next step frees its pages."""
        if not self.is_over:
            self.is_cancelled = True
            if bell := self.bell:
                bell.has_cancellations = True
                bell.ring()

    def end(self, finish: Finish | None = None, error: Exception | None = None) -> None:
        self.finish, self.error = finish, error
        if self.on_update and not self.is_cancelled:
            self.on_update()


class UnavailableError(ShoalError):
    """The model cannot run for now, through no fault of the request."""
