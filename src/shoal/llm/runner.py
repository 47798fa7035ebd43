"""Runs a compiled language model's steps, each on a ragged batch of sequences in its paged cache."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from shoal import progress
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.llm.block_manager import BlockManager, CachedSequence, Chunk
from shoal.nn.cache import MAX_CHUNK, CacheLayout
from shoal.runtime.program import Program

if TYPE_CHECKING:
    from shoal.mesh import Pipeline

T = TypeVar("T")
Recover: TypeAlias = "Callable[[ShoalError], Pipeline]"
"""A function that handles a failed run. It returns a replacement program with an empty KV cache, or
raises."""

PREFILL_CHUNK = MAX_CHUNK
"""The most tokens in one forward pass. Longer prompts are prefilled in chunks, to bound activation memory."""


class ModelRunner:
    """Computes logits for token sequences.

    `step` runs any sequences that the caller has opened in `blocks`, and takes no lock. `all_logits` and
    `next_logits` share one sequence of the runner's own. Each of their calls passes all its tokens, so
    calls for different texts may interleave.
    """

    def __init__(
        self,
        program: Program | Pipeline,
        vocabulary: int,
        layout: CacheLayout,
        recover: Recover | None = None,
    ) -> None:
        self.program, self._recover = program, recover
        self.vocabulary, self.blocks = vocabulary, BlockManager(layout)
        self._lock = threading.Lock()

    def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add a chunk to each of some sequences in one forward pass, and return the logits that the chunks
        ask for, in order, as [rows, vocabulary]."""
        inputs, lengths = self.blocks.step_inputs(chunks), [len(chunk.sequence.tokens) for chunk in chunks]
        try:
            (logits,) = self.program.run(inputs)
            for sequence, tokens, _ in chunks:
                sequence.tokens += tokens
        except BaseException:
            # Keys and values will be written again, but recurrent state may or may not have moved on.
            for chunk, length in zip(chunks, lengths):
                self.blocks.rewind(chunk.sequence, 0 if self.blocks.layout.has_recurrent_state else length)
            raise
        return logits

    def all_logits(self, tokens: list[int]) -> Array:
        """The logits at every position of a sequence, of shape [len(tokens), vocabulary]."""

        def run() -> Array:
            logits = np.empty((len(tokens), self.vocabulary), np.float32)
            self.blocks.rewind(self._sequence, 0)
            for start in range(0, len(tokens), PREFILL_CHUNK):
                chunk = tokens[start : start + PREFILL_CHUNK]
                logits[start : start + PREFILL_CHUNK] = self.step([Chunk(self._sequence, chunk, len(chunk))])
            return logits

        return self._with_recovery(run)

    def next_logits(self, tokens: list[int], *, reuse: bool = True) -> tuple[Array, int]:
        """The logits of the token after `tokens`, and how many of `tokens` were reused from the cache."""

        def run() -> tuple[Array, int]:
            sequence = self._sequence
            shared = min(_common_prefix_length(sequence.tokens, tokens), len(tokens) - 1) if reuse else 0
            reused = self.blocks.rewind(sequence, shared)
            if len(tokens) - reused > PREFILL_CHUNK:
                with progress.task("Reading the prompt", len(tokens) - reused, "tokens") as advance:
                    for start in range(reused, len(tokens) - PREFILL_CHUNK, PREFILL_CHUNK):
                        self.step([Chunk(sequence, tokens[start : start + PREFILL_CHUNK], keep=0)])
                        advance(PREFILL_CHUNK)
            return self.step([Chunk(sequence, tokens[len(sequence.tokens) :])])[0], reused

        return self._with_recovery(run)

    @functools.cached_property
    def _sequence(self) -> CachedSequence:
        return self.blocks.open()

    def _with_recovery(self, call: Callable[[], T]) -> T:
        """Make a call under the lock. If it fails and `recover` supplies a new program, try again on that."""
        with self._lock:
            while True:
                try:
                    return call()
                except ShoalError as error:
                    if self._recover is None:
                        raise
                    self.blocks.clear()
                    self.program = self._recover(error)


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    if a == b[: len(a)]:
        return len(a)
    return next((position for position, (x, y) in enumerate(zip(a, b)) if x != y), len(b))
