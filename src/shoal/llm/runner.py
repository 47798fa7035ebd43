"""A compiled model with the record of what its cache holds."""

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
"""Gives a program to go on with, whose cache is empty, or else raises."""

CHUNK = 512
"""The most tokens in one run, which bounds the memory for intermediate results."""


class ModelRunner:
    """Each call names its whole sequence, so calls for different sequences may interleave."""

    def __init__(self, program: Program | Pipeline, vocabulary: int, recover: Recover | None = None) -> None:
        self.program, self._recover = program, recover
        self.vocabulary = vocabulary
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def all_logits(self, tokens: list[int]) -> Array:
        """[len(tokens), vocabulary]."""
        return self._carrying_on(lambda: self._all_logits(tokens))

    def next_logits(self, tokens: list[int], *, reuse: bool = True) -> tuple[Array, int]:
        """[vocabulary] for what follows `tokens`, and how many of those the cache already had."""
        return self._carrying_on(lambda: self._next_logits(tokens, reuse))

    def _carrying_on(self, call: Callable[[], T]) -> T:
        with self._lock:
            while True:
                try:
                    return call()
                except ShoalError as error:
                    if self._recover is None:
                        raise
                    self.program, self._cached = self._recover(error), []

    def _all_logits(self, tokens: list[int]) -> Array:
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        self._cached.clear()
        for start in range(0, len(tokens), CHUNK):
            chunk = tokens[start : start + CHUNK]
            logits[start : start + CHUNK] = self._append(chunk, keep=len(chunk))
        return logits

    def _next_logits(self, tokens: list[int], reuse: bool) -> tuple[Array, int]:
        reused = min(_shared_length(self._cached, tokens), len(tokens) - 1) if reuse else 0
        del self._cached[reused:]
        if len(tokens) - reused > CHUNK:
            with progress.task("Reading the prompt", len(tokens) - reused, "tokens") as advance:
                for start in range(reused, len(tokens) - CHUNK, CHUNK):
                    self._append(tokens[start : start + CHUNK], keep=0)
                    advance(CHUNK)
        return self._append(tokens[len(self._cached) :], keep=1)[0], reused

    def _append(self, tokens: list[int], keep: int) -> Array:
        (logits,) = self.program.run(
            {
                "tokens": np.array(tokens, np.int32),
                "past": np.empty((len(self._cached), 0), np.float32),
                "keep": np.empty((keep, 0), np.float32),
            }
        )
        self._cached += tokens
        return logits


def _shared_length(a: list[int], b: list[int]) -> int:
    if a == b[: len(a)]:
        return len(a)
    return next((position for position, (x, y) in enumerate(zip(a, b)) if x != y), len(b))
