"""The `cpu` device on another library's OpenMP threads.

Idle threads spin for milliseconds, OpenMP's and the pool's alike. A program that takes turns with such a
library would share its cores with the other's spinning threads, and leave its own to do the same in return.
So here a run is one parallel region, whose threads take the seats of a pool that has no threads of its own.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os

import numpy as np

from shoal.backends.base import Executable
from shoal.backends.cpu import CpuBackend, capabilities
from shoal.backends.cpu.entry_point import CallField, EntryFunction
from shoal.backends.cpu.executable import CpuExecutable
from shoal.backends.cpu.target_machine import host_machine
from shoal.backends.cpu.thread_pool import LINE, PoolCode, PoolField, native, spin_count
from shoal.backends.launch_reports import report
from shoal.compiler.pipeline import LaunchPlan, make_launch_plan
from shoal.ir import Array, DType, Graph
from shoal.kernels.lang.builder import Builder, memory_at
from shoal.kernels.lang.expr import Expr

_LEAST_SHARED_WORK = 1 << 18
"""Operations and bytes. A smaller run takes less time than the threads would to join it and leave."""


class OpenMpField(enum.IntEnum):
    """The words that describe the threads. Their pool follows them."""

    TAKEN = 0
    THREADS = 1
    GUEST = 2
    START = 3
    END = 4
    THREAD_NUMBER = 5
    DONE = LINE
    POOL = 2 * LINE


_FUNCTIONS = {
    OpenMpField.START: "GOMP_parallel_start",
    OpenMpField.END: "GOMP_parallel_end",
    OpenMpField.THREAD_NUMBER: "omp_get_thread_num",
}


class OpenMpBackend(CpuBackend):
    """Uses the OpenMP that a shared library is linked with. If there is none, this is plain `cpu`."""

    def __init__(self, threads: int, library: str) -> None:
        super().__init__(threads, self.devices("cpu")[0])
        self._team = _team(library, threads) if threads > 1 else None

    def compile(self, graph: Graph) -> Executable:
        if self._team is None:
            return super().compile(graph)
        plan = make_launch_plan(graph, capabilities(host_machine().target))
        return CpuExecutable(plan, 1) if _is_small(plan) else _OnTeam(plan, self.threads, self._team)


def _is_small(plan: LaunchPlan) -> bool:
    reports = (report("", launch, {}) for launch in plan.launches)
    return not plan.is_dynamic and sum(each.flops + each.bytes for each in reports) < _LEAST_SHARED_WORK


class _OnTeam(CpuExecutable):
    def __init__(self, plan: LaunchPlan, threads: int, team: Array) -> None:
        self._team = team
        super().__init__(plan, threads)

    def _entry_function(self) -> EntryFunction:
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        self._entry.call[CallField.POOL] = self._team[OpenMpField.POOL :].ctypes.data
        return functools.partial(signature(native(region)), self._team.ctypes.data, self._entry.function)


@functools.cache
def _team(library: str, threads: int) -> Array | None:
    try:
        functions = {field: getattr(ctypes.CDLL(library), name) for field, name in _FUNCTIONS.items()}
    except (AttributeError, OSError):
        return None
    block = np.zeros(OpenMpField.POOL + PoolField.SEATS + (threads + 1) * LINE, np.int64)
    team = block[-block.ctypes.data // 8 % LINE :]
    team[[OpenMpField.THREADS, OpenMpField.GUEST]] = threads, native(guest)
    for field, function in functions.items():
        team[field] = ctypes.cast(function, ctypes.c_void_p).value or 0
    team[OpenMpField.POOL :][[PoolField.STARTED, PoolField.THREADS, PoolField.SPIN_COUNT]] = (
        1,
        threads,
        spin_count(threads),
    )
    # A forked child lacks the threads, and OpenMP would wait for them for ever. It runs alone.
    os.register_at_fork(after_in_child=functools.partial(team.put, OpenMpField.TAKEN, 1))
    return team


def region(k: Builder) -> None:
    """`function(inputs)` with the threads in their seats. In Python, Ctrl-C could leave the region open."""
    address, function, inputs = (k.scalar_parameter() for _ in range(3))
    team = memory_at(address)
    is_free = k.atomic("exchange", team, OpenMpField.TAKEN, 1).eq(0)
    with k.when(is_free):
        k.store(team, OpenMpField.DONE, 0)
        k.call(
            k.load(team, OpenMpField.START),
            k.load(team, OpenMpField.GUEST),
            address,
            k.load(team, OpenMpField.THREADS),
        )
    outputs = k.call("PyObject_CallOneArg", function, inputs)
    with k.when(is_free):
        k.atomic("exchange", team, OpenMpField.DONE, 1)
        k.call(k.load(team, OpenMpField.END))
        k.atomic("exchange", team, OpenMpField.TAKEN, 0)
    k.finish(outputs)


def guest(k: Builder) -> None:
    """An OpenMP thread's part in a run."""
    team = memory_at(address := k.scalar_parameter())
    pool = PoolCode(k, address + 8 * OpenMpField.POOL)
    seat = k.call(k.load(team, OpenMpField.THREAD_NUMBER), returns=DType.int32).to(DType.int64)

    def leave_if_done() -> None:
        with k.when(k.atomic("load", team, OpenMpField.DONE).ne(0)):
            k.finish()

    with k.repeat():
        seen = k.atomic("load", pool.words, PoolField.GENERATION)
        pool.work(seat, lambda: None)

        def launched() -> Expr:
            leave_if_done()
            return k.atomic("load", pool.words, PoolField.GENERATION).ne(seen)

        pool.spin(launched, lambda: None)
