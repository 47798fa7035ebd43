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
from shoal.backends.cpu.entry_point import Call
from shoal.backends.cpu.executable import CpuExecutable
from shoal.backends.cpu.target_machine import host_machine
from shoal.backends.cpu.thread_pool import LINE, Field, PoolCode, native, patience
from shoal.backends.launch_reports import report
from shoal.compiler.pipeline import Plan, make_plan
from shoal.ir import Array, DType, Graph
from shoal.kernels.lang.builder import Builder, memory_at
from shoal.kernels.lang.expr import Expr

_LEAST_SHARED_WORK = 1 << 18
"""Operations and bytes. A smaller run takes less time than the threads would to join it and leave."""


class Team(enum.IntEnum):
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
    Team.START: "GOMP_parallel_start",
    Team.END: "GOMP_parallel_end",
    Team.THREAD_NUMBER: "omp_get_thread_num",
}


class OpenMpBackend(CpuBackend):
    """Uses the OpenMP that a shared library is linked with. If there is none, this is plain `cpu`."""

    def __init__(self, threads: int, library: str) -> None:
        super().__init__(threads, self.devices("cpu")[0])
        self._team = _team(library, threads) if threads > 1 else None

    def compile(self, graph: Graph) -> Executable:
        if self._team is None:
            return super().compile(graph)
        plan = make_plan(graph, capabilities(host_machine().target))
        return CpuExecutable(plan, 1) if _is_small(plan) else _OnTeam(plan, self.threads, self._team)


def _is_small(plan: Plan) -> bool:
    reports = (report("", launch, {}) for launch in plan.launches)
    return not plan.is_dynamic and sum(each.flops + each.bytes for each in reports) < _LEAST_SHARED_WORK


class _OnTeam(CpuExecutable):
    def __init__(self, plan: Plan, threads: int, team: Array) -> None:
        super().__init__(plan, threads)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        self._entry.call[Call.POOL] = team[Team.POOL :].ctypes.data
        self._enter_through(
            functools.partial(signature(native(region)), team.ctypes.data, self._entry.function)
        )


@functools.cache
def _team(library: str, threads: int) -> Array | None:
    try:
        functions = {field: getattr(ctypes.CDLL(library), name) for field, name in _FUNCTIONS.items()}
    except (AttributeError, OSError):
        return None
    block = np.zeros(Team.POOL + Field.SEATS + (threads + 1) * LINE, np.int64)
    team = block[-block.ctypes.data // 8 % LINE :]
    team[[Team.THREADS, Team.GUEST]] = threads, native(guest)
    for field, function in functions.items():
        team[field] = ctypes.cast(function, ctypes.c_void_p).value or 0
    team[Team.POOL :][[Field.STARTED, Field.THREADS, Field.PATIENCE]] = 1, threads, patience(threads)
    # A forked child lacks the threads, and OpenMP would wait for them for ever. It runs alone.
    os.register_at_fork(after_in_child=functools.partial(team.put, Team.TAKEN, 1))
    return team


def region(k: Builder) -> None:
    """`function(inputs)` with the threads in their seats. In Python, Ctrl-C could leave the region open."""
    address, function, inputs = (k.scalar_parameter() for _ in range(3))
    team = memory_at(address)
    is_free = k.atomic("exchange", team, Team.TAKEN, 1).eq(0)
    with k.when(is_free):
        k.store(team, Team.DONE, 0)
        k.call(k.load(team, Team.START), k.load(team, Team.GUEST), address, k.load(team, Team.THREADS))
    outputs = k.call("PyObject_CallOneArg", function, inputs)
    with k.when(is_free):
        k.atomic("exchange", team, Team.DONE, 1)
        k.call(k.load(team, Team.END))
        k.atomic("exchange", team, Team.TAKEN, 0)
    k.finish(outputs)


def guest(k: Builder) -> None:
    """An OpenMP thread's part in a run."""
    team = memory_at(address := k.scalar_parameter())
    pool = PoolCode(k, address + 8 * Team.POOL)
    seat = k.call(k.load(team, Team.THREAD_NUMBER), returns=DType.int32).to(DType.int64)

    def leave_if_done() -> None:
        with k.when(k.atomic("load", team, Team.DONE).ne(0)):
            k.finish()

    with k.repeat():
        seen = k.atomic("load", pool.words, Field.GENERATION)
        pool.work(seat, lambda: None)

        def launched() -> Expr:
            leave_if_done()
            return k.atomic("load", pool.words, Field.GENERATION).ne(seen)

        pool.spin(launched, lambda: None)
