"""Drafts by a smaller language model with the same vocabulary."""

from __future__ import annotations

import bisect
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.ir import Array
from shoal.llm.block_manager import CachedSequence
from shoal.llm.runner import Chunk, ModelRunner
from shoal.llm.sequence import SequenceState
from shoal.llm.speculation.acceptance import AcceptanceRates, Draft
from shoal.nn.cache import MAX_CHUNK

_CONFIDENCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
"""The bounds between the kinds of guess, by the draft model's own probability of its token."""
_PRIORS = (0.25, 0.4, 0.5, 0.62, 0.75, 0.85, 0.92, 0.97)
_PREFILL_ROW_COST = 0.15
"""About what one token of a prompt costs the draft model, as a fraction of a decode step."""


@dataclass
class _Follower:
    """The draft model's copy of a sequence, and its latest guesses."""

    cached: CachedSequence
    guesses: list[tuple[int, int]] = field(default_factory=list)
    """Each token with its kind. The first was a guess at position `guessed_at`."""
    guessed_at: int = 0


class DraftModel:
    """Decodes greedily ahead of the sequences, in a cache of its own."""

    def __init__(self, runner: ModelRunner, vocabulary: int, relative_size: float) -> None:
        """`vocabulary` is the number of token ids that both models have."""
        self.runner, self._vocabulary, self._relative_size = runner, vocabulary, relative_size
        self._followers: dict[SequenceState, _Follower] = {}
        self._acceptance = {is_sampled: AcceptanceRates(_PRIORS) for is_sampled in (False, True)}
        self._overall = AcceptanceRates([0.65])
        self._step_times: deque[float] = deque(maxlen=9)
        self.steps = 0
        """The number of steps that it has drafted in."""

    @property
    def acceptance(self) -> float:
        """The share of recent guesses that were right."""
        return self._overall.rates[0]

    def step_seconds(self, plain_seconds: float) -> float:
        """The time of one of its steps. Until that is known, it is estimated from the main model's."""
        return statistics.median_low(self._step_times or [plain_seconds * self._relative_size])

    def catch_up_steps(self, sequences: Sequence[SequenceState]) -> float:
        """What it would cost to read the tokens that the draft model has not seen, in steps."""
        seen = (
            len(x.cached.tokens)
            if (x := self._followers.get(each))
            else self.runner.blocks.cached_length(each.tokens)
            for each in sequences
        )
        return _PREFILL_ROW_COST * (sum(len(each.tokens) for each in sequences) - sum(seen))

    def draft(
        self, limits: Mapping[SequenceState, int], is_worth_more: Callable[[list[Draft]], bool]
    ) -> dict[SequenceState, Draft]:
        """Guess up to so many tokens for each sequence, a step at a time, while `is_worth_more` says so."""
        drafts, going = {x: self._standing_guesses(x, limit) for x, limit in limits.items()}, list(limits)
        room = {x: min(limits[x], self.runner.blocks.layout.capacity + 1 - len(x.tokens)) for x in limits}
        while going := [x for x in going if len(drafts[x].tokens) < room[x]]:
            if not is_worth_more([drafts[x] for x in going]):
                break
            chunks = {x: chunk for x in going if (chunk := self._next_chunk(x, drafts[x]))}
            going, started = list(chunks), time.perf_counter()
            for sequence, row in zip(going, self.runner.step(list(chunks.values())) if chunks else ()):
                self._guess(sequence, row[: self._vocabulary], drafts[sequence])
            if chunks and all(len(chunk.tokens) <= 2 for chunk in chunks.values()):
                self._step_times.append(time.perf_counter() - started)
            self.steps += bool(chunks)
        return drafts

    def forget(self, sequence: SequenceState) -> None:
        if sequence in self._followers:
            cached = self._settle(sequence)
            if sequence.request.use_prefix_cache:
                self.runner.blocks.publish(cached, snapshot=True)
            self.runner.blocks.close(cached)
            del self._followers[sequence]

    def reset(self) -> None:
        self._followers.clear()
        self.runner.blocks.clear()

    def _standing_guesses(self, sequence: SequenceState, limit: int) -> Draft:
        """The earlier guesses that are still ahead of a sequence, if all those before them were right."""
        draft = Draft([], [])
        if follower := self._followers.get(sequence):
            sampled = sequence.tokens[follower.guessed_at :]
            if [token for token, _ in follower.guesses[: len(sampled)]] == sampled:
                for token, kind in follower.guesses[len(sampled) :][:limit]:
                    self._extend(sequence, draft, token, kind)
        return draft

    def _next_chunk(self, sequence: SequenceState, draft: Draft) -> Chunk | None:
        if not draft.tokens:
            return self._catch_up(sequence)
        cached = self._followers[sequence].cached
        return (
            Chunk(cached, draft.tokens[-1:])
            if self.runner.blocks.reserve(cached, 1, rewindable=True)
            else None
        )

    def _catch_up(self, sequence: SequenceState) -> Chunk | None:
        """Read all but the last chunk of a sequence's new tokens, and return that, if there is room."""
        blocks = self.runner.blocks
        if sequence not in self._followers:
            for idle in [x for x in self._followers if not x.is_running]:
                self.forget(idle)
            self._followers[sequence] = _Follower(blocks.open(self._known(sequence.tokens[:-2])))
        cached = self._settle(sequence)
        while True:
            tokens = self._known(sequence.tokens[len(cached.tokens) :][:MAX_CHUNK])
            if not blocks.reserve(cached, len(tokens)):
                self.forget(sequence)
                return None
            is_last = len(cached.tokens) + len(tokens) == len(sequence.tokens)
            if cached.copy_from and is_last:  # the copy cannot wait for other sequences' steps
                tokens, is_last = tokens[:-1], False
            if is_last:
                return Chunk(cached, tokens)
            self.runner.step([Chunk(cached, tokens, keep=0)])

    def _settle(self, sequence: SequenceState) -> CachedSequence:
        """Learn from the latest guesses, and drop the wrong ones from the cache."""
        follower, right = self._followers[sequence], 0
        acceptance = self._acceptance[sequence.request.sampling.temperature > 0]
        for (token, kind), actual in zip(follower.guesses, sequence.tokens[follower.guessed_at :]):
            acceptance.record(kind, token == actual)
            self._overall.record(0, token == actual)
            if token != actual:
                break
            right += 1
        if follower.guesses:
            length = max(min(follower.guessed_at + right, len(sequence.tokens) - 1), follower.guessed_at)
            self.runner.blocks.rewind(follower.cached, length)
        follower.guesses, follower.guessed_at = [], len(sequence.tokens)
        return follower.cached

    def _guess(self, sequence: SequenceState, logits: Array, draft: Draft) -> None:
        token = int(logits.argmax())
        with np.errstate(all="ignore"):
            kind = bisect.bisect(_CONFIDENCES, 1 / np.exp(logits - logits[token]).sum())
        self._followers[sequence].guesses.append((token, kind))
        self._extend(sequence, draft, token, kind)

    def _extend(self, sequence: SequenceState, draft: Draft, token: int, kind: int) -> None:
        rate = self._acceptance[sequence.request.sampling.temperature > 0].rates[kind]
        draft.tokens.append(token)
        draft.chances.append(rate * (draft.chances[-1] if draft.chances else 1))

    def _known(self, tokens: list[int]) -> list[int]:
        """The tokens, with any that the draft model's vocabulary lacks replaced."""
        return [token if token < self._vocabulary else 0 for token in tokens]
