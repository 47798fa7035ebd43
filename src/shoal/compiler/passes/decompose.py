"""Bringing a graph down to what kernels implement."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pack_weights import invariant_values
from shoal.ir import Graph, Node, Value
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.rewrite import ValueMap, as_values, rewrite
from shoal.ir.sizes import product
from shoal.ops.indexing import Scatter
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.reductions import Reduction

_LONGEST_SERIAL_REDUCTION = 1 << 16
_REDUCTION_PIECE = 1 << 12


class CompositeOrigin(str):
    """The origin of the nodes that one composite op became. It reads as the composite's own."""

    composite: Node


def composite_of(node: Node) -> Node:
    """The node as the user knows it: the composite that it is part of, or else itself."""
    return node.origin.composite if isinstance(node.origin, CompositeOrigin) else node


def widen(graph: Graph, capabilities: Capabilities) -> Graph:
    """Compute on 16-bit floats in float32, and round each op's result once."""

    def rule(new: Graph, node: Node, translation: ValueMap) -> Sequence[Value] | None:
        copies = node.op.moves_data or (isinstance(node.op, Scatter) and node.op.mode == "set")
        if (
            copies
            or isinstance(node.op, Cast)
            or not any(value.dtype in HALF_FLOATS for value in node.inputs)
        ):
            return None
        results = new.apply(node.op, *(translation[x].astype(x.dtype.widened) for x in node.inputs))
        return [result.astype(old.dtype) for result, old in zip(results, node.outputs)]

    halves = any(value.dtype in HALF_FLOATS for node in graph.nodes for value in node.inputs)
    return rewrite(graph, rule) if halves else graph


def decompose(graph: Graph, capabilities: Capabilities) -> Graph:
    """Replace every composite op that the back end does not claim."""

    def unclaimed(node: Node) -> bool:
        return node.op.is_composite and not capabilities.claims(node)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Sequence[Value] | None:
        if not unclaimed(node):
            return None
        if not isinstance(origin := node.origin, CompositeOrigin):
            origin = CompositeOrigin(origin)
            origin.composite = node
        with new.building(origin):
            return as_values(node.op.decompose(*(translation[x] for x in node.inputs)))

    while any(map(unclaimed, graph.nodes)):
        graph = rewrite(graph, rule)
    return graph


def reshape_work(graph: Graph, capabilities: Capabilities) -> Graph:
    """Restate work whose shape would leave lanes or cores idle."""

    if not any(map(_is_narrow, graph.nodes)):
        return graph
    fixed = invariant_values(graph)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not _is_narrow(node):
            return None
        if isinstance(node.op, Reduction):
            return _in_pieces(node.op, translation[node.inputs[0]])
        x, y = (translation[x] for x in node.inputs)
        if y.shape[-1] == 1:
            return (x * y.swapaxes(-1, -2)).sum(-1, keepdims=True).astype(x.dtype)
        # Packing an operand for the sake of one row costs more than the product. Weights are packed ahead.
        return (
            None
            if node.inputs[1] in fixed
            else (x.swapaxes(-1, -2) * y).sum(-2, keepdims=True).astype(x.dtype)
        )

    return rewrite(graph, rule, Matmul | Reduction)


def _is_narrow(node: Node) -> bool:
    """Whether it is a matmul by one column or of one row to a matrix, or a reduction to one number."""
    if isinstance(node.op, Matmul):
        x, y = node.inputs
        return y.shape[-1] == 1 or (x.shape[-2] == 1 and product(x.shape[:-2]) == product(y.shape[:-2]))
    return isinstance(node.op, Reduction) and node.outputs[0].size == 1


def _in_pieces(op: Reduction, x: Value) -> Value | None:
    """A long reduction to one number, as many short ones that threads can share, and then one more."""
    if isinstance(x.size, int):
        if x.size <= _LONGEST_SERIAL_REDUCTION:
            return None
        pieces = [size for size in range(_REDUCTION_PIECE, 255, -1) if x.size % size == 0]
        rows = x.reshape(-1, pieces[0]) if pieces else x
    else:
        rows = x
    if rows.ndim < 2 or rows.shape[-1] == 1 or product(rows.shape[:-1]) == 1:
        return None
    partial = x.graph.apply(dataclasses.replace(op, axes=(rows.ndim - 1,)), rows)[0]
    return x.graph.apply(dataclasses.replace(op, axes=tuple(range(rows.ndim))), partial)[0].reshape(
        [1] * x.ndim
    )
