"""A plan made ready to run on this processor: its linked kernels, and the entry point's tables."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Self

from shoal import progress
from shoal.backends.base import Executable, KernelReport, RunIterations, Stats
from shoal.backends.cpu import native_loop
from shoal.backends.cpu.all_reduce import NativeAllReduce
from shoal.backends.cpu.codegen import kernel_module
from shoal.backends.cpu.entry_point import SPARES, ArrayField, CallField, EntryFunction, EntryPoint, words
from shoal.backends.cpu.frame import Frame, WeightMemory
from shoal.backends.cpu.horizontal_fusion import FusedLaunchTable
from shoal.backends.cpu.linker import link_all, symbol_name
from shoal.backends.cpu.target_machine import host_machine
from shoal.backends.cpu.thread_pool import pool_address, spin_count
from shoal.backends.launch_reports import bad_index, report
from shoal.backends.signals import call_quietly
from shoal.compiler.pipeline import LaunchPlan
from shoal.compiler.weight_preparation import WeightPreparer
from shoal.errors import ShoalError
from shoal.ir import Array, Value
from shoal.kernels.cpu.loops import POLL_FUNCTION
from shoal.kernels.cpu.schedule_selection import cpu_schedule
from shoal.kernels.lang.renderer import function_text
from shoal.system import release_library

_LEAST_REUSED_BYTES = 64 << 10
_LARGE_MODEL_BYTES = 32 << 20


class CpuExecutable(Executable):
    signal_safe = True

    def __init__(self, plan: LaunchPlan, threads: int) -> None:
        self.graph, self._plan, self._machine = plan.raised, plan, host_machine()
        self._names = [symbol_name(x.template.name, repr(x.template), self._machine) for x in plan.launches]
        self._templates = {name: launch.template for name, launch in zip(self._names, plan.launches)}
        dimensions = sorted({name for template in self._templates.values() for name in template.dimensions})
        scratch = {
            cpu_schedule(template, self._machine.target).scratch_offsets()[-1]
            for template in self._templates.values()
        }
        self._frame = frame = Frame(plan, threads, dimensions, scratch)
        self._threads, self._spin_count, self._compilations = threads, spin_count(threads), 0
        self._launches = self._launch_table()
        self._communicates = any(isinstance(node.op, NativeAllReduce) for node in plan.graph.nodes)
        self.replicable = not self._communicates
        self._make_entry_point()
        if frame.held_bytes > _LARGE_MODEL_BYTES:
            release_library("libllvmlite.so")  # its 70 MiB would add to the peak while the weights arrive
        upload = WeightMemory(plan.weights).upload
        self._weights = WeightPreparer(plan.graph, plan.weights, upload, frame.bind, "cpu")
        if not plan.is_dynamic:
            frame.resize({})

    def replica(self) -> Self:
        replica = copy.copy(self)
        replica._frame = self._frame.replica()
        replica._make_entry_point()
        return replica

    def write(self, name: str, array: Array) -> None:
        if name in self._plan.states:
            self._frame.held[self._plan.states[name]].reshape(array.shape)[...] = array
        else:
            self._weights.set(name, array)

    def read_state(self, name: str) -> Array:
        return (
            self._frame.held[self._plan.states[name]]
            .reshape(self.graph.states[name].type.shape_at({}))
            .copy()
        )

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        call, frame = self._entry.call, self._frame
        call[CallField.READY] = False
        for part in (frame, self._inputs, self._outputs):
            part.resize(sizes)
        call[CallField.SCRATCH], call[CallField.SCRATCH_BYTES] = frame.arena.ctypes.data, frame.scratch_bytes
        call[CallField.READY] = True
        named = zip(self.graph.inputs.items(), inputs)
        outputs = self._function({name: array.view(value.dtype.numpy) for (name, value), array in named})
        if outputs is None:
            step, index, size, launch = frame.fault[:POLL_FUNCTION].tolist()
            node = self._plan.launches[launch].fault_origins[step - 1]
            if isinstance(node.op, NativeAllReduce):
                raise ShoalError(f"a join failed ({node.origin})")
            raise bad_index(node, index, size)
        return outputs

    @property
    def run_iterations(self) -> RunIterations:
        places = [self._frame.places[x] for x in (*self._plan.inputs, *self._plan.outputs)]
        return lambda inputs, outputs, count: native_loop.run_iterations(
            self._entry.call, places, [*inputs, *outputs], places[len(inputs)], count
        )

    def stats(self) -> Stats:
        return Stats(
            len(self._plan.launches), self._compilations, self._frame.arena.nbytes, self._frame.held_bytes
        )

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        return [report(name, launch, sizes) for name, launch in zip(self._names, self._plan.launches)]

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        """Bundles are taken apart for this, so that each kernel has a time of its own."""
        clock = words([0] * len(self._plan.launches))
        call = self._entry.call
        try:
            call[CallField.CLOCK], call[CallField.LAUNCHES] = clock.ctypes.data, self._launches.ctypes.data
            self.run(inputs, sizes)
        finally:
            call[CallField.CLOCK], call[CallField.LAUNCHES] = 0, self._bundled.rows.ctypes.data
        return [float(nanoseconds) * 1e-9 for nanoseconds in clock]

    def code(self, form: str) -> dict[str, str]:
        if form == "kernel":
            return {
                name: function_text(cpu_schedule(x, self._machine.target).build(), name)
                for name, x in self._templates.items()
            }
        finish = self._machine.assembly if form == "asm" else str
        return {name: finish(self._source(name)) for name in self._templates}

    def _make_entry_point(self) -> None:
        """Make all that a run writes to, apart from the frame."""
        plan, frame = self._plan, self._frame
        self._inputs = _Arrays(self.graph.inputs, [frame.places[x] for x in plan.inputs], outputs=False)
        self._outputs = _Arrays(self.graph.outputs, [frame.places[x] for x in plan.outputs], outputs=True)
        self._bundled = FusedLaunchTable(self._launches, plan.launches, frame.places)
        fields = {
            CallField.FRAME: frame.words.ctypes.data,
            CallField.FAULT: frame.fault.ctypes.data,
            CallField.INPUTS: self._inputs.rows.ctypes.data,
            CallField.INPUT_COUNT: len(plan.inputs),
            CallField.OUTPUTS: self._outputs.rows.ctypes.data,
            CallField.OUTPUT_COUNT: len(plan.outputs),
            CallField.LAUNCHES: self._bundled.rows.ctypes.data,
            CallField.STRETCHES: frame.stretches.ctypes.data,
            CallField.STRETCH_COUNT: len(frame.stretches),
            CallField.INTERRUPTIBLE: plan.launches_before_state_changes,
            CallField.POOL: pool_address(self._threads),
            CallField.THREADS: self._threads,
            CallField.SPIN_COUNT: self._spin_count,
        }
        self._entry = EntryPoint(fields)
        frame.fault[POLL_FUNCTION:] = self._entry.call[CallField.POLL], self._entry.call.ctypes.data
        function = self._entry_function()
        # As a bound Python function, `call_quietly` returns to its caller without running a signal handler.
        self._function: EntryFunction = MethodType(call_quietly, function) if self._plan.states else function
        # A repeat that fails is run again for its error, and one rank alone must not repeat its joins.
        if not self._communicates:
            self.repeat = self._function  # type: ignore[method-assign, assignment]

    def _entry_function(self) -> EntryFunction:
        return self._entry.function

    def _source(self, name: str) -> str:
        return kernel_module(
            cpu_schedule(self._templates[name], self._machine.target).build(), name, self._machine.target
        )

    def _launch_table(self) -> Array:
        sources = {name: functools.partial(self._source, name) for name in self._templates}
        with progress.task("compiling", len(sources), "kernels") as advance:
            self._code = kernels = link_all(sources, advance)
        self._compilations = sum(kernel.compiled for kernel in kernels.values())
        self._arguments = [
            self._frame.arguments(launch.buffers, self._templates[name].dimensions)
            for name, launch in zip(self._names, self._plan.launches)
        ]
        return words(
            [
                (kernels[name].code.address, slots.ctypes.data)
                for name, slots in zip(self._names, self._arguments)
            ]
        )


class _Arrays:
    """The entry point's rows for a graph's inputs or outputs, and the Python objects that they point to."""

    def __init__(self, values: Mapping[str, Value], places: Sequence[int], *, outputs: bool) -> None:
        self._types, self._are_outputs = [value.type for value in values.values()], outputs
        self._keys: list[object] = list(values)
        self._shapes = [words([0] * tensor.ndim) for tensor in self._types]
        self._spares = [[None] * SPARES for _ in values]
        self._stale = list(range(len(values)))
        self.rows = words(
            [
                (id(key), id(tensor.dtype.numpy), tensor.ndim, shape.ctypes.data, place, 0)
                for key, tensor, shape, place in zip(self._keys, self._types, self._shapes, places)
            ]
        )

    def resize(self, sizes: Mapping[str, int]) -> None:
        for row in self._stale:
            tensor = self._types[row]
            self._shapes[row][:] = shape = tensor.shape_at(sizes)
            if self._are_outputs:
                self._keys[row] = (shape, tensor.dtype.numpy)
                large = math.prod(shape) * tensor.dtype.itemsize >= _LEAST_REUSED_BYTES
                self.rows[row, ArrayField.KEY], self.rows[row, ArrayField.SPARES] = (
                    id(self._keys[row]),
                    id(self._spares[row]) * large,
                )
        self._stale = [row for row in self._stale if not self._types[row].is_static]
