"""The `reference` device: it runs each op's NumPy definition, unoptimised. Tests use it as their oracle."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shoal.backends.base import Backend, Device, Executable, zero_states
from shoal.ir import Array, Checks, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ops.block_quantization import Dequantize
from shoal.ops.experts import GroupedMatmul, multiply_by_experts, stored_experts
from shoal.ops.numpy_interpreter import evaluate_values


class ReferenceBackend(Backend):
    runs_control_flow = True

    @classmethod
    def devices(cls, family: str) -> list[Device]:
        description = f"NumPy {np.__version__}, op by op in float64, for checking answers"
        return [Device(family, description, software=True)]

    def compile(self, graph: Graph) -> Executable:
        return Interpreter(rewrite(graph, _read_stored_experts, GroupedMatmul))


@dataclass(frozen=True)
class StoredGroupedMatmul(Op):
    """A grouped matmul on experts as they are stored, which decodes only those that some token reads."""

    format: str | None

    moves_data = True  # which stops the interpreter from widening all the experts to float64

    def infer(self, check: Checks, x: TensorType, stored: TensorType, ids: TensorType) -> TensorType:
        return x.with_shape((*ids.shape, stored.shape[1]))

    def reference(self, x: Array, stored: Array, ids: Array) -> Array:
        def decode(matrix: Array) -> Array:
            return (Dequantize(self.format).reference(matrix) if self.format else matrix).astype(np.float64)

        return multiply_by_experts(x.astype(np.float64), stored, ids, decode)


def _read_stored_experts(new: Graph, node: Node, translation: ValueMap) -> Value:
    x, weights, ids = (translation[operand] for operand in node.inputs)
    format, stored = stored_experts(weights)
    return apply(StoredGroupedMatmul(format), x, stored, ids)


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
