"""Passes that reduce a graph to what kernels implement: widening 16-bit floats, decomposing composites."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.compiler.capabilities import Capabilities
from shoal.ir import Graph, Node, Value
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.rewrite import ValueMap, as_values, rewrite
from shoal.ops.indexing import Scatter
from shoal.ops.paged_attention import PagedAttention
from shoal.ops.promotion import Cast


class CompositeOrigin(str):
    """The source location of the nodes that a composite op was decomposed into. It equals the composite's own
    location, and also refers to the composite's node, for the fuser and for profiles."""

    composite: Node


def composite_of(node: Node) -> Node:
    """The composite op's node that `node` was decomposed from, or else `node` itself."""
    return node.origin.composite if isinstance(node.origin, CompositeOrigin) else node


def widen(graph: Graph, capabilities: Capabilities) -> Graph:
    """Compute ops on float16 and bfloat16 in float32, and round each op's result once. Paged attention
    widens its pages as it reads them."""

    def has_halves(node: Node) -> bool:
        return any(value.dtype in HALF_FLOATS for value in node.inputs)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Sequence[Value] | None:
        copies = node.op.moves_data or (isinstance(node.op, Scatter) and node.op.mode == "set")
        if copies or isinstance(node.op, Cast | PagedAttention) or not has_halves(node):
            return None
        results = new.apply(node.op, *(translation[x].astype(x.dtype.widened) for x in node.inputs))
        return [result.astype(old.dtype) for result, old in zip(results, node.outputs)]

    return rewrite(graph, rule) if any(map(has_halves, graph.nodes)) else graph


def decompose(graph: Graph, capabilities: Capabilities) -> Graph:
    """Decompose each composite op that the back end has no kernel for, until none is left."""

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
