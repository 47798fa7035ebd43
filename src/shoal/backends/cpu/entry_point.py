"""The entry point of a run: a native function that Python calls directly, with the user's dict.

It checks the arrays against a `CallField`, makes the outputs, and walks the launch table with the GIL
released. Passing the same arrays through ctypes would cost more than a small model takes to run.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shoal.backends.cpu.thread_pool import PoolCode, PoolField, nanoseconds, native, worker
from shoal.ir import Array, DType
from shoal.kernels.cpu.builder import COUNT_TASKS, FAULT_FIELDS
from shoal.kernels.lang.builder import Builder, Memory, Variable, address_of, memory_at
from shoal.kernels.lang.expr import Expr, as_expr, select

EntryFunction: TypeAlias = Callable[[Any], list[Array] | None]

_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 100_000_000
SPARES = 2
_METH_O = 8
_READABLE = 0x101  # row-major and aligned
_REUSABLE = 0x505  # also writeable, and the owner of its data

# Words of CPython's object header, and of NumPy's array after it. Both are part of their stable ABIs.
_HEADER = object.__basicsize__ // 8
_REFERENCES, _TYPE = 0, _HEADER - 1
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS, _WEAK_REFERENCES = (_HEADER + word for word in (0, 1, 2, 5, 6, 7))


class CallField(enum.IntEnum):
    """The words that describe a run. The function is bound to an array of them."""

    FRAME = 0
    FAULT = 1
    """The kernels' fault record, followed by the number of the latest launch."""
    INPUTS = 2
    INPUT_COUNT = 3
    OUTPUTS = 4
    OUTPUT_COUNT = 5
    LAUNCHES = 6
    """Rows of: kernel, address of its slots."""
    STRETCHES = 7
    INTERRUPTIBLE = 8
    """How many launches come before the first that changes state."""
    CLOCK = 9
    """Where to add up the nanoseconds of each launch, or 0."""
    POOL = 10
    THREADS = 11
    SCRATCH = 12
    SCRATCH_BYTES = 13
    READY = 14
    """Whether all the rest is filled in, for one set of sizes."""
    WORKER = 15
    NONE = 16
    DICT = 17
    NDARRAY = 18
    EMPTY = 19
    SPIN_COUNT = 20
    STRETCH_COUNT = 21
    POLL = 22
    """The address of `poll`. The words after it are how a run in progress talks to that function."""
    CALLER = 23
    THREAD_STATE = 24
    MAY_STOP = 25
    """Whether no launch has changed state yet."""
    LAST_CHECK = 26
    RAISED = 27


class ArrayField(enum.IntEnum):
    """The words for each of a call's inputs and outputs."""

    KEY = 0
    """An input's name, or an output's arguments for `numpy.empty`."""
    DTYPE = 1
    NDIM = 2
    SHAPE = 3
    SLOT = 4
    SPARES = 5
    """For a large output a list of its latest arrays, or 0. Fresh memory costs a page fault every 4 KiB."""


class LaunchRange(enum.IntEnum):
    """The words for each run of launches: a loop, or what lies between loops and takes one turn."""

    FIRST = 0
    END = 1
    TURNS = 2


class FrameHeader(enum.IntEnum):
    """The words that every frame begins with."""

    FAULT = 0
    THREADS = 1
    TURN = 2


def words(rows: Sequence[Any]) -> Array:
    return np.array(rows, np.int64)


class EntryPoint:
    """`function(inputs)` returns the outputs, or None if the inputs do not match or an index was bad."""

    def __init__(self, fields: Mapping[CallField, int]) -> None:
        objects = {
            CallField.NONE: None,
            CallField.DICT: dict,
            CallField.NDARRAY: np.ndarray,
            CallField.EMPTY: np.empty,
        }
        fields = {
            **fields,
            **{field: id(item) for field, item in objects.items()},
            CallField.WORKER: native(worker),
            CallField.POLL: native(poll),
        }
        self.call = words([fields.get(field, 0) for field in CallField])
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        bind = new(("PyCFunction_NewEx", ctypes.pythonapi))
        self.function: EntryFunction = bind(_definition().ctypes.data, self.call, None)


_NAME = ctypes.create_string_buffer(b"run")


@functools.cache
def _definition() -> Array:
    """A PyMethodDef. Functions point into it for as long as they live, so it is never freed."""
    definition = words([ctypes.addressof(_NAME), native(entry), _METH_O, 0])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, _NAME)))
    return definition


def entry(k: Builder) -> None:
    call = memory_at(k.load(memory_at(k.scalar_parameter()), _DATA))
    inputs = k.scalar_parameter()

    def decline(condition: Expr) -> None:
        with k.when(condition):
            k.call("Py_IncRef", none := k.load(call, CallField.NONE))
            k.finish(none)

    decline(k.load(call, CallField.READY).eq(0))
    _take_inputs(k, call, inputs, decline)
    # Another thread could empty the dict during the run. This list keeps its arrays alive.
    held = k.call("PyDict_Values", inputs)
    outputs = _make_outputs(k, call, held)
    raised = LaunchLoop(k, call).write()
    k.call("Py_DecRef", held)
    failed = k.load(memory_at(k.load(call, CallField.FAULT))).ne(0)
    with k.when(raised | failed):
        k.call("Py_DecRef", outputs)
    with k.when(raised):
        k.finish(0)
    decline(failed)
    k.finish(outputs)


def _matches(k: Builder, call: Memory, row: Memory, found: Expr, flags: int) -> Expr:
    """Whether an object is a plain array with these flags, and the dtype and shape in a row."""
    array, same = memory_at(found), k.variable(as_expr(False, DType.bool))
    with k.when(k.load(array, _TYPE).eq(k.load(call, CallField.NDARRAY))):
        ndim, shape = k.load(row, ArrayField.NDIM), memory_at(k.load(row, ArrayField.SHAPE))
        usable = (k.load(array, _FLAGS) & flags).eq(flags) & k.load(array, _DTYPE).eq(
            k.load(row, ArrayField.DTYPE)
        )
        same.set(usable & (k.load(array, _NDIM) & 0xFFFFFFFF).eq(ndim))
        with k.when(same.get()), k.loop(0, ndim) as axis:
            same.set(same.get() & k.load(memory_at(k.load(array, _SHAPE)), axis).eq(k.load(shape, axis)))
    return same.get()


def _take_inputs(k: Builder, call: Memory, inputs: Expr, decline: Callable[[Expr], None]) -> None:
    count, frame = k.load(call, CallField.INPUT_COUNT), memory_at(k.load(call, CallField.FRAME))
    decline(k.load(memory_at(inputs), _TYPE).ne(k.load(call, CallField.DICT)))
    decline(k.call("PyDict_Size", inputs).ne(count))
    with k.loop(0, count) as number:
        row = memory_at(k.load(call, CallField.INPUTS)) + len(ArrayField) * number
        found = k.call("PyDict_GetItem", inputs, k.load(row, ArrayField.KEY))
        decline(found.eq(0))
        decline(~_matches(k, call, row, found, _READABLE))
        k.store(frame, k.load(row, ArrayField.SLOT), k.load(memory_at(found), _DATA))


def _make_outputs(k: Builder, call: Memory, held: Expr) -> Expr:
    count, frame = k.load(call, CallField.OUTPUT_COUNT), memory_at(k.load(call, CallField.FRAME))
    outputs = k.call("PyList_New", count)

    def give_up_if_missing(new: Expr) -> None:
        with k.when(new.eq(0)):
            k.call("Py_DecRef", held)
            k.call("Py_DecRef", outputs)
            k.finish(0)

    give_up_if_missing(select(held.eq(0), 0, outputs))
    with k.loop(0, count) as number:
        row = memory_at(k.load(call, CallField.OUTPUTS)) + len(ArrayField) * number
        spares = k.load(row, ArrayField.SPARES)
        array = k.variable(0)
        with k.when(spares.ne(0)):
            _take_spare(k, call, row, spares, array)
        with k.when(array.get().eq(0)):
            array.set(
                new := k.call("PyObject_Call", k.load(call, CallField.EMPTY), k.load(row, ArrayField.KEY), 0)
            )
            give_up_if_missing(new)
            with k.when(spares.ne(0)):
                k.call("Py_IncRef", new)
                k.call("PyList_SetItem", spares, 0, new, returns=DType.int32)
                k.call("PyList_Reverse", spares, returns=DType.int32)
        k.call("PyList_SetItem", outputs, number, array.get(), returns=DType.int32)
        k.store(frame, k.load(row, ArrayField.SLOT), k.load(memory_at(array.get()), _DATA))
    return outputs


def _take_spare(k: Builder, call: Memory, row: Memory, spares: Expr, array: Variable) -> None:
    """Take back an earlier output that nothing else refers to, not even a view or a weak reference."""
    with k.loop(0, SPARES) as number:
        spare = k.call("PyList_GetItem", spares, number)
        with k.when(k.load(memory_at(spare), _REFERENCES).eq(1) & _matches(k, call, row, spare, _REUSABLE)):
            with k.when(k.load(memory_at(spare), _WEAK_REFERENCES).eq(0)):
                k.call("Py_IncRef", spare)
                array.set(spare)
                k.leave()


def poll(k: Builder) -> None:
    """Whether a signal handler has raised, so that the run must stop. Any of the run's threads may ask.

    Now and then, the thread that started the run takes the GIL here to run the pending handlers.
    """
    call = memory_at(k.scalar_parameter())
    raised = k.atomic("load", call, CallField.RAISED)
    with k.when(raised.ne(0) | k.load(call, CallField.MAY_STOP).eq(0)):
        k.finish(raised)
    with k.when(k.call("pthread_self").eq(k.load(call, CallField.CALLER))):
        now, last = nanoseconds(k), k.load(call, CallField.LAST_CHECK)
        with k.when(last.eq(0)):
            k.store(call, CallField.LAST_CHECK, now)
        with k.otherwise(), k.when(now - last > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS):
            k.call("PyEval_RestoreThread", k.load(call, CallField.THREAD_STATE))
            failed = k.call("PyErr_CheckSignals", returns=DType.int32).ne(0)
            k.atomic("exchange", call, CallField.RAISED, select(failed, 1, 0))
            k.call("PyEval_SaveThread")
            k.store(call, CallField.LAST_CHECK, 0)
    k.finish(k.atomic("load", call, CallField.RAISED))


class LaunchLoop:
    """Writes the walk over the launch table."""

    def __init__(self, k: Builder, call: Memory) -> None:
        self.k, self.call = k, call
        self.pool = PoolCode(k, k.load(call, CallField.POOL))
        self.fault = memory_at(k.load(call, CallField.FAULT))
        for field in (CallField.MAY_STOP, CallField.LAST_CHECK, CallField.RAISED):
            k.store(call, field, 0)
        k.store(call, CallField.CALLER, k.call("pthread_self"))
        k.store(call, CallField.THREAD_STATE, k.call("PyEval_SaveThread"))
        self.threads = k.load(call, CallField.THREADS)
        self.has_pool = k.variable(as_expr(False, DType.bool))

    def write(self) -> Expr:
        """Returns whether a signal handler raised an exception."""
        k = self.k
        k.store(self.fault, 0, 0)
        with k.when(self.threads > 1):
            k.atomic("add", self.pool.words, PoolField.RUNS, 1)
        with k.loop(0, k.load(self.call, CallField.STRETCH_COUNT)) as number:
            self._take_turns(memory_at(k.load(self.call, CallField.STRETCHES)) + len(LaunchRange) * number)
            self._leave_if_stopped()
        with k.when(self.threads > 1):
            k.atomic("add", self.pool.words, PoolField.RUNS, -1)
        with k.when(self.has_pool.get()):
            k.atomic("exchange", self.pool.words, PoolField.TAKEN, 0)
        k.call("PyEval_RestoreThread", k.load(self.call, CallField.THREAD_STATE))
        return self._raised()

    def _raised(self) -> Expr:
        return self.k.load(self.call, CallField.RAISED).ne(0)

    def _take_turns(self, stretch: Memory) -> None:
        k = self.k
        first, end, turns = (k.load(stretch, field) for field in LaunchRange)
        with k.loop(0, turns) as turn:
            k.store(memory_at(k.load(self.call, CallField.FRAME)), FrameHeader.TURN, turn)
            with k.loop(first, end) as number:
                k.store(self.fault, FAULT_FIELDS, number)
                with self._timing(as_expr(number)):
                    self._launch(as_expr(number))
                self._leave_if_stopped()
            self._check_signals(turns > 1)
            self._leave_if_stopped()

    def _leave_if_stopped(self) -> None:
        with self.k.when(self._raised() | self.k.load(self.fault).ne(0)):
            self.k.leave()

    def _launch(self, number: Expr) -> None:
        k, pool = self.k, self.pool
        row = memory_at(k.load(self.call, CallField.LAUNCHES)) + 2 * number
        kernel, slots = k.load(row, 0), k.load(row, 1)
        frame, scratch = k.load(self.call, CallField.FRAME), k.load(self.call, CallField.SCRATCH)
        tasks = k.call(kernel, COUNT_TASKS, scratch, slots, frame)
        k.store(
            self.call, CallField.MAY_STOP, select(number < k.load(self.call, CallField.INTERRUPTIBLE), 1, 0)
        )

        def between_tasks() -> None:
            self._check_signals(tasks > 1)
            with k.when(self._raised()):
                k.atomic("exchange", pool.words, PoolField.CANCELLED, 1)

        # A run keeps the pool from the first launch at which it finds it free.
        with k.when(~self.has_pool.get() & (self.threads > 1) & (tasks > 1)):
            self.has_pool.set(k.atomic("exchange", pool.words, PoolField.TAKEN, 1).eq(0))
        with k.when(self.has_pool.get() & (tasks > 1)):
            pool.start(
                self.threads, k.load(self.call, CallField.SPIN_COUNT), k.load(self.call, CallField.WORKER)
            )
            fields = {
                PoolField.KERNEL: kernel,
                PoolField.SLOTS: slots,
                PoolField.FRAME: frame,
                PoolField.SCRATCH: scratch,
            }
            for field, value in fields.items():
                pool.set(field, value)
            pool.set(PoolField.SCRATCH_BYTES, k.load(self.call, CallField.SCRATCH_BYTES))
            pool.set(PoolField.CANCELLED, 0)
            pool.launch(tasks, between_tasks)
        with k.otherwise(), k.loop(0, tasks) as task:
            k.call(kernel, task, scratch, slots, frame)
            self._check_signals(tasks > 1)
            with k.when(self._raised()):
                k.leave()

    def _check_signals(self, worthwhile: Expr) -> None:
        with self.k.when(worthwhile):
            self.k.call(self.k.load(self.call, CallField.POLL), address_of(self.call))

    @contextlib.contextmanager
    def _timing(self, number: Expr) -> Iterator[None]:
        k, clock = self.k, self.k.load(self.call, CallField.CLOCK)
        with k.when(clock.ne(0)):
            k.store(memory_at(clock), number, k.load(memory_at(clock), number) - nanoseconds(k))
        yield
        with k.when(clock.ne(0)):
            k.store(memory_at(clock), number, k.load(memory_at(clock), number) + nanoseconds(k))
