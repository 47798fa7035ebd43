"""Tracks the graph that a Python function is being traced into. Ops cannot always tell from their operands,
since a function may close over Values of an outer graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from shoal.errors import ShoalError, user_line
from shoal.ir.graph import Graph
from shoal.ir.op import Op
from shoal.ir.value import Value

TRACED: ContextVar[Graph | None] = ContextVar("traced", default=None)


@contextlib.contextmanager
def tracing(graph: Graph) -> Iterator[Graph]:
    token = TRACED.set(graph)
    try:
        yield graph
    finally:
        TRACED.reset(token)


def apply(op: Op, *operands: Value) -> Value:
    """Apply an op that has one result, in the graph that encloses its operands."""
    return enclosing_graph(operands).apply(op, *operands)[0]


def enclosing_graph(operands: Sequence[object]) -> Graph:
    """The graph to which an op on `operands` is added. That is the graph being traced if the operands are
    visible from it, so that a branch's work stays inside the branch, and otherwise their innermost graph."""
    traced = TRACED.get()
    graphs = [operand.graph for operand in operands if isinstance(operand, Value)]
    if not graphs:
        if traced:
            return traced
        raise ShoalError(f"an op needs a Value among its operands: see Graph.constant or jit ({user_line()})")
    return traced_within(max(graphs, key=lambda graph: graph.depth))


def traced_within(graph: Graph) -> Graph:
    """The graph being traced if it is nested inside `graph`, and otherwise `graph` itself."""
    traced = ancestor = TRACED.get()
    while ancestor and ancestor is not graph:
        ancestor = ancestor.parent
    return traced if traced and ancestor else graph
