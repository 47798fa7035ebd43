"""Gives out the pages of a KV cache to sequences, and describes a step's ragged batch to the model."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.nn.cache import MAX_CHUNK, PAGE_SIZE, CacheLayout, pool_inputs

NO_PAGE = -1
"""The block table's entry for positions that have no page. Attention fails rather than read it."""


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of the cache."""

    slot: int
    """Its row of the recurrent states."""
    block_tables: dict[int | None, list[int]]
    """For each pool, by its window, the page that holds each `PAGE_SIZE` positions."""
    tokens: list[int] = field(default_factory=list)
    """The tokens that have been through the model."""


class Chunk(NamedTuple):
    """One sequence's part of a step: its next tokens, and how many of the last of them need logits."""

    sequence: CachedSequence
    tokens: Sequence[int]
    keep: int = 1


class BlockManager:
    """Tracks which sequence holds each page and each row of recurrent state.

    The lowest free page is always taken first. The system gives a page memory only when it is first
    written, so the cache takes no more than the most that it has held at once.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self._free_slots = list(range(layout.sequences))
        self._free_pages = {
            x: list(range(layout.sequences * layout.pages_per_sequence(x))) for x in layout.windows
        }
        self._open: set[CachedSequence] = set()

    def open(self) -> CachedSequence:
        """Begin an empty sequence."""
        if not self._free_slots:
            raise ShoalError(f"the cache is full: it has room for {self.layout.sequences} sequences at once")
        sequence = CachedSequence(heapq.heappop(self._free_slots), {x: [] for x in self.layout.windows})
        self._open.add(sequence)
        return sequence

    def close(self, sequence: CachedSequence) -> None:
        """End a sequence, and give back all that it holds."""
        if sequence in self._open:
            self.rewind(sequence, 0)
            self._open.remove(sequence)
            heapq.heappush(self._free_slots, sequence.slot)

    def clear(self) -> None:
        """Empty every open sequence, because the cache's contents are lost."""
        for sequence in self._open:
            self.rewind(sequence, 0)

    def rewind(self, sequence: CachedSequence, length: int) -> int:
        """Cut a sequence back to `length` tokens, and return how many it then has.

        That is none if the cache cannot continue from there: recurrent state cannot be rewound, and neither
        can a window that has given back a page which the next token would see.
        """
        length = min(length, len(sequence.tokens))
        if self.layout.has_recurrent_state and length < len(sequence.tokens):
            length = 0
        for window, table in sequence.block_tables.items():
            if window and length and NO_PAGE in table[max(length + 1 - window, 0) // PAGE_SIZE :]:
                length = 0
        del sequence.tokens[length:]
        for window, table in sequence.block_tables.items():
            while len(table) > math.ceil(length / PAGE_SIZE):
                self._give_back(window, table.pop())
        return length

    def step_inputs(self, chunks: Sequence[Chunk]) -> dict[str, Array]:
        """Take the pages that a step will write, and return the graph's inputs for that step."""
        self._check(chunks)
        lengths = [len(chunk.tokens) for chunk in chunks]
        *starts, _ = itertools.accumulate(lengths, initial=0)
        spans = [range(len(x.sequence.tokens), len(x.sequence.tokens) + len(x.tokens)) for x in chunks]
        inputs: dict[str, list[int] | list[list[int]]] = {
            "tokens": [token for chunk in chunks for token in chunk.tokens],
            "positions": [position for span in spans for position in span],
            "sequence_ids": [row for row, span in enumerate(spans) for _ in span],
            "starts": starts,
            "lengths": lengths,
            "slots": [chunk.sequence.slot for chunk in chunks],
            "output_rows": [
                start + n
                for start, length, x in zip(starts, lengths, chunks)
                for n in range(length - x.keep, length)
            ],
        }
        width = math.ceil(max(span.stop for span in spans) / PAGE_SIZE)
        for window in self.layout.windows:
            tables = [self._grown(x.sequence, window, span.stop) for x, span in zip(chunks, spans)]
            block_table, slot_mapping = pool_inputs(window)
            inputs[block_table] = [table + [NO_PAGE] * (width - len(table)) for table in tables]
            inputs[slot_mapping] = [
                table[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE
                for table, span in zip(tables, spans)
                for n in span
            ]
        return {name: np.array(numbers, np.int32) for name, numbers in inputs.items()}

    def _check(self, chunks: Sequence[Chunk]) -> None:
        if not chunks or len({chunk.sequence for chunk in chunks} & self._open) < len(chunks):
            raise ShoalError("a step takes one chunk from each of one or more open sequences")
        for sequence, tokens, keep in chunks:
            if not 0 < len(tokens) <= MAX_CHUNK or not 0 <= keep <= len(tokens):
                raise ShoalError(
                    f"a chunk has {len(tokens)} tokens and asks for the logits of {keep}: "
                    f"it must have 1 to {MAX_CHUNK}, and ask for no more than it has"
                )
            if (length := len(sequence.tokens) + len(tokens)) > self.layout.capacity:
                raise ShoalError(
                    f"a sequence of {length} tokens exceeds the context of {self.layout.capacity}"
                )

    def _grown(self, sequence: CachedSequence, window: int | None, length: int) -> list[int]:
        """Extend a sequence's block table to `length` tokens, and return it.

        A window's oldest page is given back only when the sequence holds all that it may, so that the
        sequence can be rewound as far as possible.
        """
        table, limit = sequence.block_tables[window], self.layout.pages_per_sequence(window)
        while len(table) * PAGE_SIZE < length:
            if len(table) >= limit:
                oldest, table[-limit] = table[-limit], NO_PAGE
                self._give_back(window, oldest)
            table.append(heapq.heappop(self._free_pages[window]))
        return table

    def _give_back(self, window: int | None, page: int) -> None:
        if page != NO_PAGE:
            heapq.heappush(self._free_pages[window], page)
