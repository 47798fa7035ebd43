"""Program: a compiled graph with its weights and state."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.backends.base import DeviceArrays, Executable, Stats
from shoal.errors import ShoalError
from shoal.ir import Array, DType, Graph, Value
from shoal.ir.dtypes import as_array
from shoal.ir.graph import snapshot
from shoal.ir.rewrite import same_sources, use_counts
from shoal.runtime.inputs import check_inputs, clean, unknown_name


class Program:
    """What `Session.compile` returns. Threads may share one: their calls take turns."""

    def __init__(self, graph: Graph, executable: Executable) -> None:
        self.inputs = {name: value.type for name, value in graph.inputs.items()}
        self.outputs = {name: value.type for name, value in graph.outputs.items()}
        self._interface = same_sources(graph)[0]
        self._interface.arrays = {}
        self._executable = executable
        self._repeat = executable.repeat
        self._defaults: dict[str, Array] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()
        self._params = {name: array for name, array in graph.arrays.items() if name in graph.params}
        used = use_counts(graph)
        self._unset = [name for name, x in graph.params.items() if x in used and name not in self._params]
        for name, array in graph.arrays.items():
            executable.write(name, array)
        _programs.add(self)

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Array]:
        """The outputs, in order, as new arrays that the caller owns."""
        with self._lock:
            outputs = self._repeat(inputs)
            return self._run_with_checks({} if inputs is None else inputs) if outputs is None else outputs

    def run_on_device(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """As `run`, but on `cuda` and `rocm` the outputs are CuPy arrays, which stay on the card."""
        if (device := self._executable.arrays) is None:
            return self.run(inputs)
        with self._lock:
            return device.run(self._executable, *self._adopted(inputs, device), fetch=False)

    def set_param(self, name: str, value: Any) -> None:
        """Bind a copy of an array, or of what a weight URI names, to a param."""
        if isinstance(value, str):
            from shoal.formats.weights import resolve

            value = resolve(value).array
        array = snapshot(value, _find("param", name, self._interface.params).type, f"param {name!r}")
        with self._lock:
            self._executable.write(name, array)
            self._params[name] = array
            if name in self._unset:
                self._unset.remove(name)

    def get_param(self, name: str) -> Array:
        """A copy of a param."""
        _find("param", name, self._interface.params)
        if name not in self._params:
            raise ShoalError(f"param {name!r} is not set: call set_param")
        return np.array(self._params[name], order="C")

    def set_state(self, name: str, value: Any) -> None:
        array = snapshot(value, _find("state", name, self._interface.states).type, f"state {name!r}")
        with self._lock:
            self._executable.write(name, array)

    def get_state(self, name: str) -> Array:
        """A copy of a state, as the last run left it."""
        _find("state", name, self._interface.states)
        with self._lock:
            return self._executable.read_state(name)

    @property
    def stats(self) -> Stats:
        return self._executable.stats()

    def _run_with_checks(self, inputs: Mapping[str, Any]) -> list[Array]:
        if (device := self._executable.arrays) is not None:
            return device.run(self._executable, *self._adopted(inputs, device), fetch=True)
        if type(inputs) is dict and (outputs := self._repeat(self._defaults | inputs)) is not None:
            return outputs
        arrays, sizes = self._checked(inputs)
        self._defaults = {name: array for name, array in zip(self.inputs, arrays) if name not in inputs}
        return self._executable.run(arrays, sizes)

    def _adopted(self, inputs: Any, device: DeviceArrays) -> tuple[list[Any], dict[str, int]]:
        """As `_checked`, but inputs in the last run's shapes are known to have its sizes."""
        given = self._defaults | inputs if type(inputs) is dict else {}
        if not given or {name: getattr(x, "shape", None) for name, x in given.items()} != self._shapes:
            arrays, self._sizes = self._checked(inputs, device)
            self._shapes = {name: array.shape for name, array in zip(self.inputs, arrays)}
            self._defaults = {name: x for name, x in zip(self.inputs, arrays) if name not in (inputs or {})}
            return arrays, self._sizes
        return [_placed(name, given[name], x.dtype, device) for name, x in self.inputs.items()], self._sizes

    def _checked(
        self, inputs: Mapping[str, Any] | None, device: DeviceArrays | None = None
    ) -> tuple[list[Array], dict[str, int]]:
        if self._unset:
            more = f" and {len(self._unset) - 8} more" if len(self._unset) > 8 else ""
            raise ShoalError(f"param not set: {', '.join(map(repr, self._unset[:8]))}{more}. Call set_param")
        return check_inputs(self._interface, {} if inputs is None else inputs, device)


def _placed(name: str, given: Any, dtype: DType, device: DeviceArrays) -> Any:
    adopted = device.adopt(given, dtype, what := f"input {name!r}")
    return clean(as_array(given, dtype, what)) if adopted is None else adopted


def _find(role: str, name: str, table: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in table:
        raise unknown_name(role, name, table)
    return table[name]


def _renew_locks() -> None:
    """A fork copies locks but not the threads that hold them."""
    for program in _programs:
        program._lock = threading.Lock()


_programs: weakref.WeakSet[Program] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
