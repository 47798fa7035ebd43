"""Chooses the sequences of each step: all that are decoding, and chunks of the prompts being read."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from shoal.llm.block_manager import BlockManager
from shoal.llm.sequence import SequenceState
from shoal.nn.cache import PAGE_SIZE

_SNAPSHOT_MARGINS = (4, 2 * PAGE_SIZE)
"""A hybrid model's state is kept at the page boundaries that are at least this far from a prompt's end. The
next turn of a chat may differ in the last few tokens, and another question in a few dozen."""
_MAX_SCORED_ROWS = 128
"""The longest chunk whose logits are all wanted. A row of logits may take a megabyte."""


class Scheduled(NamedTuple):
    """A sequence, and how many of its pending tokens a step takes. Their pages are reserved."""

    sequence: SequenceState
    length: int


class Scheduler:
    """Admits sequences in order of arrival, as the cache has room for their prompts.

    When a running sequence needs a page and there is none, paused sequences and then the newest ones are
    preempted. Their pages join the prefix cache, so they recompute only what is evicted before they return.
    """

    def __init__(self, blocks: BlockManager, max_running: int) -> None:
        self.blocks, self.max_running, self.preemptions = blocks, max_running, 0
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        """The sequences that hold pages. Both lists are in order of arrival."""
        self._shortest_first = False

    def add(self, sequence: SequenceState) -> None:
        bisect.insort(self.waiting, sequence, key=_arrival)

    def schedule(self, budget: int, shared_budget: int, micro_batches: int = 1) -> list[Scheduled]:
        """Plan a step of at most `budget` tokens of prompts, or `shared_budget` rows if any are decoding.

        It takes one micro-batch of the decodes, among those that are not waiting for an earlier step.
        """
        batch: dict[SequenceState, int] = {}
        active = [x for x in self.running if not x.is_paused][: self.max_running]
        decoding = [x for x in active if x.is_decoding]
        size = math.ceil(len(decoding) / micro_batches)
        for sequence in decoding:
            is_due = sequence.is_running and sequence.pending > 0 and len(batch) < size
            if is_due and self._reserve(sequence, sequence.pending, batch):
                batch[sequence] = sequence.pending
        prefills = [x for x in active if x.is_running and not x.is_decoding]
        if prefills or self.waiting:
            budget = max(shared_budget - len(batch), PAGE_SIZE) if batch else budget
            self._add_prefills(prefills, self.max_running - len(active), budget, batch)
        return [Scheduled(*each) for each in batch.items()]

    def publish(self, sequence: SequenceState) -> None:
        """Offer what a step has added to later requests."""
        if sequence.request.use_prefix_cache:
            self.blocks.publish(sequence.cached, snapshot=len(sequence.cached.tokens) in sequence.snapshots)

    def settle(self, sequence: SequenceState, end: int) -> None:
        """Drop the wrong guesses from the cache, now that the step that ended at `end` has been sampled.

        A later step that is in flight stands if it began with the token that has just been sampled.
        """
        cached, length = sequence.cached, len(sequence.tokens)
        if cached.checkpoint is None or end < cached.checkpoint.length:
            return
        if length == end + 1 <= len(cached.tokens) and cached.tokens[end] == sequence.tokens[end]:
            return
        sequence.epoch += 1
        self.blocks.rewind(cached, max(length - 1, cached.checkpoint.length))
        self.publish(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if sequence.is_running:
            self._close(sequence, keep=sequence.request.use_prefix_cache)
        else:
            self.waiting.remove(sequence)

    def requeue(self, sequence: SequenceState, *, keep: bool) -> None:
        """Take a running sequence's pages away. With `keep`, their contents stay in the prefix cache."""
        self._close(sequence, keep=keep)
        self.add(sequence)

    def reset(self) -> None:
        """Empty the cache, whose contents or records cannot be trusted. All sequences start over."""
        self.waiting, self.running = sorted({*self.waiting, *self.running}, key=_arrival), []
        for sequence in self.waiting:
            sequence.suspend()
        self.blocks.clear()

    def _add_prefills(
        self, prefills: list[SequenceState], places: int, budget: int, batch: dict[SequenceState, int]
    ) -> None:
        """Share a budget of tokens among prompts. Every other step favours the shortest, so that a long
        prompt neither holds up short ones nor starves."""
        candidates = sorted([*prefills, *itertools.islice(self._ready(), max(places, 0))], key=_arrival)
        self._shortest_first = not self._shortest_first
        if self._shortest_first and not any(x.lacks_room for x in candidates):
            candidates.sort(key=lambda x: x.pending)
        may_admit = True
        for sequence in candidates:
            is_new = not sequence.is_running
            if not budget:
                return
            if is_new and not (may_admit and self._admit(sequence, batch)):
                may_admit = may_admit and not sequence.lacks_room
                continue
            if self._reserve(sequence, count := min(budget, self._chunk_limit(sequence)), batch):
                batch[sequence], budget = count, budget - count
            elif is_new:
                self.requeue(sequence, keep=False)

    def _ready(self) -> Iterator[SequenceState]:
        return (sequence for sequence in self.waiting if not sequence.is_paused)

    def _admit(self, sequence: SequenceState, batch: dict[SequenceState, int]) -> bool:
        """Open a sequence on its cached prefix, unless it must or had better wait."""
        while True:
            cached = self.blocks.open(sequence.reusable_tokens)
            prefills = [x for x in self.running if not x.is_decoding]
            demands = [(cached, len(sequence.tokens)), *((x.cached, len(x.tokens)) for x in prefills)]
            sequence.lacks_room = not self.blocks.has_room(demands)
            if not sequence.lacks_room and not _is_being_computed(sequence, len(cached.tokens), prefills):
                break
            self.blocks.close(cached)
            paused = [x for x in self.running if x.is_paused and x not in batch]
            if not (sequence.lacks_room and paused):
                return False
            self._preempt(paused[-1])
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_arrival)
        sequence.begin(cached)
        if self.blocks.states and sequence.request.use_prefix_cache:
            ends = [(len(sequence.tokens) - x) // PAGE_SIZE * PAGE_SIZE for x in _SNAPSHOT_MARGINS]
            sequence.snapshots = {*ends, cached.known_length}
        return True

    def _chunk_limit(self, sequence: SequenceState) -> int:
        done = len(sequence.cached.tokens)
        count = min([sequence.pending, *(end - done for end in sequence.snapshots if end > done)])
        return min(count, _MAX_SCORED_ROWS) if sequence.is_scoring else count

    def _reserve(self, sequence: SequenceState, count: int, batch: dict[SequenceState, int]) -> bool:
        while not self.blocks.reserve(sequence.cached, count):
            others = [x for x in self.running if x not in batch and x is not sequence]
            if not (victims := [x for x in others if x.is_paused or x.arrival > sequence.arrival]):
                return False
            self._preempt(max(victims, key=lambda x: (x.is_paused, x.arrival)))
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        self.preemptions += 1
        self.requeue(sequence, keep=True)

    def _close(self, sequence: SequenceState, *, keep: bool) -> None:
        if keep:
            if checkpoint := sequence.cached.checkpoint:  # drafts are in flight
                self.blocks.rewind(sequence.cached, max(len(sequence.tokens) - 1, checkpoint.length))
            self.blocks.publish(sequence.cached, snapshot=True)
        self.blocks.close(sequence.cached)
        self.running.remove(sequence)
        sequence.suspend()


def _arrival(sequence: SequenceState) -> int:
    return sequence.arrival


def _is_being_computed(sequence: SequenceState, cached: int, prefills: list[SequenceState]) -> bool:
    """Whether a prompt that is being read will soon put another page of this one in the prefix cache."""
    end, reusable = cached + PAGE_SIZE, sequence.reusable_tokens
    return end <= len(reusable) and any(
        x.request.use_prefix_cache and len(x.cached.tokens) < end and x.tokens[:end] == reusable[:end]
        for x in prefills
    )
