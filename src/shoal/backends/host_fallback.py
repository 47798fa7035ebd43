"""Computes shape tables on the host when the device lacks the dtype that they are computed in.

A shape table is a tensor that depends only on a run's dynamic sizes, such as the source coordinates of an
image resize. It may be computed in float64 even though no tensor of the model is. The host then evaluates it
for each new set of sizes, and passes it to the device as an extra input.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shoal.backends.base import Device, Executable, KernelReport, Stats
from shoal.ir import Array, Graph, Node, Value
from shoal.ir.rewrite import ValueMap, live_nodes, rewrite
from shoal.ops.numpy_interpreter import evaluate_values


def compile_with_tables(graph: Graph, device: Device, compile: Callable[[Graph], Executable]) -> Executable:
    """Call `compile` on the graph, with each shape table that the device cannot compute made an input.

    A table of static sizes stays in the graph, where constant folding removes it.
    """
    if not (tables := _host_tables(graph, device)):
        return compile(graph)
    names = (name for number in itertools.count() if (name := f"table{number}") not in graph.sources)

    def rule(new: Graph, node: Node, translation: ValueMap) -> list[Value] | None:
        if node.outputs[0] not in tables:
            return None
        return [new.input(next(names), x.shape, x.dtype) for x in node.outputs]

    return _TableFeedingExecutable(compile(rewrite(graph, rule)), list(tables))


def _host_tables(graph: Graph, device: Device) -> dict[Value, None]:
    """Find, in graph order, the shape tables that the host must compute.

    These are the values that depend only on dynamic sizes and constants, and whose op converts from a dtype
    that the device lacks to one that it has.
    """
    if not any(x.dtype in device.lacks for node in graph.nodes for x in node.outputs):
        return {}
    is_dynamic: dict[Value, bool] = {}
    tables: dict[Value, None] = {}
    for node in live_nodes(graph.nodes, graph.results):
        if all(x in is_dynamic for x in node.inputs):
            dynamic = bool(node.op.dimensions) or any(is_dynamic[x] for x in node.inputs)
            is_dynamic.update(dict.fromkeys(node.outputs, dynamic))
            reads, writes = (any(x.dtype in device.lacks for x in xs) for xs in (node.inputs, node.outputs))
            if dynamic and reads and not writes:
                tables.update(dict.fromkeys(node.outputs))
    return tables


class _TableFeedingExecutable(Executable):
    """Wraps an executable whose last inputs are shape tables, and computes those on the host."""

    def __init__(self, inner: Executable, tables: Sequence[Value]) -> None:
        self.graph, self._inner, self._host_tables = inner.graph, inner, tables
        self.signal_safe = inner.signal_safe
        self._nodes = live_nodes(tables[0].graph.nodes, tables)
        self._cached: tuple[Mapping[str, int], list[Array]] | None = None

    def write(self, name: str, array: Array) -> None:
        self._inner.write(name, array)

    def read_state(self, name: str) -> Array:
        return self._inner.read_state(name)

    def prepare(self, sizes: Mapping[str, int]) -> None:
        self._inner.prepare(sizes)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        return self._inner.run([*inputs, *self._evaluate_tables(sizes)], sizes)

    def stats(self) -> Stats:
        return self._inner.stats()

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        return self._inner.kernels(sizes)

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        return self._inner.time_kernels([*inputs, *self._evaluate_tables(sizes)], sizes)

    def host_ops(self) -> list[Node]:
        return [node for node in self._nodes if not node.op.moves_data] + self._inner.host_ops()

    def code(self, form: str) -> dict[str, str]:
        return self._inner.code(form)

    def _evaluate_tables(self, sizes: Mapping[str, int]) -> list[Array]:
        if self._cached is None or self._cached[0] != sizes:
            arrays = evaluate_values(self._nodes, self._host_tables, {}, sizes)
            self._cached = dict(sizes), [np.array(array, order="C") for array in arrays]
        return self._cached[1]
