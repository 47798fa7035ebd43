"""The executable for WebAssembly: it lays a plan out in the instance's memory, and runs in one round trip.

The memory begins with the module's stack, the launch table, the weights and the states. Each run lays out the
rest anew: the frame and the inputs, which it sends; the fault record and the outputs, which it receives; and
then the scratch memory and the arena.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from shoal.backends.base import Executable, Stats
from shoal.backends.cpu.call_frame import PlanSizes
from shoal.backends.kernel_profile_labels import index_fault_error
from shoal.backends.wasm.module import STACK_TOP, FrameField, compile_module
from shoal.backends.wasm.wasm_runtime import Instance, WasmHost
from shoal.compiler.buffers import Buffer
from shoal.compiler.memory_plan import aligned_offsets
from shoal.compiler.pipeline import LaunchPlan
from shoal.compiler.weight_preparation import WeightPreparer
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.ir.sizes import evaluate
from shoal.kernels.cpu.builder import FAULT_FIELDS
from shoal.kernels.lang.target import CACHE_LINE, WASM

_WORD = np.dtype("<i8")


class WasmExecutable(Executable):
    def __init__(self, plan: LaunchPlan, host: WasmHost, name: str) -> None:
        self.graph, self._plan = plan.high_level, plan
        self.signal_safe = not plan.states
        self.seconds = 0.0
        """The seconds that the last run took, as measured inside the WebAssembly host."""
        distinct = {repr(launch.template): launch.template for launch in plan.launches}
        numbers = {text: number for number, text in enumerate(distinct)}
        self._plan_sizes = PlanSizes(plan, distinct.values(), WASM)
        self._dimensions = self._plan_sizes.kernel_dimensions

        persistent = [*plan.weights, *plan.states.values()]
        unshared = [[x] for x in [*self._dimensions, *persistent, *plan.inputs, *plan.outputs]]
        contents: list[Sequence[object]] = [*unshared, *(slot.occupants for slot in plan.slots)]
        indices = {x: index for index, occupants in enumerate(contents, len(FrameField)) for x in occupants}
        self._frame_bytes = (len(FrameField) + len(contents)) * _WORD.itemsize
        table = []
        for template, buffers, *_ in plan.launches:
            table += [numbers[repr(template)], *(indices[x] for x in [*buffers, *template.dimensions])]
        sizes = [evaluate(x.nbytes, {}) for x in persistent]
        _, *addresses, self._run_start = aligned_offsets(STACK_TOP, [len(table) * _WORD.itemsize, *sizes])
        self._address_of = dict(zip(persistent, addresses))
        self._weight_bytes, self._arena_bytes = sum(sizes), 0

        module, compiled = compile_module(list(distinct.values()))
        self._compilations = len(distinct) * compiled
        self._instance = host.instantiate(name, module, self._run_start, sum(sizes[: len(plan.weights)]))
        self._instance.write(STACK_TOP, _bytes(np.array(table, _WORD)))
        # A bound method here would form a reference cycle, and delay freeing the instance's memory.
        upload = functools.partial(_upload, self._instance, self._address_of)
        self._weights = WeightPreparer(plan.graph, plan.weights, upload)

    def write(self, name: str, array: Array) -> None:
        if name in self._plan.states:
            state = self._plan.state_view(name, memory := np.empty(array.size, array.dtype))
            state[...] = array.reshape(state.shape)
            self._instance.write(self._address_of[self._plan.states[name]], _bytes(memory))
        else:
            self._weights.set(name, array)

    def read_state(self, name: str) -> Array:
        state = self._plan.states[name]
        data = self._instance.read(self._address_of[state], evaluate(state.nbytes, {}))
        elements = self._plan.state_view(name, np.frombuffer(data, state.dtype.numpy))
        return elements.reshape(self.graph.states[name].type.shape_at({}))

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        plan = self._plan
        self._plan_sizes.check_element_counts(sizes)
        _, *sent, fault = aligned_offsets(self._run_start, [self._frame_bytes, *(x.nbytes for x in inputs)])
        output_bytes = (evaluate(x.nbytes, sizes) for x in plan.outputs)
        _, *outputs, scratch = aligned_offsets(fault, [(FAULT_FIELDS + 1) * _WORD.itemsize, *output_bytes])
        _, *slots, end = aligned_offsets(scratch, self._plan_sizes.arena_blocks(sizes))

        frame = [STACK_TOP, len(plan.launches), scratch, fault, *(sizes[name] for name in self._dimensions)]
        frame += [*self._address_of.values(), *sent, *outputs, *slots]
        parts = [_bytes(array) for array in (np.array(frame, _WORD), *inputs)]
        data = b"".join(x for part in parts for x in (part, bytes(-part.nbytes % CACHE_LINE)))
        reply, self.seconds = self._instance.run(end, self._run_start, data, scratch - fault)
        self._arena_bytes = max(self._arena_bytes, end - scratch)
        self._check_fault(*np.frombuffer(reply, _WORD, FAULT_FIELDS + 1).tolist())
        return [
            np.ndarray(value.type.shape_at(sizes), value.dtype.numpy, reply, address - fault)
            for value, address in zip(self.graph.outputs.values(), outputs)
        ]

    def stats(self) -> Stats:
        return Stats(len(self._plan.launches), self._compilations, self._arena_bytes, self._weight_bytes)

    def _check_fault(self, step: int, index: int, size: int, launch: int) -> None:
        """Raise the error in a run's fault record, which is validated since it comes from a browser."""
        if not step:
            return
        launches = self._plan.launches
        if not 0 <= launch < len(launches) or (node := launches[launch].fault_origins.get(step - 1)) is None:
            raise ShoalError("the browser's reply is malformed")
        raise index_fault_error(node, index, size)


def _upload(instance: Instance, addresses: Mapping[Buffer, int], buffer: Buffer, array: Array) -> None:
    instance.write_weight(addresses[buffer], _bytes(array.astype(buffer.dtype.numpy, copy=False)))


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
