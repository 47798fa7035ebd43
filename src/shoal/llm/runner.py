"""Runs a compiled language model's steps, each on a ragged batch of sequences in its paged cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shoal.ir import Array
from shoal.llm.block_manager import NO_PAGE, BlockManager, CachedSequence
from shoal.nn.cache import PAGE_SIZE, pool_inputs
from shoal.runtime.program import Program

if TYPE_CHECKING:
    from shoal.mesh import Pipeline


class Chunk(NamedTuple):
    """One sequence's part of a step: its next tokens, and how many of the last of them need logits."""

    sequence: CachedSequence
    tokens: Sequence[int]
    keep: int = 1


class ModelRunner:
    """A compiled step, with the manager of its cache. It takes no lock."""

    def __init__(self, program: Program | Pipeline, blocks: BlockManager) -> None:
        self.program, self.blocks = program, blocks
        self.is_in_program = False
        """Whether a step is in the program, or failed there. Then the records of the cache are intact."""

    def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add a chunk to each of some sequences in one forward pass, and return the logits that the chunks
        ask for, in order, as [rows, vocabulary]. Room for the chunks must have been reserved."""
        self.is_in_program = True
        (logits,) = self.program.run(step_inputs(chunks))
        self.advance(chunks)
        return logits

    def advance(self, chunks: Sequence[Chunk]) -> None:
        """Record that the program has taken a step."""
        self.is_in_program = False
        for sequence, tokens, _ in chunks:
            self.blocks.advance(sequence, tokens)


def step_inputs(chunks: Sequence[Chunk]) -> dict[str, Array]:
    """The graph's inputs for a step."""
    sequences, lengths = [chunk.sequence for chunk in chunks], [len(chunk.tokens) for chunk in chunks]
    starts = list(itertools.accumulate(lengths, initial=0))
    spans = [range(len(x.tokens), len(x.tokens) + length) for x, length in zip(sequences, lengths)]
    inputs: dict[str, list[int] | list[list[int]]] = {
        "tokens": [token for chunk in chunks for token in chunk.tokens],
        "positions": [position for span in spans for position in span],
        "sequence_ids": [row for row, span in enumerate(spans) for _ in span],
        "starts": starts[:-1],
        "lengths": lengths,
        "slots": [sequence.next_slot for sequence in sequences],
        "sources": [sequence.slot for sequence in sequences],
        "output_rows": [row for end, x in zip(starts[1:], chunks) for row in range(end - x.keep, end)],
    }
    for window in sequences[0].block_tables:
        tables, names = [sequence.block_tables[window] for sequence in sequences], pool_inputs(window)
        width = max(map(len, tables))
        rows = [x[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for x, span in zip(tables, spans) for n in span]
        copied: list[int] = []
        for sequence, table in zip(sequences, tables):
            if sequence.copy_from:
                page, count = divmod(len(sequence.tokens), PAGE_SIZE)
                copied += _first_rows(sequence.copy_from[window], count)
                rows += _first_rows(table[page], count)
        inputs[names.block_table] = [table + [NO_PAGE] * (width - len(table)) for table in tables]
        inputs[names.slot_mapping], inputs[names.copy_sources] = rows, copied
    return {name: np.array(numbers, np.int32) for name, numbers in inputs.items()}


def _first_rows(page: int, count: int) -> range:
    return range(page * PAGE_SIZE, page * PAGE_SIZE + count)
