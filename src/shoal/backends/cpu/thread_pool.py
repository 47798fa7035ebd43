"""The thread pool, written in the kernel language.

A launch's tasks are dealt out in one contiguous range per thread, which keeps each thread on its own stretch
of memory. A thread takes from the front of its range, then from the back of the others'. The caller waits for
tasks and never for threads, so a thread that is asleep or has no core delays nobody. Idle threads spin
briefly, then sleep. The first parallel launch starts them, in a forked child too.

One run at a time launches on the pool. Any other works on its caller's thread until the pool is free, and
meanwhile one of the pool's threads sleeps to leave it a core.
"""

from __future__ import annotations

import ctypes
import enum
import os
import time
from collections.abc import Callable

from shoal.backends.cpu.codegen import function_module
from shoal.backends.cpu.linker import link, symbol_name
from shoal.backends.cpu.target_machine import host_machine
from shoal.ir import DType
from shoal.kernels.lang.builder import Builder, Memory, address_of, memory_at
from shoal.kernels.lang.expr import Expr, Index, Term, as_expr, least, select
from shoal.system import usable_cores

LINE = 16
"""Words between fields that different threads write: two cache lines, since they are fetched in pairs."""
_IDLE_NANOSECONDS = 2_000_000
_END = 1 << 32
"""A range is one word, end * _END + next, so that one atomic addition takes a task from either side."""


class PoolField(enum.IntEnum):
    """The pool's words. Each thread's `WorkerSlot` follows them."""

    TAKEN = 0
    STARTED = 1
    RUNS = 2
    """How many are in progress, with the pool or without."""
    GENERATION = LINE
    THREADS = LINE + 1
    KERNEL = LINE + 2
    SLOTS = LINE + 3
    FRAME = LINE + 4
    SCRATCH = LINE + 5
    SCRATCH_BYTES = LINE + 6
    CANCELLED = LINE + 7
    SPIN_COUNT = LINE + 8
    ACTIVE = LINE + 9
    """How many threads may work on the launch, its caller included."""
    UNFINISHED = 2 * LINE
    SLEEPERS = 3 * LINE
    SEATS = 4 * LINE


class WorkerSlot(enum.IntEnum):
    RANGE = 0
    ASLEEP = 1
    BELL = 2
    POOL = 3
    NUMBER = 4
    THREAD = 5


def pool_address(threads: int) -> int:
    """The pool that all programs with this many threads share. It is never freed."""
    if threads not in _pools:
        size = 8 * (PoolField.SEATS + threads * LINE)
        address = ctypes.c_void_p()
        if ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 8 * LINE, size):
            raise MemoryError
        assert address.value
        ctypes.memset(address.value, 0, size)
        _pools[threads] = address.value, size
    return _pools[threads][0]


def spin_count(threads: int) -> int:
    """How long a waiting thread spins before it yields its core, which it may then lose for a time slice.

    That is some tens of microseconds, unless the threads outnumber the cores and so wait for one another.
    """
    return 1 << 17 if threads <= usable_cores() else 1 << 8


def native(write: Callable[[Builder], None]) -> int:
    """The address of the function that `write` builds, which stays loaded for good."""
    machine = host_machine()
    name = symbol_name("runtime", write.__name__, machine)

    def source() -> str:
        k = Builder()
        write(k)
        return function_module(k.function, name, machine.target)

    return link(name, source)


def nanoseconds(k: Builder) -> Expr:
    moment = k.local_array(DType.int64, 2)
    k.call("clock_gettime", time.CLOCK_MONOTONIC, address_of(moment), returns=DType.int32)
    return k.load(moment, 0) * 1_000_000_000 + k.load(moment, 1)


class PoolCode:
    """Writes the operations on one pool into a function."""

    def __init__(self, k: Builder, address: Expr) -> None:
        self.k, self.address, self.words = k, address, memory_at(address)

    def get(self, field: PoolField) -> Expr:
        return self.k.load(self.words, field)

    def set(self, field: PoolField, value: Term) -> None:
        self.k.store(self.words, field, value)

    def seat(self, number: Index) -> Memory:
        return self.words + (PoolField.SEATS + number * LINE)

    def start(self, threads: Expr, spins: Expr, worker: Expr) -> None:
        """Start the threads, once. The others take the share of any that the system refuses."""
        k = self.k
        with k.when(self.get(PoolField.STARTED).eq(0)):
            self.set(PoolField.STARTED, 1)
            self.set(PoolField.THREADS, threads)
            self.set(PoolField.SPIN_COUNT, spins)
            with k.loop(1, threads) as number:
                seat, bell = self.seat(number), k.call("PyThread_allocate_lock")
                k.call("PyThread_acquire_lock", bell, 1, returns=DType.int32)
                for field, value in (
                    (WorkerSlot.BELL, bell),
                    (WorkerSlot.POOL, self.address),
                    (WorkerSlot.NUMBER, number),
                ):
                    k.store(seat, field, value)
                handle = address_of(seat + WorkerSlot.THREAD)
                k.call("pthread_create", handle, 0, worker, address_of(seat), returns=DType.int32)

    def launch(self, tasks: Expr, between_tasks: Callable[[], None]) -> None:
        """Run the kernel in the pool's fields, and wait for all its tasks."""
        k, threads = self.k, self.get(PoolField.THREADS)
        self.set(PoolField.UNFINISHED, tasks)
        spare = threads + 1 - k.atomic("load", self.words, PoolField.RUNS)
        self.set(PoolField.ACTIVE, active := least(select(spare > 1, spare, 1), threads))
        with k.loop(0, active) as number:
            first, end = number * tasks // active, (number + 1) * tasks // active
            k.atomic("exchange", self.seat(number), WorkerSlot.RANGE, end * _END + first)
        k.atomic("add", self.words, PoolField.GENERATION, 1)
        with k.when(k.atomic("load", self.words, PoolField.SLEEPERS).ne(0)), k.loop(1, active) as number:
            with k.when(k.atomic("exchange", self.seat(number), WorkerSlot.ASLEEP, 0).ne(0)):
                k.call("PyThread_release_lock", k.load(self.seat(number), WorkerSlot.BELL))
        self.work(as_expr(0), between_tasks)
        self.spin(lambda: k.atomic("load", self.words, PoolField.UNFINISHED).eq(0), between_tasks)

    def work(self, me: Expr, between_tasks: Callable[[], None]) -> None:
        """Run tasks until none is left. Only a claimed task keeps the launch's fields from changing."""
        k, threads, finished = self.k, self.get(PoolField.THREADS), self.k.variable(0)
        with k.loop(0, threads) as distance, k.repeat():
            seat, own = self.seat((me + distance) % threads), as_expr(distance).eq(0)
            with k.when(_is_empty(k.atomic("load", seat, WorkerSlot.RANGE))):
                k.leave()
            claimed = k.atomic("add", seat, WorkerSlot.RANGE, select(own, 1, -_END))
            with k.when(_is_empty(claimed)):
                k.leave()
            task = select(own, claimed & _END - 1, (claimed >> 32) - 1)
            with k.when(k.atomic("load", self.words, PoolField.CANCELLED).eq(0)):
                scratch = self.get(PoolField.SCRATCH) + me * self.get(PoolField.SCRATCH_BYTES)
                k.call(
                    self.get(PoolField.KERNEL),
                    task,
                    scratch,
                    self.get(PoolField.SLOTS),
                    self.get(PoolField.FRAME),
                )
                between_tasks()
            finished.set(finished.get() + 1)
        with k.when(finished.get().ne(0)):
            k.atomic("add", self.words, PoolField.UNFINISHED, -finished.get())

    def await_launch(self, seat: Memory, seen: Expr) -> None:
        k = self.k
        idle_since = k.variable(0)

        def is_active() -> Expr:
            return k.load(seat, WorkerSlot.NUMBER) < k.atomic("load", self.words, PoolField.ACTIVE)

        def launched() -> Expr:
            return k.atomic("load", self.words, PoolField.GENERATION).ne(seen) & is_active()

        def sleep_if_idle() -> None:
            now = nanoseconds(k)
            idle_since.set(select(idle_since.get().eq(0), now, idle_since.get()))
            with k.when((now - idle_since.get() > _IDLE_NANOSECONDS) | ~is_active()):
                k.atomic("exchange", seat, WorkerSlot.ASLEEP, 1)
                k.atomic("add", self.words, PoolField.SLEEPERS, 1)
                # Whoever clears the flag decides: if the launcher did, it rings, and the ring must be taken.
                rung = k.variable(as_expr(True, DType.bool))
                with k.when(launched()):
                    rung.set(k.atomic("exchange", seat, WorkerSlot.ASLEEP, 0).eq(0))
                with k.when(rung.get()):
                    k.call("PyThread_acquire_lock", k.load(seat, WorkerSlot.BELL), 1, returns=DType.int32)
                k.atomic("add", self.words, PoolField.SLEEPERS, -1)

        self.spin(launched, sleep_if_idle)

    def spin(self, done: Callable[[], Expr], now_and_then: Callable[[], None]) -> None:
        k, spins = self.k, self.k.variable(0)
        with k.repeat():
            with k.when(done()):
                k.leave()
            spins.set(spins.get() + 1)
            with k.when(spins.get() >= self.get(PoolField.SPIN_COUNT)):
                spins.set(0)
                k.call("sched_yield", returns=DType.int32)
                now_and_then()


def worker(k: Builder) -> None:
    """A pool thread's whole life."""
    seat = memory_at(k.scalar_parameter())
    pool = PoolCode(k, k.load(seat, WorkerSlot.POOL))
    with k.repeat():
        seen = k.atomic("load", pool.words, PoolField.GENERATION)
        pool.work(k.load(seat, WorkerSlot.NUMBER), lambda: None)
        pool.await_launch(seat, seen)


def _is_empty(tasks: Expr) -> Expr:
    return tasks & _END - 1 >= tasks >> 32


def _forget_threads() -> None:
    for address, size in _pools.values():
        ctypes.memset(address, 0, size)


_pools: dict[int, tuple[int, int]] = {}
os.register_at_fork(after_in_child=_forget_threads)
