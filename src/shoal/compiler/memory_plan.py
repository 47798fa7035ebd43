"""The arena: temporaries whose lives do not overlap share a slot."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shoal.compiler.buffers import Buffer, typical
from shoal.compiler.fusion.groups import CountedLoop, Launch
from shoal.kernels.lang.target import CACHE_LINE

_MOST_WASTE = 1.5
"""A temporary takes no slot more than this many times its size, since a larger one may soon want it."""


@dataclass(eq=False)
class Slot:
    """Its size in a run is that of its largest tenant, so one plan serves all dynamic sizes."""

    occupants: list[Buffer] = field(default_factory=list)
    typical_bytes: int = 0


def plan_arena(launches: Sequence[Launch]) -> list[Slot]:
    steps = list(_uses(launches))
    last_use = {buffer: temporaries for temporaries in steps for buffer in temporaries}
    slots: list[Slot] = []
    free: dict[int, list[Slot]] = {}
    homes: dict[Buffer, Slot] = {}
    for temporaries in steps:
        for buffer in (buffer for buffer in temporaries if buffer not in homes):
            wanted = max(typical(buffer.nbytes), 1)
            slot = _take(free, wanted)
            if slot is None:
                slots.append(slot := Slot())
            slot.occupants.append(buffer)
            slot.typical_bytes = max(slot.typical_bytes, wanted)
            homes[buffer] = slot
        for slot in (homes[buffer] for buffer in temporaries if last_use[buffer] is temporaries):
            free.setdefault(slot.typical_bytes, []).append(slot)
    return slots


def _uses(launches: Sequence[Launch]) -> Iterator[list[Buffer]]:
    """Each launch's temporaries. Those that a loop shares with the rest are also used at both its ends."""
    homes: dict[Buffer, set[CountedLoop | None]] = defaultdict(set)
    for launch in launches:
        for buffer in launch.buffers:
            homes[buffer].add(launch.loop)
    for loop, members in itertools.groupby(launches, lambda launch: launch.loop):
        steps = [[x for x in launch.buffers if x.role in ("temporary", "carried")] for launch in members]
        shared = dict.fromkeys(x for step in steps for x in step if len(homes[x]) > 1) if loop else {}
        yield from (list(shared), *steps, list(shared))


def _take(free: dict[int, list[Slot]], wanted: int) -> Slot | None:
    """The tightest free slot, or the one that must grow least. Of equals, the last freed is in cache."""
    sizes = [size for size, slots in free.items() if slots and size <= wanted * _MOST_WASTE]
    return free[min(sizes, key=lambda size: (size < wanted, abs(size - wanted)))].pop() if sizes else None


def aligned_offsets(start: int, sizes: Iterable[int]) -> list[int]:
    """Where blocks of these sizes begin when each starts a cache line, and then where the last ends."""
    return list(itertools.accumulate((size + -size % CACHE_LINE for size in sizes), initial=start))
