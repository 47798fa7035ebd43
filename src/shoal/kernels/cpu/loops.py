"""Loop helpers for CPU schedules: splitting work into tasks, vector loops with a tail, and Ctrl-C polling."""

from __future__ import annotations

from collections.abc import Iterator

from shoal.kernels.cpu.builder import FAULT_FIELDS, KernelBuilder
from shoal.kernels.lang.expr import Expr, Index, cdiv, imax, imin, prefix_mask, select

TASKS_PER_THREAD = 16
"""How many tasks a launch aims to give each thread, so that others can steal from one that is
slow or late."""
_MAX_TASK_COST = 1 << 28
"""The default cap on one task's cost. A run notices Ctrl-C between tasks, so tasks must stay short."""
_MAX_TASKS = 1 << 30
POLL_FUNCTION, POLL_ARGUMENT = FAULT_FIELDS + 1, FAULT_FIELDS + 2
"""The words after the fault record that hold a callback and its argument. A kernel calls it to ask whether
Ctrl-C has stopped the run."""


def stop_if_interrupted(k: KernelBuilder, due: Expr) -> None:
    """Emit a poll, taken when `due` is true, that returns from the kernel if a signal handler has raised.
    This is for loops in which a single task can run for long."""
    if k.target.has_signals:
        with k.when(due):
            with k.when(k.call(*(k.load(k.fault_record, n) for n in (POLL_FUNCTION, POLL_ARGUMENT))).ne(0)):
                k.ret()


def vector_loop(
    k: KernelBuilder, start: Index, stop: Index, lanes: int, no_tail: bool = False
) -> Iterator[tuple[Index, Expr | None]]:
    """Emit a loop over full vectors and then a masked tail, yielding the position and the mask for each.

    `no_tail` promises that the range is a multiple of `lanes`.
    """
    tail = 0 if no_tail else (stop - start) % lanes
    with k.loop(start, stop - tail, lanes) as position:
        yield position, None
    if isinstance(tail, Expr) or tail:
        with k.when(tail > 0):
            yield stop - tail, prefix_mask(tail, lanes)


def task_range(
    k: KernelBuilder, items: Index, cost: Index, min_cost: int, max_cost: int = _MAX_TASK_COST
) -> tuple[Index, Index]:
    """Partition `items` of equal `cost` into tasks, and return the range of items of the task being run.

    A task costs about `min_cost` or more, to repay its scheduling. Tasks with one extra item are spread
    evenly among the rest, so that each thread's contiguous range of tasks holds about as many items.
    """
    cost = imax(cost, 1)
    balanced = imin(items // (k.threads * TASKS_PER_THREAD), max_cost // cost)
    tasks = imin(cdiv(items, imax(cdiv(min_cost, cost), balanced)), _MAX_TASKS)
    count = k.pin(select(k.threads > tasks, tasks, imin(cdiv(tasks, k.threads) * k.threads, items)))
    task = k.task(count)
    each, rest = k.pin(items // count), k.pin(items % count)
    return task * each + task * rest // count, (task + 1) * each + (task + 1) * rest // count
