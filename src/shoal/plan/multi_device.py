"""A graph on several devices of one process: its stages in turn, and the pieces of a sharded op at once."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from shoal.backends.base import Backend, Executable, Stats
from shoal.ir import Array, Graph, Node
from shoal.plan.partition.op_sharding import Sharding, shard
from shoal.plan.partition.pipeline_stages import CutPoints
from shoal.runtime.segments import compile_graph


class DeviceStep(NamedTuple):
    """A graph whose inputs are the whole's, or the outputs of the same names from earlier steps."""

    graph: Graph
    backend: Backend


def sharded_steps(
    graph: Graph, shardings: Mapping[Node, Sharding], workers: Sequence[Backend]
) -> list[list[DeviceStep]]:
    """All that is not a piece runs on the first worker."""
    sharded, owners = shard(graph, shardings)
    line = CutPoints(sharded)
    places = {node: place for place, node in enumerate(line.nodes)}
    pieces = {
        places[x]: (number, worker)
        for number, group in enumerate(owners)
        for x, worker in group.items()
        if x in places
    }
    cuts = sorted({*pieces, *(place + 1 for place in pieces)})
    steps: dict[tuple[str, int], list[DeviceStep]] = {}
    for start, stage in zip([0, *cuts], line.split(cuts)):
        number, worker = pieces.get(start, (start, 0))
        steps.setdefault(("pieces" if start in pieces else "home", number), []).append(
            DeviceStep(stage, workers[worker])
        )
    return list(steps.values())


class MultiDeviceExecutable(Executable):
    """Runs the steps in order. The parts of one step run at the same time, each from a thread of its own."""

    def __init__(self, graph: Graph, steps: Sequence[Sequence[DeviceStep]]) -> None:
        self.graph, self.signal_safe = graph, not graph.states
        self._steps = [[(x.graph, compile_graph(x.backend, x.graph)) for x in step] for step in steps]
        self._parts = [part for step in self._steps for part in step]

    def write(self, name: str, array: Array) -> None:
        for graph, executable in self._parts:
            if name in graph.params or name in graph.states:
                executable.write(name, array)

    def read_state(self, name: str) -> Array:
        return next(executable for graph, executable in self._parts if name in graph.states).read_state(name)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        known = dict(zip(self.graph.inputs, inputs))

        def run_part(graph: Graph, executable: Executable) -> dict[str, Array]:
            outputs = executable.run_atomically([known[name] for name in graph.inputs], sizes)
            return dict(zip(graph.outputs, outputs))

        for first, *others in self._steps:
            here, pending = [first], []
            for part in others:
                try:
                    pending.append(_threads(os.getpid()).submit(run_part, *part))
                except RuntimeError:  # a pool takes no more work once the main thread has ended
                    here.append(part)
            try:
                made = [run_part(*part) for part in here]
            finally:
                futures.wait(pending)
            for outputs in (*made, *(each.result() for each in pending)):
                known |= outputs
        return [known[name] for name in self.graph.outputs]

    def stats(self) -> Stats:
        return Stats(*map(sum, zip(*(dataclasses.astuple(x.stats()) for _, x in self._parts))))

    def code(self, form: str) -> dict[str, str]:
        return {name: text for _, part in self._parts for name, text in part.code(form).items()}


@functools.cache
def _threads(process: int) -> futures.ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return futures.ThreadPoolExecutor(thread_name_prefix="shoal-shard")
