"""Loops that several templates share."""

from __future__ import annotations

from collections.abc import Iterator

from shoal.kernels.cpu.builder import FAULT_FIELDS, KernelBuilder
from shoal.kernels.lang.expr import Expr, Index, first_lanes, least, most, pieces, select

TASKS_PER_THREAD = 16
"""Enough that a thread which starts late or runs slowly leaves its share to the others."""
_MOST_TASK_COST = 1 << 28
"""A run notices Ctrl-C between tasks."""
_MOST_TASKS = 1 << 30
POLL_FUNCTION, POLL_ARGUMENT = FAULT_FIELDS + 1, FAULT_FIELDS + 2
"""Where, after the fault record, a kernel finds the function that says whether Ctrl-C has stopped the run."""


def stop_if_interrupted(k: KernelBuilder, due: Expr) -> None:
    """Leave the kernel if a signal handler has raised. For an item of work that can take long by itself."""
    if k.target.has_signals:
        with k.when(due):
            with k.when(k.call(k.load(k._fault, POLL_FUNCTION), k.load(k._fault, POLL_ARGUMENT)).ne(0)):
                k.finish()


def vectors(
    k: KernelBuilder, start: Index, stop: Index, lanes: int, whole: bool = False
) -> Iterator[tuple[Index, Expr | None]]:
    """Yield the position and mask for a loop over full vectors, then for a last, partial one.

    `whole` promises that there is none.
    """
    rest = 0 if whole else (stop - start) % lanes
    with k.loop(start, stop - rest, lanes) as position:
        yield position, None
    if isinstance(rest, Expr) or rest:
        with k.when(rest > 0):
            yield stop - rest, first_lanes(rest, lanes)


def share_out(
    k: KernelBuilder, items: Index, cost: Index, least_cost: int, most_cost: int = _MOST_TASK_COST
) -> tuple[Index, Index]:
    """Split items of equal cost into tasks that are worth a thread's while, and return this task's range.

    The longer tasks are spread among the others, so that each thread's run of them has as many items.
    """
    cost = most(cost, 1)
    even = least(items // (k.threads * TASKS_PER_THREAD), most_cost // cost)
    worthwhile = least(pieces(items, most(pieces(least_cost, cost), even)), _MOST_TASKS)
    count = k.pin(
        select(k.threads > worthwhile, worthwhile, least(pieces(worthwhile, k.threads) * k.threads, items))
    )
    task = k.task(count)
    each, rest = k.pin(items // count), k.pin(items % count)
    return task * each + task * rest // count, (task + 1) * each + (task + 1) * rest // count
