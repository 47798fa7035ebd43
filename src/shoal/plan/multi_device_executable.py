"""Runs a graph on several devices of one process: stages in sequence, and the shards of an op in parallel."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from shoal.backends.base import Backend, Executable, Stats
from shoal.ir import Array, Graph, Node
from shoal.plan.partition.op_sharding import OpSharding, shard_ops
from shoal.plan.partition.pipeline_stages import GraphCutter
from shoal.runtime.graph_segments import compile_graph


class DeviceStep(NamedTuple):
    """A subgraph and its device. Its inputs are the whole graph's, or same-named outputs of earlier steps."""

    graph: Graph
    backend: Backend


def sharded_steps(
    graph: Graph, shardings: Mapping[Node, OpSharding], workers: Sequence[Backend]
) -> list[list[DeviceStep]]:
    """Split a graph into steps, so that the shards of each op run in parallel on their workers.

    Everything that is not a shard runs on the first worker.
    """
    sharded, shard_workers = shard_ops(graph, shardings)
    cutter = GraphCutter(sharded)
    positions = {node: position for position, node in enumerate(cutter.nodes)}
    shards = {
        positions[x]: (index, worker)
        for index, group in enumerate(shard_workers)
        for x, worker in group.items()
        if x in positions
    }
    cuts = sorted({*shards, *(position + 1 for position in shards)})
    steps: dict[tuple[bool, int], list[DeviceStep]] = {}
    for start, stage in zip([0, *cuts], cutter.split(cuts)):
        index, worker = shards.get(start, (start, 0))
        steps.setdefault((start in shards, index), []).append(DeviceStep(stage, workers[worker]))
    return list(steps.values())


class MultiDeviceExecutable(Executable):
    """Runs a sequence of steps. The subgraphs within one step run concurrently, each on its own thread."""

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
        values = dict(zip(self.graph.inputs, inputs))

        def run_part(graph: Graph, executable: Executable) -> dict[str, Array]:
            outputs = executable.run_atomically([values[name] for name in graph.inputs], sizes)
            return dict(zip(graph.outputs, outputs))

        for first, *others in self._steps:
            inline, pending = [first], []
            for part in others:
                try:
                    pending.append(_thread_pool(os.getpid()).submit(run_part, *part))
                except RuntimeError:  # a thread pool accepts no work once the main thread has ended
                    inline.append(part)
            try:
                results = [run_part(*part) for part in inline]
            finally:
                futures.wait(pending)
            for outputs in (*results, *(each.result() for each in pending)):
                values |= outputs
        return [values[name] for name in self.graph.outputs]

    def stats(self) -> Stats:
        return Stats(*map(sum, zip(*(dataclasses.astuple(x.stats()) for _, x in self._parts))))

    def code(self, form: str) -> dict[str, str]:
        return {name: text for _, part in self._parts for name, text in part.code(form).items()}


@functools.cache
def _thread_pool(pid: int) -> futures.ThreadPoolExecutor:
    """The thread pool of a process. It is cached by pid, because a forked child inherits no threads."""
    return futures.ThreadPoolExecutor(thread_name_prefix="shoal-shard")
