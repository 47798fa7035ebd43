"""Interprets a lowered graph: each run goes through a flat list of calls that build MLX's lazy graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx

from shoal.backends.mlx import indexing, memory
from shoal.backends.mlx.memory_estimate import MemoryEstimate
from shoal.backends.mlx.primitives import LOWERINGS, Lowering
from shoal.compiler.passes.pack_weights import PreparedWeight
from shoal.errors import ShoalError
from shoal.ir import Graph, Node, Op, TensorType, Value
from shoal.ops.creation import Constant

_WEIGHT_OPS = (PreparedWeight, Constant)


class MlxCall(NamedTuple):
    """One node of the graph, with its MLX lowering and the indices at which a run finds its op, its result
    shape and its operand arrays."""

    node: Node
    lowering: Lowering
    op: int
    """The index of the node's op in `SizedOps.ops`."""
    tensor: int
    """The index of the node's result shape in `SizedOps.shapes`."""
    operands: list[int]
    """The operands' indices in a run's list of arrays, which has the sources and then each step's results."""


class SizedOps(NamedTuple):
    """A graph's distinct ops and shapes, evaluated at one run's sizes. Layers repeat, so there are few."""

    ops: list[Op]
    shapes: list[tuple[int, ...]]


class MlxInterpreter:
    def __init__(self, graph: Graph) -> None:
        nodes, self.weights = _split_nodes_and_weights(graph)
        self.checks = [node for node in nodes if isinstance(node.op, indexing.InRange)]
        sources = [*graph.inputs.values(), *graph.states.values(), *self.weights]
        indices = {x: n for n, x in enumerate([*sources, *(x for node in nodes for x in node.outputs)])}
        self._results = [indices[x] for x in [*graph.results, *(node.outputs[1] for node in self.checks)]]
        self._ops: dict[Op, int] = {}
        self._types: dict[TensorType, int] = {}
        self.steps = [
            MlxCall(
                node,
                _lowering(node),
                self._ops.setdefault(node.op, len(self._ops)),
                self._types.setdefault(node.outputs[0].type, len(self._types)),
                [indices[x] for x in node.inputs],
            )
            for node in nodes
        ]
        self._inputs = {value.type for value in graph.inputs.values()}
        self._dynamic = [bool(op.dimensions) for op in self._ops]
        self.estimate = MemoryEstimate(graph, nodes, self.weights)

    def resolve_sizes(self, sizes: Mapping[str, int]) -> SizedOps:
        """Evaluate the graph's ops and shapes at these sizes. Raise if MLX could not hold the tensors."""
        self.estimate.require_fits(sizes)
        shapes = [tensor.shape_at(sizes) for tensor in self._types]
        axes = (size for shape in [*shapes, *(x.shape_at(sizes) for x in self._inputs)] for size in shape)
        if (longest := max(axes, default=0)) > memory.MAX_AXIS_LENGTH:
            raise ShoalError(
                f"device 'mlx' takes at most {memory.MAX_AXIS_LENGTH:,} elements on an axis, "
                f"and one has {longest:,}"
            )
        ops = [op.at(sizes) if dynamic else op for op, dynamic in zip(self._ops, self._dynamic)]
        return SizedOps(ops, shapes)

    def build(self, sized: SizedOps, *sources: mx.array) -> list[mx.array]:
        """Build MLX's lazy arrays for the outputs, the new states, and each index check's min and max."""
        arrays = list(sources)
        for _ in self.trace_steps(sized, arrays):
            pass
        return [mx.contiguous(arrays[index]) for index in self._results]

    def trace_steps(self, sized: SizedOps, arrays: list[mx.array]) -> Iterator[Node]:
        """Append each step's lazy results to `arrays`, which starts as the sources, and yield its node."""
        ops, shapes = sized
        for node, lowering, op, tensor, operands in self.steps:
            if 0 in shapes[tensor]:
                # Only `InRange` has a second result, and for empty indices that is empty too.
                arrays += [mx.zeros(shapes[tensor], memory.DTYPES[x.dtype]) for x in node.outputs]
            elif type(result := lowering(ops[op], *[arrays[index] for index in operands])) is tuple:
                arrays += result
            else:
                arrays.append(result)
            yield node


def _split_nodes_and_weights(graph: Graph) -> tuple[list[Node], list[Value]]:
    """Split a graph into the nodes that each run computes and the weights that stay on the device."""
    needed = dict.fromkeys(graph.results)
    nodes = []
    for node in reversed(graph.nodes):
        if not isinstance(node.op, _WEIGHT_OPS) and any(x in needed for x in node.outputs):
            needed.update(dict.fromkeys(node.inputs))
            nodes.append(node)
    weights = [x for x in needed if isinstance(x.op, _WEIGHT_OPS) or graph.params.get(x.name) is x]
    return nodes[::-1], weights


def _lowering(node: Node) -> Lowering:
    if node.op.name not in LOWERINGS:
        raise ShoalError(f"device 'mlx' cannot run {node.op.name} ({node.origin})")
    return indexing.scatter_on_host if indexing.needs_host(node) else LOWERINGS[node.op.name]
