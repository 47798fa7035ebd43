"""A driver for passes that replace some nodes of one op class and leave the rest of a graph alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from shoal.ir import Graph, Node, Op, Value
from shoal.ir.rewrite import ValueMap, rewrite

AnyOp = TypeVar("AnyOp", bound=Op)


def replace_nodes(
    graph: Graph, kind: type[AnyOp], matches: Callable[[AnyOp, Node], bool], build: Callable[..., Value]
) -> Graph:
    """Replace each node of op class `kind` that `matches` by `build(op, node, *operands)`.

    The node belongs to the old graph and the operands to the new one. If nothing matches, the graph is
    returned as it is, which saves a copy.
    """
    matched = {node for node in graph.nodes if isinstance(node.op, kind) and matches(node.op, node)}

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        return build(node.op, node, *(translation[x] for x in node.inputs)) if node in matched else None

    return rewrite(graph, rule, kind) if matched else graph
