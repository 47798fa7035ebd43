"""A lowered graph as a flat list of calls, which each run walks to build MLX's own lazy graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from shoal.backends.mlx import indexing, memory
from shoal.backends.mlx.memory_estimate import Footprint
from shoal.backends.mlx.primitives import LOWERINGS, Lowering
from shoal.compiler.passes.pack_weights import PreparedWeight
from shoal.errors import ShoalError
from shoal.ir import Graph, Node, Op, TensorType, Value
from shoal.ops.creation import Constant


class MlxCall(NamedTuple):
    node: Node
    lowering: Lowering
    op: int
    """A place in `Sized.ops`, as `tensor` is in `Sized.shapes`."""
    tensor: int
    operands: list[int]
    """Places among the arrays of a run: the sources, then each step's results."""


class Sized(NamedTuple):
    """What a run's sizes decide. Layers repeat, so there are far fewer of these than steps."""

    ops: list[Op]
    shapes: list[tuple[int, ...]]


class MlxInterpreter:
    def __init__(self, graph: Graph) -> None:
        nodes, self.weights = _split(graph)
        self.checks = [node for node in nodes if isinstance(node.op, indexing.InRange)]
        sources = [*graph.inputs.values(), *graph.states.values(), *self.weights]
        places = {x: n for n, x in enumerate([*sources, *(x for node in nodes for x in node.outputs)])}
        self._results = [places[x] for x in [*graph.results, *(node.outputs[1] for node in self.checks)]]
        self._ops: dict[Op, int] = {}
        self._tensors: dict[TensorType, int] = {}
        self.steps = [
            MlxCall(
                node,
                _lowering(node),
                self._ops.setdefault(node.op, len(self._ops)),
                self._tensors.setdefault(node.outputs[0].type, len(self._tensors)),
                [places[x] for x in node.inputs],
            )
            for node in nodes
        ]
        self._inputs = {value.type for value in graph.inputs.values()}
        self._dynamic = [bool(op.dimensions) for op in self._ops]
        self.footprint = Footprint(graph, nodes, self.weights)

    def sized(self, sizes: Mapping[str, int]) -> Sized:
        """It refuses sizes that MLX could not hold."""
        self.footprint.require_room(sizes)
        shapes = [tensor.shape_at(sizes) for tensor in self._tensors]
        axes = (size for shape in [*shapes, *(x.shape_at(sizes) for x in self._inputs)] for size in shape)
        if (longest := max(axes, default=0)) > memory.LONGEST_AXIS:
            raise ShoalError(
                f"device 'mlx' takes at most {memory.LONGEST_AXIS:,} elements on an axis, "
                f"and one has {longest:,}"
            )
        return Sized(
            [op.at(sizes) if dynamic else op for op, dynamic in zip(self._ops, self._dynamic)], shapes
        )

    def build(self, sized: Sized, *sources: mx.array) -> list[mx.array]:
        """The outputs, the new states, and each check's extremes, none of them computed yet."""
        arrays = list(sources)
        for _ in self.walk(sized, arrays):
            pass
        return [mx.contiguous(arrays[place]) for place in self._results]

    def walk(self, sized: Sized, arrays: list[mx.array]) -> Iterator[Node]:
        """Extend the sources with each step's results in turn."""
        ops, shapes = sized
        for node, lowering, op, tensor, operands in self.steps:
            if 0 in shapes[tensor]:
                arrays += _nothing(node.outputs, shapes[tensor])
            elif type(result := lowering(ops[op], *[arrays[place] for place in operands])) is tuple:
                arrays += result
            else:
                arrays.append(result)
            yield node


def _split(graph: Graph) -> tuple[list[Node], list[Value]]:
    """The nodes that each run computes, and the values that it finds ready on the device."""
    needed = dict.fromkeys(graph.results)
    nodes = []
    for node in reversed(graph.nodes):
        if not isinstance(node.op, PreparedWeight | Constant) and any(x in needed for x in node.outputs):
            needed.update(dict.fromkeys(node.inputs))
            nodes.append(node)
    held = [x for x in needed if isinstance(x.op, PreparedWeight | Constant) or graph.params.get(x.name) is x]
    return nodes[::-1], held


def _lowering(node: Node) -> Lowering:
    if node.op.name not in LOWERINGS:
        raise ShoalError(f"device 'mlx' cannot run {node.op.name} ({node.origin})")
    return indexing.scatter_on_host if indexing.needs_host(node) else LOWERINGS[node.op.name]


def _nothing(results: Sequence[Value], shape: tuple[int, ...]) -> list[mx.array]:
    """For a step whose result is empty. Only `InRange` has a second, and no indices have no extremes."""
    return [mx.zeros(shape, memory.DTYPES[value.dtype]) for value in results]
