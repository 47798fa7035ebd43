"""A graph made ready for MLX. Weights and state stay on the device, and only inputs and outputs move."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx

from shoal.backends.base import Executable, KernelReport, Stats
from shoal.backends.mlx import indexing, memory
from shoal.backends.mlx.interpreter import MlxInterpreter, Sized
from shoal.compiler.buffers import Buffer
from shoal.compiler.weight_preparation import WeightPreparer
from shoal.ir import Array, Graph, Node
from shoal.ir.sizes import evaluate
from shoal.ops.indexing import Scatter
from shoal.ops.views import View

_MOST_FUSED_SIZES = 8


class MlxExecutable(Executable):
    def __init__(self, raised: Graph, graph: Graph, *, fuses: bool) -> None:
        """With `fuses`, `mx.compile` joins the elementwise ops for sizes that come twice in a row."""
        self.graph, self._steps, self._fuses = raised, MlxInterpreter(graph), fuses
        self._kernels = [step.node for step in self._steps.steps if not isinstance(step.node.op, View)]
        self._updated = list(graph.updates)
        self._has_cache = any(isinstance(x.op, Scatter) for x in graph.updates.values())
        self._last: tuple[Mapping[str, int], Sized] | None = None
        self._fused: dict[frozenset[tuple[str, int]], Callable[..., list[mx.array]]] = {}
        buffers = [Buffer(x.dtype, x.size, "weight", x) for x in self._steps.weights]
        with memory.on_device():
            self._states = {
                name: mx.zeros(x.type.shape_at({}), memory.DTYPES[x.dtype])
                for name, x in graph.states.items()
            }
            mx.eval(self._states)
            self._held: dict[Buffer, mx.array | None] = dict.fromkeys(buffers)
            self._weights = WeightPreparer(
                graph, buffers, lambda _, array: memory.to_device(array), self._held.__setitem__, "mlx"
            )

    def write(self, name: str, array: Array) -> None:
        with memory.on_device():
            if name in self._states:
                self._states[name] = memory.to_device(array)
            else:
                self._weights.set(name, array)

    def read_state(self, name: str) -> Array:
        with memory.on_device():
            return memory.to_host(self._states[name])

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        with memory.on_device():
            results = self._builder(sizes)(*self._sources(inputs))
            first_state, first_check = len(self.graph.outputs), len(self.graph.outputs) + len(self._updated)
            # MLX writes a cache in place only if nothing else holds it, so the old one is let go first.
            # That must wait for the indices, since a run that fails leaves the state as it was.
            mx.eval(results[first_check:] if self._has_cache else results)
            for node, extremes in zip(self._steps.checks, results[first_check:]):
                assert isinstance(node.op, indexing.InRange)
                node.op.at(sizes).require(memory.to_host(extremes).ravel().tolist(), node.origin)
            states = dict(zip(self._updated, results[first_state:first_check]))
            if self._has_cache:
                self._states |= states
                mx.eval(results)
            outputs = [memory.to_host(result) for result in results[:first_state]]
            self._states |= states
            return outputs

    def stats(self) -> Stats:
        """MLX has its own pool for intermediate results, so there is no arena."""
        return Stats(len(self._kernels), len(self._fused), 0, self._steps.footprint.held_bytes)

    def host_ops(self) -> list[Node]:
        return list(filter(indexing.needs_host, self._kernels))

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        return [
            KernelReport(
                f"mlx_{node.op.name}",
                (node.op.name,),
                node.outputs[0].type.shape_at(sizes),
                node.origin,
                _flops(node, sizes),
                sum(evaluate(x.type.nbytes, sizes) for x in (*node.inputs, *node.outputs)),
            )
            for node in self._kernels
        ]

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        """Each op alone and waited for, which takes longer than it does within a run."""
        seconds = []
        with memory.on_device():
            arrays, started = self._sources(inputs), time.perf_counter()
            for node in self._steps.walk(self._steps.sized(sizes), arrays):
                if not isinstance(node.op, View):
                    mx.eval(arrays[-len(node.outputs) :])
                    seconds.append(time.perf_counter() - started)
                    started += seconds[-1]
            arrays.clear()
        self.run(inputs, sizes)
        return seconds

    def _sources(self, inputs: Sequence[Array]) -> list[mx.array]:
        weights = [array for array in self._held.values() if array is not None]
        return [*map(memory.to_device, inputs), *self._states.values(), *weights]

    def _builder(self, sizes: Mapping[str, int]) -> Callable[..., list[mx.array]]:
        if (key := frozenset(sizes.items())) in self._fused:
            return self._fused[key]
        if self._last is None or self._last[0] != sizes:
            self._last = dict(sizes), self._steps.sized(sizes)
        elif self._fuses and len(self._fused) < _MOST_FUSED_SIZES:
            self._fused[key] = mx.compile(functools.partial(self._steps.build, self._last[1]))
            return self._fused[key]
        return functools.partial(self._steps.build, self._last[1])


def _flops(node: Node, sizes: Mapping[str, int]) -> int:
    result, *operands = (x.type.shape_at(sizes) for x in (node.outputs[0], *node.inputs))
    match node.op.name:
        case "matmul" | "affine_matmul":
            return 2 * math.prod(result) * operands[0][-1]
        case "conv":
            return 2 * math.prod(result) * math.prod(operands[1][1:])
        case "attention":
            return 2 * math.prod(result[:-1]) * operands[1][-2] * (operands[0][-1] + result[-1])
    return 0 if node.op.moves_data else max(map(math.prod, [result, *operands]))
