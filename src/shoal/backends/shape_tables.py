"""Tables that depend on a run's sizes alone, such as where a resized image takes its pixels from.

They may be worked out in a dtype that the device lacks, though the model's own tensors have none of it. Then
the host computes them for each new set of sizes, and the device gets them as inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shoal.backends.base import Device, Executable, KernelReport, Stats
from shoal.ir import Array, Graph, Node, Value
from shoal.ir.rewrite import ValueMap, live_nodes, rewrite
from shoal.ops.evaluate import evaluate_values


def compile_with_tables(graph: Graph, device: Device, compile: Callable[[Graph], Executable]) -> Executable:
    """`compile(graph)`, less the tables that the device cannot compute. Fixed ones are left to be folded."""
    if not (tables := _tables(graph, device)):
        return compile(graph)
    names = (name for number in itertools.count() if (name := f"table{number}") not in graph.sources)

    def rule(new: Graph, node: Node, translation: ValueMap) -> list[Value] | None:
        if node.outputs[0] not in tables:
            return None
        return [new.input(next(names), x.shape, x.dtype) for x in node.outputs]

    return _WithTables(compile(rewrite(graph, rule)), list(tables))


def _tables(graph: Graph, device: Device) -> dict[Value, None]:
    """In order, the values that come from sizes and constants alone, straight out of a lacking dtype."""
    if not any(x.dtype in device.lacks for node in graph.nodes for x in node.outputs):
        return {}
    varies: dict[Value, bool] = {}
    tables: dict[Value, None] = {}
    for node in live_nodes(graph.nodes, graph.results):
        if all(x in varies for x in node.inputs):
            dynamic = bool(node.op.dimensions) or any(varies[x] for x in node.inputs)
            varies.update(dict.fromkeys(node.outputs, dynamic))
            reads, gives = (any(x.dtype in device.lacks for x in xs) for xs in (node.inputs, node.outputs))
            if dynamic and reads and not gives:
                tables.update(dict.fromkeys(node.outputs))
    return tables


class _WithTables(Executable):
    def __init__(self, rest: Executable, tables: Sequence[Value]) -> None:
        self.graph, self._rest, self._tables = rest.graph, rest, tables
        self.signal_safe = rest.signal_safe
        self._nodes = live_nodes(tables[0].graph.nodes, tables)
        self._last: tuple[Mapping[str, int], list[Array]] | None = None

    def write(self, name: str, array: Array) -> None:
        self._rest.write(name, array)

    def read_state(self, name: str) -> Array:
        return self._rest.read_state(name)

    def prepare(self, sizes: Mapping[str, int]) -> None:
        self._rest.prepare(sizes)

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        return self._rest.run([*inputs, *self._at(sizes)], sizes)

    def stats(self) -> Stats:
        return self._rest.stats()

    def kernels(self, sizes: Mapping[str, int]) -> list[KernelReport]:
        return self._rest.kernels(sizes)

    def time_kernels(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[float]:
        return self._rest.time_kernels([*inputs, *self._at(sizes)], sizes)

    def host_ops(self) -> list[Node]:
        return [node for node in self._nodes if not node.op.moves_data] + self._rest.host_ops()

    def code(self, form: str) -> dict[str, str]:
        return self._rest.code(form)

    def _at(self, sizes: Mapping[str, int]) -> list[Array]:
        if self._last is None or self._last[0] != sizes:
            arrays = evaluate_values(self._nodes, self._tables, {}, sizes)
            self._last = dict(sizes), [np.array(array, order="C") for array in arrays]
        return self._last[1]
