"""Program: a compiled graph with its weights and state."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from shoal.backends.base import DeviceArrays, Executable, Stats
from shoal.backends.signals import QuietLock, with_signals_deferred
from shoal.errors import ShoalError
from shoal.ir import Array, DType, Graph, Value
from shoal.ir.dtypes import as_array
from shoal.ir.graph import snapshot
from shoal.ir.rewrite import clone_interface, use_counts
from shoal.runtime.inputs import check_inputs, clean, unknown_name
from shoal.runtime.limits import SizeLimits, allocating, out_of_memory

T = TypeVar("T")

_BUSY = "a signal handler can read a Program that it has interrupted, but cannot run or change it"
_RUN = "a run with these inputs"
_REPLICA_SECONDS = 2.0
"""How long the working memory of overlapping calls is kept for reuse."""


class Program:
    """What `Session.compile` returns. Threads may share one.

    On the CPU their runs overlap, unless it has state. Each run sees a `set_param` whole or not at all.
    A run either updates the state and returns, or raises and leaves it as it was, wherever Ctrl-C lands.
    """

    _busy: bool
    _weights_lock: QuietLock
    """Held to write a param or to make a replica."""
    _replicas: list[Program]
    """Those that are idle. Replacing the list retires those in use as well."""
    _expiry: threading.Timer | None

    def __init__(self, graph: Graph, executable: Executable) -> None:
        self.inputs = {name: value.type for name, value in graph.inputs.items()}
        self.outputs = {name: value.type for name, value in graph.outputs.items()}
        self._interface = clone_interface(graph)[0]
        self._interface.arrays = {}
        self._executable, self._repeat = executable, executable.repeat
        self._overlaps = executable.replicable and not graph.states
        self._defaults: dict[str, Array] = {}
        self._last_shapes: tuple[dict[str, tuple[int, ...]], dict[str, int]] = {}, {}
        """The shapes of the last run's inputs on a GPU, and the sizes that they gave."""
        self._limits = SizeLimits(executable.graph)
        self._reset_locks()
        self._params = {name: array for name, array in graph.arrays.items() if name in graph.params}
        used = use_counts(graph)
        self._unset = [name for name, x in graph.params.items() if x in used and name not in self._params]
        for name, array in graph.arrays.items():
            executable.write(name, array)
        _programs.add(self)

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Array]:
        """The outputs, in order, as new arrays that the caller owns."""
        lock = self._lock
        if self._busy and self._overlaps and not lock._is_owned():  # type: ignore[attr-defined]
            return self._run_on_replica(inputs)
        # This is `_exclusively`, written out because a small model takes less time than a Python call.
        _ = lock.acquired
        nested = self._busy
        try:
            if nested:
                raise ShoalError(_BUSY)
            self._busy = True
            outputs = self._repeat(inputs)
            return self._run_with_checks({} if inputs is None else inputs) if outputs is None else outputs
        except MemoryError as error:
            raise out_of_memory(_RUN, error) from None
        finally:
            self._busy = nested
            _ = lock.released

    def run_on_device(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """As `run`, but on `cuda` and `rocm` the outputs are CuPy arrays, which stay on the card."""
        if (device := self._executable.arrays) is None:
            return self.run(inputs)
        return self._exclusively(_RUN, lambda: self._run_on(device, inputs, fetch=False))

    def set_param(self, name: str, value: Any) -> None:
        """Bind a copy of an array, or of what a weight URI names, to a param."""
        if isinstance(value, str):
            from shoal.formats.weight_uri import resolve

            value = resolve(value).array
        with allocating(what := f"param {name!r}"):
            array = snapshot(value, _find("param", name, self._interface.params).type, what)

        def write() -> None:
            with self._weights_lock:
                self._replicas = []
                self._executable.write(name, array)
                self._params[name] = array
                if name in self._unset:
                    self._unset.remove(name)

        self._exclusively(what, lambda: self._transfer(write))

    def get_param(self, name: str) -> Array:
        """A copy of a param."""
        _find("param", name, self._interface.params)
        if name not in self._params:
            raise ShoalError(f"param {name!r} is not set: call set_param")
        with allocating(f"a copy of param {name!r}"):
            return np.array(self._params[name], order="C")

    def set_state(self, name: str, value: Any) -> None:
        with allocating(what := f"state {name!r}"):
            array = snapshot(value, _find("state", name, self._interface.states).type, what)
        self._exclusively(what, lambda: self._transfer(self._executable.write, name, array))

    def get_state(self, name: str) -> Array:
        """A copy of a state, as the last run left it. A signal handler may call this during a run."""
        _find("state", name, self._interface.states)
        with self._lock, allocating(f"a copy of state {name!r}"):
            return self._transfer(self._executable.read_state, name)

    @property
    def stats(self) -> Stats:
        return self._executable.stats()

    def _reset_locks(self) -> None:
        self._lock, self._busy = QuietLock(), False
        self._weights_lock, self._replicas, self._expiry = QuietLock(), [], None

    def _run_on_replica(self, inputs: Mapping[str, Any] | None) -> list[Array]:
        """Run while another thread is using the executable."""
        idle = self._replicas
        try:
            replica = idle.pop()
        except IndexError:
            replica = with_signals_deferred(self._replicate)
        try:
            return replica.run(inputs)
        finally:
            idle.append(replica)

    def _replicate(self) -> Program:
        with self._weights_lock, allocating(_RUN):
            replica, executable = copy.copy(self), self._executable.replica()
            replica._executable, replica._repeat = executable, executable.repeat
            replica._unset = list(self._unset)
            replica._reset_locks()
            if self._expiry is None:
                self._expiry = timer = threading.Timer(_REPLICA_SECONDS, _drop_replicas, [weakref.ref(self)])
                timer.daemon = True
                with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
                    timer.start()
            return replica

    def _exclusively(self, purpose: str, work: Callable[[], T]) -> T:
        """Do work that changes the executable. No signal handler runs between its end and the return."""
        lock = self._lock
        _ = lock.acquired
        nested = self._busy
        try:
            if nested:
                raise ShoalError(_BUSY)
            self._busy = True
            return work()
        except MemoryError as error:
            raise out_of_memory(purpose, error) from None
        finally:
            self._busy = nested
            _ = lock.released

    def _transfer(self, transfer: Callable[..., T], *arguments: Any) -> T:
        """Copy to or from the device, where no signal handler can find it in use."""
        if self._executable.signal_safe:
            return transfer(*arguments)
        return with_signals_deferred(transfer, *arguments)

    def _run_with_checks(self, inputs: Mapping[str, Any]) -> list[Array]:
        if (device := self._executable.arrays) is not None:
            return self._run_on(device, inputs, fetch=True)
        if type(inputs) is dict and (outputs := self._repeat(self._defaults | inputs)) is not None:
            return outputs
        arrays, sizes = self._checked(inputs)
        self._defaults = {name: array for name, array in zip(self.inputs, arrays) if name not in inputs}
        return self._executable.run_atomically(arrays, sizes)

    def _run_on(self, device: DeviceArrays, inputs: Any, *, fetch: bool) -> list[Any]:
        executable, (arrays, sizes) = self._executable, self._adopted(inputs, device)
        if executable.signal_safe:
            return device.run(executable, arrays, sizes, fetch=fetch)
        executable.prepare(sizes)
        return with_signals_deferred(lambda: device.run(executable, arrays, sizes, fetch=fetch))

    def _adopted(self, inputs: Any, device: DeviceArrays) -> tuple[list[Any], dict[str, int]]:
        """As `_checked`, but inputs in the last run's shapes are known to have its sizes."""
        given = self._defaults | inputs if type(inputs) is dict else {}
        shapes, sizes = self._last_shapes
        if not given or {name: getattr(x, "shape", None) for name, x in given.items()} != shapes:
            arrays, sizes = self._checked(inputs, device)
            self._last_shapes = {name: array.shape for name, array in zip(self.inputs, arrays)}, sizes
            self._defaults = {name: x for name, x in zip(self.inputs, arrays) if name not in (inputs or {})}
            return arrays, sizes
        return [_placed(name, given[name], x.dtype, device) for name, x in self.inputs.items()], sizes

    def _checked(
        self, inputs: Mapping[str, Any] | None, device: DeviceArrays | None = None
    ) -> tuple[list[Array], dict[str, int]]:
        if self._unset:
            more = f" and {len(self._unset) - 8} more" if len(self._unset) > 8 else ""
            raise ShoalError(f"param not set: {', '.join(map(repr, self._unset[:8]))}{more}. Call set_param")
        arrays, sizes = check_inputs(self._interface, {} if inputs is None else inputs, device)
        self._limits.check(sizes)
        return arrays, sizes


def _placed(name: str, given: Any, dtype: DType, device: DeviceArrays) -> Any:
    adopted = device.adopt(given, dtype, what := f"input {name!r}")
    return clean(as_array(given, dtype, what)) if adopted is None else adopted


def _find(role: str, name: str, table: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in table:
        raise unknown_name(role, name, table)
    return table[name]


def _drop_replicas(reference: weakref.ref[Program]) -> None:
    if program := reference():
        with program._weights_lock:
            program._replicas, program._expiry = [], None


def _renew_locks() -> None:
    """A fork copies locks but not the threads that hold them."""
    for program in _programs:
        program._reset_locks()


_programs: weakref.WeakSet[Program] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
