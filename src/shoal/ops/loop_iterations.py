"""Carrying out a loop. Once its shapes are steady, a device that can take many turns at a time does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shoal.ir import Array, Graph
from shoal.ops.control_flow import HostOpError, RunSubgraph, TakeTurns
from shoal.system import require_memory

_MOST_TURNS_AT_ONCE = 4096
_MOST_BYTES_AT_ONCE = 16 << 20
_ARRAY_BYTES = 256
"""What Python holds for an array, apart from its elements."""


def run_loop(
    run: RunSubgraph,
    body: Graph,
    most: int,
    flag: bool,
    carried: Sequence[Array],
    scanned: Sequence[Array],
    rest: Sequence[Array],
    *,
    numbered: bool = True,
) -> list[Array | None]:
    """The last carried values, and then the collected rows, or None where there are none.

    A body that is `numbered` takes the number of the turn first.
    """
    turn, end, take_turns = 0, min([most, *map(len, scanned)]), run.in_turns(body)
    collected = _Rows(len(body.outputs) - 1 - len(carried))
    while flag and turn < end:
        number = [np.array(turn)] if numbered else []
        going, *results = run.once(body, [*number, *carried, *(x[turn, ...] for x in scanned), *rest])
        is_steady = all(x.shape == y.shape for x, y in zip(carried, results))
        turn, flag, carried, rows = turn + 1, bool(going), results[: len(carried)], results[len(carried) :]
        collected.add([row[None] for row in rows])
        room = _MOST_BYTES_AT_ONCE // (1 + sum(row.nbytes for row in rows))
        count = min(end - turn, _MOST_TURNS_AT_ONCE, room)
        if take_turns and flag and is_steady and count > 1:
            numbers = [np.arange(turn, turn + count)] if numbered else []
            others = [*(x[turn : turn + count] for x in scanned), *(x[None] for x in rest)]
            taken, flag, carried, blocks = _at_once(take_turns, count, numbers, carried, others, rows)
            collected.add(blocks)
            turn += taken
    return [*carried, *collected.joined()]


def _at_once(
    take_turns: TakeTurns,
    count: int,
    before: Sequence[Array],
    carried: Sequence[Array],
    after: Sequence[Array],
    like: Sequence[Array],
) -> tuple[int, bool, list[Array], list[Array]]:
    """How many turns were taken, the flag and the carried values after them, and their rows.

    The other inputs come `before` and `after` the carried ones, with the rows that the turns go round.
    A turn that fails is not counted, so the caller meets its error in taking it again.
    """
    pairs = [np.broadcast_to(x, (2, *x.shape)).copy() for x in carried]
    flags = np.ones(1 + count, bool)
    blocks = [np.empty((count, *row.shape), row.dtype) for row in like]
    inputs = [*before, *pairs, *after]
    taken = take_turns(inputs, [flags[1:], *(pair[::-1] for pair in pairs), *blocks], count)
    return taken, bool(flags[taken]), [pair[taken % 2, ...] for pair in pairs], [x[:taken] for x in blocks]


class _Rows:
    """Blocks of rows for each of several results."""

    def __init__(self, results: int) -> None:
        self._blocks: list[list[Array]] = [[] for _ in range(results)]
        self._bytes = self._allowed = 0

    def add(self, blocks: Sequence[Array]) -> None:
        for earlier, block in zip(self._blocks, blocks):
            if earlier and block.shape[1:] != earlier[0].shape[1:]:
                raise HostOpError("the rows that a loop collects differ in shape")
            earlier.append(block)
            self._bytes += block.nbytes + _ARRAY_BYTES
        if self._bytes > self._allowed:
            self._allowed = 2 * self._bytes
            require_memory(2 * self._allowed, "a loop's rows")  # they are held twice while they are joined

    def joined(self) -> list[Array | None]:
        return [np.concatenate(blocks) if blocks else None for blocks in self._blocks]
