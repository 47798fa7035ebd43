"""Products of one left operand, such as attention's queries, keys and values, as a single launch.

Threads then share out all their tasks at once, and wait once. Unlike weights that are joined side by side,
each product keeps its own fused steps and the layout of its result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shoal.backends.cpu.entry_point import words
from shoal.backends.cpu.thread_pool import native
from shoal.compiler.buffers import Buffer
from shoal.compiler.fusion.groups import Launch
from shoal.ir import Array
from shoal.kernels.cpu.builder import COUNT_TASKS
from shoal.kernels.lang.builder import Builder, memory_at
from shoal.kernels.specs.body import body_steps
from shoal.kernels.specs.matmul import MatmulSpec

_MOST_MEMBERS = 8
_KERNEL, _SLOTS, _TASKS = _MEMBER = range(3)
"""A bundle's slots are the number of its members, and then these words for each."""


class FusedLaunchTable:
    """A launch table in which a bundle's first row does all its work, and its other rows have no tasks."""

    def __init__(self, table: Array, launches: Sequence[Launch], places: Mapping[Buffer, int]) -> None:
        self.rows = table.copy()
        self._slots: list[Array] = []
        for first, *rest in find_bundles(launches, places):
            self._fill(first, [table[number] for number in (first, *rest)])
            for number in rest:
                self._fill(number, [])

    def _fill(self, number: int, members: Sequence[Array]) -> None:
        self._slots.append(words([len(members), *(word for row in members for word in (*row, 0))]))
        self.rows[number] = native(bundle), self._slots[-1].ctypes.data


def find_bundles(launches: Sequence[Launch], places: Mapping[Buffer, int]) -> list[list[int]]:
    """Runs of launches that may overlap in time. Buffers with the same place share their memory."""

    def suits(a: Launch, b: Launch) -> bool:
        x, y = a.template, b.template
        if a.loop != b.loop:
            return False
        if not (isinstance(x, MatmulSpec) and isinstance(y, MatmulSpec)) or a.buffers[0] is not b.buffers[0]:
            return False
        for writer, body, other in ((a, x.body, b), (b, y.body, a)):
            written = {places[writer.buffers[body[step].access.buffer]] for step in body_steps(body, "store")}
            if (
                writer.fault_origins
                or writer.changes_state
                or written.intersection(map(places.get, other.buffers))
            ):
                return False
        return True

    runs: list[list[int]] = []
    for number, launch in enumerate(launches):
        if (
            runs
            and len(runs[-1]) < _MOST_MEMBERS
            and all(suits(launches[member], launch) for member in runs[-1])
        ):
            runs[-1].append(number)
        else:
            runs.append([number])
    return [run for run in runs if len(run) > 1]


def bundle(k: Builder) -> None:
    """A kernel whose tasks are those of its members, one after another."""
    task, scratch, slots, frame = (k.scalar_parameter() for _ in range(4))
    before = k.variable(0)
    with k.loop(0, k.load(memory_at(slots))) as number:
        member = memory_at(slots) + (1 + number * len(_MEMBER))
        kernel, own_slots = k.load(member, _KERNEL), k.load(member, _SLOTS)
        with k.when(task.eq(COUNT_TASKS)):
            k.store(member, _TASKS, k.call(kernel, task, scratch, own_slots, frame))
        with k.otherwise(), k.when(task - before.get() < k.load(member, _TASKS)):
            k.finish(k.call(kernel, task - before.get(), scratch, own_slots, frame))
        before.set(before.get() + k.load(member, _TASKS))
    k.finish(before.get())
