"""The `reference` device: it runs each op's NumPy definition, unoptimised. Tests use it as their oracle."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from shoal.backends.base import Backend, Device, Executable, zero_states
from shoal.ir import Array, Graph
from shoal.ir.rewrite import rewrite
from shoal.ops.numpy_interpreter import evaluate_values


class ReferenceBackend(Backend):
    runs_control_flow = True

    @classmethod
    def devices(cls, family: str) -> list[Device]:
        description = f"NumPy {np.__version__}, op by op in float64, for checking answers"
        return [Device(family, description, software=True)]

    def compile(self, graph: Graph) -> Executable:
        return Interpreter(rewrite(graph))


class Interpreter(Executable):
    """Evaluates a graph node by node with NumPy, and keeps its params and states as host arrays."""

    signal_safe = replicable = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._arrays = zero_states(graph)

    def replica(self) -> Self:
        replica = copy.copy(self)
        replica._arrays = dict(self._arrays)
        return replica

    def write(self, name: str, array: Array) -> None:
        self._arrays[name] = array

    def read_state(self, name: str) -> Array:
        return self._arrays[name].copy()

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        graph, arrays = self.graph, self._arrays | dict(zip(self.graph.inputs, inputs))
        known = {value: arrays[name] for name, value in graph.sources.items() if name in arrays}
        results = [np.array(x, order="C") for x in evaluate_values(graph.nodes, graph.results, known, sizes)]
        outputs, states = results[: len(graph.outputs)], zip(graph.updates, results[len(graph.outputs) :])
        # Unlike a call of dict.update, `|=` lets no signal handler run between the update and the return.
        self._arrays |= states
        return outputs
