"""A plan made ready to run on a card. Only inputs, outputs and sizes cross to it in a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal import progress
from shoal.backends.base import Executable, KernelReport, Stats
from shoal.backends.gpu.dispatch import DispatchList, SizedKernel
from shoal.backends.gpu.driver import ARGUMENT_ALIGNMENT, BlasCall, DeviceBuffer, Dispatch, GpuDriver
from shoal.backends.gpu.memory import DeviceMemory
from shoal.backends.launch_reports import bad_index, report
from shoal.compiler.buffers import TYPICAL_SIZES
from shoal.compiler.fusion.groups import Launch
from shoal.compiler.pipeline import LaunchPlan
from shoal.compiler.weight_preparation import WeightPreparer
from shoal.ir import Array
from shoal.ir.sizes import evaluate
from shoal.kernels.gpu.builder import FAULT_FIELDS, Argument, Kernel
from shoal.kernels.gpu.schedule_selection import SCRATCH_BUFFERS
from shoal.kernels.lang.renderer import function_text
from shoal.kernels.specs.scatter import ScatterSpec
from shoal.system import require_memory

_MOST_RECORDINGS = 16


class _Task(NamedTuple):
    """Launches with equal tasks have the same arguments."""

    steps: DispatchList
    first_fault: int


class GpuExecutable(Executable):
    def __init__(self, plan: LaunchPlan, card: GpuDriver) -> None:
        self.graph, self.card, self._plan = plan.raised, card, plan
        self.signal_safe = card.reentrant and not plan.states
        self._memory = DeviceMemory(plan, card)
        self._tasks, fault_rows = _tasks(plan.launches, card)
        self._steps = list(dict.fromkeys(task.steps for task in self._tasks))
        self._faults = np.zeros((fault_rows, FAULT_FIELDS), np.int32)
        self._fault_block = card.allocate(self._faults.nbytes, "a record of faults")
        self._sizes: Mapping[str, int] | None = None
        self._arguments: dict[_Task, list[int]] = {}
        """Where the arguments of each of a task's steps begin."""
        self._words = np.zeros(0, np.int32)
        self._signature = ""
        """Text, since Python keeps its hash."""
        self._recordings: dict[Hashable, Callable[[], None]] = {}
        self._moves = 0
        if not plan.is_dynamic:
            self.prepare({})
        self._weights = WeightPreparer(plan.graph, plan.weights, self._memory.upload, self._memory.bind, card)

    def write(self, name: str, array: Array) -> None:
        if name in self._plan.states:
            self.card.upload(self._memory.held[self._plan.states[name]], array)
        else:
            self._weights.set(name, array)

    def read_state(self, name: str) -> Array:
        state = self.graph.states[name].type
        array = np.empty(state.shape_at({}), state.dtype.numpy)
        self.card.download([(self._memory.held[self._plan.states[name]], array)])
        return array

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        self.prepare(sizes)
        require_memory(sum(evaluate(x.nbytes, sizes) for x in self._plan.outputs), "a run with these inputs")
        arrays = [np.empty(x.type.shape_at(sizes), x.dtype.numpy) for x in self.graph.outputs.values()]
        outputs = self._staged_outputs(sizes)
        self.start([self.staged(n, array) for n, array in enumerate(inputs)], outputs, sizes)
        self.finish(list(zip(outputs, arrays)))
        return arrays

    def staged(self, position: int, array: Array) -> DeviceBuffer:
        """An input, copied to the card."""
        block = self._memory.reserve(self._plan.inputs[position], array.nbytes, "an input")
        self.card.upload(block, array)
        return block

    def start(
        self, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], sizes: Mapping[str, int]
    ) -> None:
        """Start a run on inputs and outputs that are on the card. `finish` must follow."""
        self.prepare(sizes)
        if self._moves != self._memory.moves:
            self._recordings, self._moves = {}, self._memory.moves
        key = (self._signature, *(block.key for block in (*inputs, *outputs)))
        if (recording := self._recordings.pop(key, None)) is None:
            commands = [command for each in self._commands(inputs, outputs) for command in each]
            recording = self.card.record(commands, self._memory.working["arguments"])
        if len(self._recordings) == _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = recording
        recording()

    def finish(self, downloads: Sequence[tuple[DeviceBuffer, Array]] = ()) -> None:
        """Fetch results, and raise if the run met a bad index. With neither to do, it does not wait."""
        faults = [(self._fault_block, self._faults)] if len(self._faults) > 1 else []
        if downloads or faults:
            self.card.download([*downloads, *faults])
        if self._faults[0, 0]:
            rows, self._faults = self._faults, np.zeros_like(self._faults)
            self.card.upload(self._fault_block, self._faults)
            for launch, task in zip(self._plan.launches, self._tasks):
                for step, node in launch.fault_origins.items():
                    if (row := rows[task.first_fault + step])[0]:
                        raise bad_index(node, int(row[2:].view(np.int64)[0]), int(row[1]))

    def stats(self) -> Stats:
        return Stats(
            len(self._plan.launches),
            sum(steps.compilations for steps in self._steps),
            sum(block.nbytes for block in self._memory.working.values()),
            sum(evaluate(x.nbytes, {}) for x in [*self._plan.weights, *self._plan.states.values()]),
        )

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        return [report(x.steps.name, launch, sizes) for x, launch in zip(self._tasks, self._plan.launches)]

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        """Each launch is started and waited for alone, less the time that a wait for nothing takes."""
        self.prepare(sizes)
        staged, seconds = [self.staged(n, array) for n, array in enumerate(inputs)], []
        for commands in [[], [], *self._commands(staged, self._staged_outputs(sizes))]:
            recording = self.card.record(commands, self._memory.working["arguments"])
            started = time.perf_counter()
            recording()
            self.card.download([(self._fault_block, self._faults)])
            seconds.append(time.perf_counter() - started)
        self.finish()
        return [max(each - seconds[1], 0) for each in seconds[2:]]

    def code(self, form: str) -> dict[str, str]:
        """Any form but "kernel" gives the card's own language."""
        texts = {}
        for steps in self._steps:
            chosen = steps.choice(self._sizes or TYPICAL_SIZES).steps
            built = [steps.build(step) for step in chosen if isinstance(step, Kernel)]
            parts = (
                function_text(x.function, x.name) if form == "kernel" else self.card.source(x) for x in built
            )
            texts[steps.name] = "\n".join(parts)
        return texts

    def prepare(self, sizes: Mapping[str, int]) -> None:
        """A decoder comes here for each token, while the card waits. Usually only a few arguments change."""
        if sizes == self._sizes:
            return
        before, self._sizes = self._sizes, None
        self._memory.resize(sizes)
        if not self._arguments:
            with progress.task("compiling", len(self._steps), "kernels") as advance:
                for steps in self._steps:
                    steps.resize(sizes)
                    advance(1)
        changed = {name for name in sizes if before is None or before.get(name) != sizes[name]}
        tasks = [x for x in self._arguments if not changed.isdisjoint(x.steps.template.dimensions)]
        needs = [(task.steps.signature, task.steps.scratch) for task in tasks]
        for steps in self._steps if before is None else (task.steps for task in tasks):
            steps.resize(sizes)
        if before is None or needs != [(task.steps.signature, task.steps.scratch) for task in tasks]:
            self._lay_out()
            tasks = list(self._arguments)
        for task in tasks:
            for step, place in zip(task.steps.ready, self._arguments[task]):
                if isinstance(step, SizedKernel):
                    words = [step.groups, task.first_fault, *step.sizes]
                    self._words[place // 4 : place // 4 + len(words)] = words
        self.card.upload(self._memory.working["arguments"], self._words)
        self._sizes = dict(sizes)

    def _lay_out(self) -> None:
        """Make room for the scratch and the arguments of the steps that are now chosen."""
        for number in range(SCRATCH_BUFFERS):
            needs = (steps.scratch[number] for steps in self._steps if number < len(steps.scratch))
            self._memory.reserve(number, max(needs, default=0), "an intermediate result")
        end = 0
        for task in dict.fromkeys(self._tasks):
            self._arguments[task] = places = []
            for step in task.steps.ready:
                places.append(end)
                if isinstance(step, SizedKernel):
                    end += 4 * (len(Argument) + len(step.sizes))
                    end += -end % ARGUMENT_ALIGNMENT
        self._memory.reserve("arguments", end, "the kernels' arguments")
        self._words = np.zeros(end // 4, np.int32)
        self._signature = repr([steps.signature for steps in self._steps])

    def _staged_outputs(self, sizes: Mapping[str, int]) -> list[DeviceBuffer]:
        return [self._memory.reserve(x, evaluate(x.nbytes, sizes), "an output") for x in self._plan.outputs]

    def _commands(
        self, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer]
    ) -> Iterator[list[Dispatch | BlasCall]]:
        """Those of each launch."""
        memory, plan = self._memory, self._plan
        places = {x: memory.working[slot] for x, slot in memory.homes.items()} | memory.held
        places.update(zip([*plan.inputs, *plan.outputs], [*inputs, *outputs]))
        shared = [*(memory.working[number] for number in range(SCRATCH_BUFFERS)), self._fault_block]
        for launch, task in zip(plan.launches, self._tasks):
            blocks = [*(places[buffer] for buffer in launch.buffers), *shared]
            yield [
                Dispatch(
                    x.kernel.code, x.groups, [blocks[b.position] for b in x.kernel.built.bindings], place
                )
                if isinstance(x, SizedKernel)
                else BlasCall(x, [blocks[matrices.buffer] for matrices in (x.left, x.right, x.result)])
                for x, place in zip(task.steps.ready, self._arguments[task])
            ]


def _tasks(launches: Sequence[Launch], card: GpuDriver) -> tuple[list[_Task], int]:
    """Each launch's task, and how many rows of faults they need."""
    known: dict[tuple[str, bool], DispatchList] = {}
    tasks, rows = [], 1
    for launch in launches:
        scatters_state = isinstance(launch.template, ScatterSpec) and launch.buffers[0].role == "state"
        key = repr(launch.template), rows > 1 and (launch.changes_state or scatters_state)
        if key not in known:
            known[key] = DispatchList(launch.template, card, guarded=key[1])
        tasks.append(_Task(known[key], rows if launch.fault_origins else 0))
        rows += max(launch.fault_origins, default=-1) + 1
    return tasks, rows
