"""Runs a compiled language model's prefill and decode steps, and tracks which tokens its KV cache holds."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from shoal import progress
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.runtime.program import Program

if TYPE_CHECKING:
    from shoal.mesh import Pipeline

T = TypeVar("T")
Recover: TypeAlias = "Callable[[ShoalError], Pipeline]"
"""A function that handles a failed run. It returns a replacement program with an empty KV cache, or
raises."""

PREFILL_CHUNK = 512
"""The most tokens in one forward pass. Longer prompts are prefilled in chunks, to bound activation memory."""


class ModelRunner:
    """Computes logits for token sequences, reusing the longest prefix that is in the KV cache.

    Every call passes its whole sequence, so calls for different sequences may interleave.
    """

    def __init__(
        self,
        program: Program | Pipeline,
        vocabulary: int,
        is_recurrent: bool = False,
        recover: Recover | None = None,
    ) -> None:
        self.program, self._is_recurrent, self._recover = program, is_recurrent, recover
        self.vocabulary = vocabulary
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def all_logits(self, tokens: list[int]) -> Array:
        """The logits at every position of a sequence, of shape [len(tokens), vocabulary]."""

        def run() -> Array:
            logits = np.empty((len(tokens), self.vocabulary), np.float32)
            self._cached.clear()
            for start in range(0, len(tokens), PREFILL_CHUNK):
                chunk = tokens[start : start + PREFILL_CHUNK]
                logits[start : start + PREFILL_CHUNK] = self._forward(chunk, keep=len(chunk))
            return logits

        return self._with_recovery(run)

    def next_logits(self, tokens: list[int], *, reuse: bool = True) -> tuple[Array, int]:
        """The logits of the token after `tokens`, and how many of `tokens` were reused from the KV cache."""

        def run() -> tuple[Array, int]:
            reused = min(_common_prefix_length(self._cached, tokens), len(tokens) - 1) if reuse else 0
            if self._is_recurrent and reused < len(self._cached):
                reused = 0
            del self._cached[reused:]
            if len(tokens) - reused > PREFILL_CHUNK:
                with progress.task("Reading the prompt", len(tokens) - reused, "tokens") as advance:
                    for start in range(reused, len(tokens) - PREFILL_CHUNK, PREFILL_CHUNK):
                        self._forward(tokens[start : start + PREFILL_CHUNK], keep=0)
                        advance(PREFILL_CHUNK)
            return self._forward(tokens[len(self._cached) :], keep=1)[0], reused

        return self._with_recovery(run)

    def _with_recovery(self, call: Callable[[], T]) -> T:
        """Make a call under the lock. If it fails and `recover` supplies a new program, try again on that."""
        with self._lock:
            while True:
                try:
                    return call()
                except ShoalError as error:
                    if self._recover is None:
                        raise
                    self.program, self._cached = self._recover(error), []

    def _forward(self, tokens: list[int], keep: int) -> Array:
        """Append tokens to the KV cache in one forward pass, and return the logits of the last `keep`."""
        past, kept = np.empty((len(self._cached), 0), np.float32), np.empty((keep, 0), np.float32)
        cached = self._cached
        if self._is_recurrent:  # a step that is interrupted may have advanced some layers' states already
            self._cached = []
        (logits,) = self.program.run({"tokens": np.array(tokens, np.int32), "past": past, "keep": kept})
        cached += tokens
        self._cached = cached
        return logits


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    if a == b[: len(a)]:
        return len(a)
    return next((position for position, (x, y) in enumerate(zip(a, b)) if x != y), len(b))
