"""`SequenceState`: the engine's record of one request, and the rules by which it takes tokens and ends."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shoal.ir import Array
from shoal.llm.block_manager import CachedSequence
from shoal.llm.request import Finish, Generation, Token
from shoal.llm.sampling import Sampler, log_probabilities

MAX_UNREAD_TOKENS = 64
"""A sequence is paused while this many of its tokens wait for their consumer."""


class SequenceState:
    cached: CachedSequence
    """The sequence's share of the cache, while it is running."""

    def __init__(self, generation: Generation, arrival: int, context: int) -> None:
        self.generation, self.request, self.arrival = generation, generation.request, arrival
        self.tokens = list(self.request.prompt)
        """The prompt, and the tokens generated so far."""
        self.is_running = self.lacks_room = False
        self.snapshots: Collection[int] = ()
        """The lengths at which the recurrent state is to be kept for later requests."""
        self.seconds = 0.0
        """The time of the steps that the sequence has been in since its last token."""
        self._context, self._prompt_length = context, len(self.tokens)
        self._sampler = Sampler(self.request.sampling, self.tokens)
        self._prefill_end = self._scored = 0
        self._has_run = False

    @property
    def is_paused(self) -> bool:
        return len(self.generation.tokens) >= MAX_UNREAD_TOKENS

    @property
    def is_decoding(self) -> bool:
        return self.is_running and len(self.cached.tokens) >= self._prefill_end

    @property
    def is_scoring(self) -> bool:
        """Whether logits of the prompt are still to be given to the request."""
        return self.request.on_prompt_logits is not None and self._scored < self._prompt_length

    @property
    def pending(self) -> int:
        """The number of tokens that have yet to go through the model."""
        return len(self.tokens) - (len(self.cached.tokens) if self.is_running else 0)

    @property
    def remaining(self) -> int:
        """The most tokens that may still be generated. The last one needs no place in the context."""
        limit, room = self.request.max_tokens, self._context + 1 - len(self.tokens)
        return room if limit is None else min(room, self._prompt_length + limit - len(self.tokens))

    @property
    def reusable_tokens(self) -> list[int]:
        """The prefix that may come from the cache. The last token must run, to give the next logits."""
        if self.is_scoring:
            return self.tokens[: self._scored]
        return self.tokens[:-1] if self.request.use_prefix_cache or self._has_run else []

    def begin(self, cached: CachedSequence) -> None:
        if not self._has_run:
            self.generation.cached_tokens = len(cached.tokens)
        self.cached, self._prefill_end = cached, len(self.tokens)
        self.is_running = self._has_run = True

    def score(self, logits: Array) -> None:
        """Pass on the logits of the chunk that has just run, except those given before a preemption."""
        assert self.request.on_prompt_logits
        end = len(self.cached.tokens)
        if end > self._scored:
            self.request.on_prompt_logits(self._scored, logits[self._scored - end :])
            self._scored = end

    def sample(self, logits: Array, draft: Sequence[int]) -> Finish | None:
        """Sample a token from each row of logits, for as long as the tokens are those of the draft.

        Row i + 1 was computed as if token i were the draft's, so it holds only if that is what was sampled.
        Each token is thus drawn exactly as without a draft. Return why the sequence has ended, if it has.
        """
        for position, row in enumerate(logits):
            if finish := self.limit_reached() or self._append(row, is_speculated=position > 0):
                return finish
            if position == len(draft) or self.tokens[-1] != draft[position]:
                break
        return self.limit_reached()

    def limit_reached(self) -> Finish | None:
        if self.remaining > 0:
            return None
        return (
            "max_tokens" if len(self.tokens) - self._prompt_length == self.request.max_tokens else "context"
        )

    def _append(self, logits: Array, *, is_speculated: bool) -> Finish | None:
        request, constraint = self.request, self.request.constraint
        token = self._sampler(logits, constraint.allowed() if constraint else None)
        result = Token(token, seconds=self.seconds, is_speculated=is_speculated)
        if request.logprobs is not None:
            logprob, alternatives = log_probabilities(logits, token, request.logprobs)
            result = result._replace(logprob=logprob, alternatives=alternatives)
        self.tokens.append(token)
        self.generation.tokens.append(result)
        self.seconds = 0.0
        if token in request.stop_ids:
            return "end"
        if constraint:
            constraint.accept(token)
            return "end" if constraint.is_complete() else None
        return None
