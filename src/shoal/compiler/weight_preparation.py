"""The prepare step: computing what kernels read from the params that a user sets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from shoal.compiler.buffers import Buffer
from shoal.ir import Array, Graph, Node, Value
from shoal.ops.evaluate import evaluate_values
from shoal.system import release_pages


class WeightPreparer:
    """Calls `upload` with a weight's contents whenever they are new: at once if it needs no param."""

    def __init__(
        self, graph: Graph, buffers: Sequence[Buffer], upload: Callable[[Buffer, Array], None]
    ) -> None:
        self._upload = upload
        self._params = graph.params
        self._given: dict[Value, Array] = {}
        self._users: dict[Value, list[Buffer]] = defaultdict(list)
        self._recipes: dict[Buffer, tuple[list[Node], list[Value]]] = {}
        order = {node: position for position, node in enumerate(graph.nodes)}
        for buffer in buffers:
            assert buffer.value is not None
            nodes, params = _ancestry(buffer.value)
            self._recipes[buffer] = sorted(nodes, key=order.__getitem__), params
            for param in params:
                self._users[param].append(buffer)
            self._refresh(buffer)

    def set(self, name: str, array: Array) -> None:
        param = self._params[name]
        self._given[param] = array
        for buffer in self._users[param]:
            self._refresh(buffer)

    def _refresh(self, buffer: Buffer) -> None:
        nodes, params = self._recipes[buffer]
        if buffer.value is not None and all(param in self._given for param in params):
            known = {param: self._given[param] for param in params}
            self._upload(buffer, evaluate_values(nodes, [buffer.value], known, {})[0])
            for array in known.values():
                release_pages(array)


def _ancestry(value: Value) -> tuple[set[Node], list[Value]]:
    """The nodes and the params that a value is computed from."""
    seen, pending = {value: None}, [value]
    while pending:
        fresh = dict.fromkeys(operand for operand in pending.pop().operands if operand not in seen)
        seen.update(fresh)
        pending += fresh
    return {x.node for x in seen if x.node}, [x for x in seen if not x.node]
