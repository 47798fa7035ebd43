"""The executable for MLX. Weights and state stay on the device, and only inputs and outputs are copied."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx

from shoal.backends.base import Executable, KernelReport, Stats, total_bytes
from shoal.backends.mlx import indexing, memory
from shoal.backends.mlx.interpreter import MlxInterpreter, SizedOps
from shoal.compiler.buffers import Buffer
from shoal.compiler.weight_preparation import WeightPreparer
from shoal.ir import Array, Graph, Node
from shoal.ops.indexing import Scatter
from shoal.ops.views import View

_MAX_COMPILED_SIZES = 8


class MlxExecutable(Executable):
    def __init__(self, high_level: Graph, graph: Graph) -> None:
        self.graph, self._interpreter, self._use_compile = high_level, MlxInterpreter(graph), memory.has_gpu()
        self._kernels = [step.node for step in self._interpreter.steps if not isinstance(step.node.op, View)]
        self._updated = list(graph.updates)
        self._has_cache = any(isinstance(x.op, Scatter) for x in graph.updates.values())
        self._last: tuple[Mapping[str, int], SizedOps] | None = None
        self._compiled: dict[frozenset[tuple[str, int]], Callable[..., list[mx.array]]] = {}
        buffers = [Buffer(x.dtype, x.size, "weight", x) for x in self._interpreter.weights]
        with memory.on_device():
            states = graph.states.items()
            self._states = {name: mx.zeros(x.type.shape_at({}), memory.DTYPES[x.dtype]) for name, x in states}
            mx.eval(self._states)
            self._weight_arrays: dict[Buffer, mx.array | None] = dict.fromkeys(buffers)
            bind = self._weight_arrays.__setitem__
            self._weights = WeightPreparer(graph, buffers, lambda _, x: memory.to_device(x), bind, "mlx")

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
            results = self._graph_builder(sizes)(*self._source_arrays(inputs))
            first_state, first_check = len(self.graph.outputs), len(self.graph.outputs) + len(self._updated)
            # MLX updates a KV cache in place only if nothing else refers to it, so the old state is dropped
            # before the new one is evaluated. The index checks come first, since a failed run must keep it.
            mx.eval(results[first_check:] if self._has_cache else results)
            for node, extremes in zip(self._interpreter.checks, results[first_check:]):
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
        """Report no arena bytes, since MLX keeps intermediate results in its own memory pool."""
        return Stats(len(self._kernels), len(self._compiled), 0, self._interpreter.estimate.weight_bytes)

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
                total_bytes((x.type for x in (*node.inputs, *node.outputs)), sizes),
            )
            for node in self._kernels
        ]

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        """Time each op by evaluating it alone, which takes longer than it does within a whole run."""
        seconds = []
        with memory.on_device():
            arrays, started = self._source_arrays(inputs), time.perf_counter()
            for node in self._interpreter.trace_steps(self._interpreter.resolve_sizes(sizes), arrays):
                if not isinstance(node.op, View):
                    mx.eval(arrays[-len(node.outputs) :])
                    seconds.append(time.perf_counter() - started)
                    started += seconds[-1]
            arrays.clear()
        self.run(inputs, sizes)
        return seconds

    def _source_arrays(self, inputs: Sequence[Array]) -> list[mx.array]:
        weights = [array for array in self._weight_arrays.values() if array is not None]
        return [*map(memory.to_device, inputs), *self._states.values(), *weights]

    def _graph_builder(self, sizes: Mapping[str, int]) -> Callable[..., list[mx.array]]:
        """The function that builds MLX's lazy graph for these sizes.

        On a GPU, sizes that occur twice in a row get `mx.compile`, which fuses elementwise ops.
        """
        if (key := frozenset(sizes.items())) in self._compiled:
            return self._compiled[key]
        if self._last is None or self._last[0] != sizes:
            self._last = dict(sizes), self._interpreter.resolve_sizes(sizes)
        elif self._use_compile and len(self._compiled) < _MAX_COMPILED_SIZES:
            self._compiled[key] = mx.compile(functools.partial(self._interpreter.build, self._last[1]))
            return self._compiled[key]
        return functools.partial(self._interpreter.build, self._last[1])


def _flops(node: Node, sizes: Mapping[str, int]) -> int:
    result, *operands = (x.type.shape_at(sizes) for x in (node.outputs[0], *node.inputs))
    match node.op.name:
        case "matmul" | "affine_matmul" | "gather_matmul":
            return 2 * math.prod(result) * operands[0][-1]
        case "conv":
            return 2 * math.prod(result) * math.prod(operands[1][1:])
        case "attention":
            return 2 * math.prod(result[:-1]) * operands[1][-2] * (operands[0][-1] + result[-1])
    return 0 if node.op.moves_data else max(map(math.prod, [result, *operands]))
