"""Whether a run fits the device. It is decided beforehand, since MLX on the CPU crashes if malloc fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shoal.backends.mlx import memory
from shoal.ir import Graph, Node, Size, Value
from shoal.ir.sizes import evaluate, product, total
from shoal.ops.convolution import Conv
from shoal.ops.dot_product_attention import Attention
from shoal.ops.views import View


class Footprint:
    def __init__(self, graph: Graph, nodes: Sequence[Node], weights: Sequence[Value]) -> None:
        self.held_bytes = sum(evaluate(x.type.nbytes, {}) for x in [*graph.states.values(), *weights])
        memory.require_room(self.held_bytes, "holding the weights and the state")
        self._lifetimes = _lifetimes(graph, nodes)
        self._every_result = total(value.type.nbytes for value, begins in self._lifetimes if begins)
        self._working = {size: node.outputs[0] for node in nodes if (size := _working_bytes(node)) != 0}

    def require_room(self, sizes: Mapping[str, int]) -> None:
        """Refuse a run that cannot fit even if each result takes the place of the operands that end there."""
        needed = self.held_bytes
        if needed + evaluate(self._every_result, sizes) > memory.capacity():
            for value, begins in self._lifetimes:
                needed += evaluate(value.type.nbytes, sizes) * (1 if begins else -1)
                memory.require_room(needed, f"a run that reaches {_label(value)}")
        for size, value in self._working.items():
            memory.require_room(evaluate(size, sizes), _label(value))


def _lifetimes(graph: Graph, nodes: Sequence[Node]) -> list[tuple[Value, bool]]:
    """In a run's order, where each value with memory of its own begins and ends. New states have none."""
    last_reader: dict[Value, Node | None] = {value: node for node in nodes for value in node.inputs}
    last_reader.update(dict.fromkeys(graph.results))
    stored = {x for node in nodes if not isinstance(node.op, View) for x in node.outputs}
    stored = stored.union(graph.inputs.values(), graph.outputs.values()).difference(graph.updates.values())
    events = [(value, True) for value in graph.inputs.values()]
    for node in nodes:
        events += ((x, False) for x in dict.fromkeys(node.inputs) if last_reader[x] is node and x in stored)
        events += ((x, True) for x in node.outputs if x in stored)
    return events


def _working_bytes(node: Node) -> Size:
    """What MLX may store for a while: a view's elements, and on the CPU all the scores or all the windows."""
    result = node.outputs[0]
    if isinstance(node.op, View):
        return result.type.nbytes
    if isinstance(node.op, Attention) and not memory.has_gpu():
        return product(result.shape[:-1]) * node.inputs[1].shape[-2] * result.dtype.itemsize
    if isinstance(node.op, Conv) and not memory.has_gpu():
        pixels = result.shape[0] * product(result.shape[2:])
        return pixels * node.inputs[0].shape[1] * product(node.op.window) * result.dtype.itemsize
    return 0


def _label(value: Value) -> str:
    return f"{value.node.op.name} ({value.node.origin})" if value.node else repr(value.name)
