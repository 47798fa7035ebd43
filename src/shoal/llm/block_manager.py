"""Gives out the pages of a KV cache to sequences, and finds the cached prefixes that they can begin with."""

from __future__ import annotations

import array
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.llm.page_pool import PageKey, PagePool
from shoal.nn.cache import PAGE_SIZE, CacheLayout

NO_PAGE = -1
"""The block table's entry for positions that have no page. Attention fails rather than read it."""
NO_STATE = -1
"""The slot of a sequence without tokens, whose recurrent state is zeros."""


class Checkpoint(NamedTuple):
    """A length that a sequence can be rewound to, and the slot of its recurrent state there."""

    length: int
    slot: int


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of the cache."""

    block_tables: dict[int | None, list[int]]
    """For each pool, by its window, the page that holds each `PAGE_SIZE` positions."""
    tokens: list[int] = field(default_factory=list)
    """The tokens that have been through the model."""
    slot: int = NO_STATE
    """Where the recurrent state after `tokens` is."""
    next_slot: int = NO_STATE
    """Where the next step will write the state."""
    copy_from: dict[int | None, int] = field(default_factory=dict)
    """For each pool, the page from which the first step copies the start of the sequence's last page."""
    checkpoint: Checkpoint | None = None
    known_length: int = 0
    """How much of the prompt earlier sequences had in common with it, even if less could be reused."""
    published: int = 0
    """How many of the tokens are in the prefix cache."""
    hashes: list[bytes] = field(default_factory=lambda: [b""])
    """For each page, a hash of all the tokens before it. They are computed as needed."""


class BlockManager:
    """Tracks which sequences hold each page and each slot of recurrent state.

    Sequences share whole pages, and copy a partly matching one. A recurrent state cannot be rewound, so a
    hybrid model can begin only where a snapshot of the state was published.

    `frugal` keeps the prefix cache within the memory that one full sequence takes, or that running sequences
    have taken at once.
    """

    def __init__(self, layout: CacheLayout, *, frugal: bool = False) -> None:
        self.layout, self._frugal = layout, frugal
        self.clear()

    def clear(self) -> None:
        """Forget all sequences and all that is cached."""
        layout = self.layout
        retained = layout._replace(sequences=1, tokens=0) if self._frugal else layout
        self.pools = {x: PagePool(layout.pages(x), retained.pages(x)) for x in layout.windows}
        self.states = PagePool(layout.slots, retained.slots) if layout.has_recurrent_state else None

    def open(self, prompt: Sequence[int] = ()) -> CachedSequence:
        """Begin a sequence with as much of `prompt` as is cached.

        Unless the sequence runs in the very next step, it must be closed: it does not hold `copy_from`.
        """
        sequence = CachedSequence({x: [] for x in self.pools}, list(prompt))
        keys = [_key(sequence, min(end, len(prompt))) for end in _page_ends(len(prompt))]
        matches = {x: [pool.best_match(key) for key in keys] for x, pool in self.pools.items()}
        lengths = [
            min((x[page][0] for x in matches.values()), default=PAGE_SIZE) for page in range(len(keys))
        ]
        known = max((page * PAGE_SIZE + n for page, n in enumerate(lengths) if n), default=0)
        length, slot = self._longest_usable(keys, matches, lengths)
        whole = length // PAGE_SIZE
        del sequence.tokens[length:], sequence.hashes[whole + 1 :]
        sequence.published, sequence.known_length = length, known
        for window, pool in self.pools.items():
            first, pages = _first_page(window, length), [page for _, page in matches[window]]
            sequence.block_tables[window] = [NO_PAGE] * first + list(map(pool.share, pages[first:whole]))
            if length % PAGE_SIZE:
                sequence.copy_from[window] = pages[whole]
        if self.states and length:
            sequence.slot = sequence.next_slot = self.states.share(slot)
        return sequence

    def cached_length(self, prompt: Sequence[int]) -> int:
        """About how much of a prompt is cached, in whole pages. Any thread may ask."""
        sequence, pools = CachedSequence({}, list(prompt)), list(self.pools.values())
        keys = ((end, _key(sequence, end)) for end in range(PAGE_SIZE, len(prompt) + 1, PAGE_SIZE))
        return max(
            (end for end, x in keys if all(x.tokens in y.following(x.prefix) for y in pools)), default=0
        )

    def close(self, sequence: CachedSequence) -> None:
        """End a sequence. What it has published stays cached, and its last pages are the first to go."""
        self._drop_checkpoint(sequence)
        for window, table in sequence.block_tables.items():
            self._truncate(window, table, 0)
        self._set_slots(sequence, NO_STATE)

    def has_room(self, demands: Sequence[tuple[CachedSequence, int]]) -> bool:
        """Whether all these sequences could grow to these lengths."""
        for window, pool in self.pools.items():
            needed, limit = 0, self.layout.pages_per_sequence(window)
            for sequence, length in demands:
                table = sequence.block_tables[window]
                needed += min(_page_count(length) - len(table), limit - len(table) + table.count(NO_PAGE))
            if needed > pool.available:
                return False
        return True

    def reserve(self, sequence: CachedSequence, count: int, *, rewindable: bool = False) -> bool:
        """Take what a step needs to add `count` tokens to a sequence, or return False if there is no room.

        With `rewindable`, `rewind` can later undo this step and those after it.
        """
        length = len(sequence.tokens)
        if rewindable and sequence.checkpoint is None:
            sequence.checkpoint = Checkpoint(length, sequence.slot)
            if self.states and sequence.slot != NO_STATE:
                self.states.share(sequence.slot)
            if not (has_room := self.reserve(sequence, count)):
                self._drop_checkpoint(sequence)
            return has_room
        oldest = sequence.checkpoint.length if sequence.checkpoint else length
        pages = _page_count(length + count)
        short = {window: table for window, table in sequence.block_tables.items() if len(table) < pages}
        for window, table in short.items():
            self._slide(window, table, pages, oldest)
            if pages - len(table) > self.pools[window].available:
                return False
        for window, table in short.items():
            table += [self.pools[window].take() for _ in range(pages - len(table))]
        states = self.states
        if states and (sequence.next_slot == NO_STATE or not states.is_private(sequence.next_slot)):
            if not states.available:
                return False
            sequence.next_slot = states.take()
        return True

    def advance(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Record that a step has added these tokens."""
        sequence.tokens += tokens
        sequence.copy_from = {}
        if self.states:
            self._set_slots(sequence, sequence.next_slot)

    def rewind(self, sequence: CachedSequence, length: int) -> None:
        """Keep at most `length` tokens, and drop the sequence's checkpoint, which must not be past that.

        A sequence with recurrent state keeps all its tokens, or else goes back to the checkpoint.
        """
        if length < len(sequence.tokens):
            assert sequence.checkpoint and sequence.checkpoint.length <= length
            if self.states:
                (length, slot), sequence.checkpoint = sequence.checkpoint, None
                self._set_slots(sequence, slot)
            del sequence.tokens[length:]
            for window, table in sequence.block_tables.items():
                self._truncate(window, table, _page_count(length))
        self._drop_checkpoint(sequence)

    def publish(self, sequence: CachedSequence, *, snapshot: bool) -> None:
        """Let later sequences begin with this one's tokens. `snapshot` keeps its recurrent state too."""
        length = len(sequence.tokens)
        if sequence.published < length:
            for page in range(sequence.published // PAGE_SIZE, _page_count(length)):
                key = _key(sequence, min((page + 1) * PAGE_SIZE, length))
                for window, table in sequence.block_tables.items():
                    if table[page] != NO_PAGE:
                        self.pools[window].publish(table[page], key)
            sequence.published = length
        if snapshot and self.states and length:
            self.states.publish(sequence.slot, _key(sequence, length))

    def _longest_usable(
        self, keys: list[PageKey], matches: dict[int | None, list[tuple[int, int]]], lengths: list[int]
    ) -> tuple[int, int]:
        """The longest prefix that a sequence can continue from, and the slot of its recurrent state.

        `lengths` says how many tokens of each page all pools have.
        """
        gaps = {
            x: [page for page, (n, _) in enumerate(found) if n < PAGE_SIZE] for x, found in matches.items()
        }
        for page, (prefix, tokens) in reversed(list(enumerate(keys))):
            count, slot = lengths[page], NO_STATE
            if self.states:
                snapshots = self.states.following(prefix).items()
                usable = ((len(x), n) for x, n in snapshots if len(x) <= count and x == tokens[: len(x)])
                count, slot = max(usable, default=(0, NO_STATE))
            length = page * PAGE_SIZE + count
            if count and not any(_first_page(x, length) <= gap < page for x in gaps for gap in gaps[x]):
                return length, slot
        return 0, NO_STATE

    def _slide(self, window: int | None, table: list[int], pages: int, oldest: int) -> None:
        """Release the pages that a window has passed, as far as the table needs in order to grow to `pages`.

        The others are kept, so that a prompt which differs a little way back can still be continued.
        """
        if window:
            limit = self.layout.pages_per_sequence(window)
            is_full = pages - len(table) > self.pools[window].available
            end = _first_page(window, oldest) if is_full else min(pages - limit, _first_page(window, oldest))
            for page in range(table.count(NO_PAGE), end):
                self.pools[window].release(table[page])
                table[page] = NO_PAGE

    def _truncate(self, window: int | None, table: list[int], pages: int) -> None:
        while len(table) > pages:
            if (page := table.pop()) != NO_PAGE:
                self.pools[window].release(page)

    def _set_slots(self, sequence: CachedSequence, slot: int) -> None:
        """Make `slot`, which the caller holds, the sequence's only slot."""
        if self.states:
            for old in {sequence.slot, sequence.next_slot} - {slot, NO_STATE}:
                self.states.release(old)
        sequence.slot = sequence.next_slot = slot

    def _drop_checkpoint(self, sequence: CachedSequence) -> None:
        if self.states and sequence.checkpoint and sequence.checkpoint.slot != NO_STATE:
            self.states.release(sequence.checkpoint.slot)
        sequence.checkpoint = None


def _page_count(length: int) -> int:
    return -(-length // PAGE_SIZE)


def _page_ends(length: int) -> range:
    return range(PAGE_SIZE, length + PAGE_SIZE, PAGE_SIZE)


def _first_page(window: int | None, position: int) -> int:
    """The first page that the token at a position attends to."""
    return max(position + 1 - window, 0) // PAGE_SIZE if window else 0


def _key(sequence: CachedSequence, length: int) -> PageKey:
    """The key of the page in which a sequence's first `length` tokens end."""
    page, hashes, tokens = (length - 1) // PAGE_SIZE, sequence.hashes, sequence.tokens
    while len(hashes) <= page:
        earlier = array.array("i", tokens[(len(hashes) - 1) * PAGE_SIZE : len(hashes) * PAGE_SIZE])
        hashes.append(hashlib.sha256(hashes[-1] + earlier.tobytes()).digest())
    return PageKey(hashes[page], tuple(tokens[page * PAGE_SIZE : length]))
