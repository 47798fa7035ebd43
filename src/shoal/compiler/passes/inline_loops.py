"""Counted loops in line with the rest of a graph, so that every pass sees their bodies and a run is native.

A loop's nodes are those that depend on its `BeginLoop`, up to its `EndLoop`. The others run once, wherever
they stand, so passes may add and merge nodes as if there were no loops.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.ir import Checks, DType, Graph, Node, Op, Size, TensorType, Value
from shoal.ir.rewrite import ValueMap, inline, live_nodes, rewrite
from shoal.ir.sizes import maximum, minimum, surely_at_least
from shoal.ops.control_flow import HostOp
from shoal.ops.creation import SizeOf, scalar_of
from shoal.ops.elementwise import Elementwise
from shoal.ops.loops import ENDLESS, Loop
from shoal.ops.operands import Cast
from shoal.ops.views import Reshape, View


@dataclass(frozen=True)
class BeginLoop(Op):
    """From the first carried values and the scanned tensors to a turn's number, its values and its rows."""

    number: int
    """It keeps two loops on the same operands apart."""
    turns: Size
    carried: int

    moves_data = True

    def infer(self, check: Checks, *operands: TensorType) -> tuple[TensorType, ...]:
        rows = (x.with_shape(x.shape[1:]) for x in operands[self.carried :])
        return TensorType(DType.int64, ()), *operands[: self.carried], *rows


@dataclass(frozen=True)
class EndLoop(Op):
    """From a turn's number, the values that it leaves and its rows, to the last values and all the rows."""

    turns: Size
    carried: int

    moves_data = True

    def infer(self, check: Checks, turn: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        collected = (x.with_shape((self.turns, *x.shape)) for x in operands[self.carried :])
        return *operands[: self.carried], *collected


def inline_loops(graph: Graph) -> Graph:
    """Any other loop stays a host op."""
    numbers = itertools.count()

    def rule(new: Graph, node: Node, translation: ValueMap) -> Sequence[Value] | None:
        op = node.op
        assert isinstance(op, Loop)
        if (turns := _turns(op, node)) is None or not _is_steady(op, node, turns):
            return None
        if not surely_at_least(turns, 1) and _checks_ahead(op, graph):
            return None
        carried, scanned, rest = op.parts([translation[x] for x in node.inputs])
        turn, *values = new.apply(BeginLoop(next(numbers), turns, op.carried), *carried, *scanned)
        _, *results = inline(op.body, new, [turn, *values, *rest])
        return new.apply(EndLoop(turns, op.carried), turn, *results)

    return rewrite(graph, rule, Loop) if any(isinstance(x.op, Loop) for x in graph.nodes) else graph


def hoisted(nodes: Sequence[Node]) -> list[Node]:
    """The same nodes, with those that need run only once moved ahead of the loop that they stand in."""
    ordered: list[Node] = []
    loop: list[Node] = []
    changing: set[Value] = set()
    for node in nodes:
        if isinstance(node.op, EndLoop):
            ordered += [*loop, node]
            loop, changing = [], set()
        elif isinstance(node.op, BeginLoop) or not changing.isdisjoint(node.inputs):
            loop.append(node)
            changing.update(node.outputs)
        else:
            ordered.append(node)
    return ordered


def _turns(op: Loop, node: Node) -> Size | None:
    """How many it takes, if the sizes alone decide that."""
    most, *flags = map(_known, (*node.inputs[:2], op.body.results[0]))
    if most is None or flags != [1, 1]:
        return None
    turns = maximum(most, 0)
    for x in op.parts(node.inputs)[1]:
        turns = minimum(turns, x.shape[0])
    return None if turns == ENDLESS else turns


def _known(value: Value) -> Size | None:
    while isinstance(value.op, Reshape):
        (value,) = value.operands
    if isinstance(value.op, SizeOf):
        return value.op.size
    return None if (number := scalar_of(value)) is None else int(number)


def _is_steady(op: Loop, node: Node, turns: Size) -> bool:
    """Whether every turn is the same native work, on tensors that are not known to be empty."""
    (carried, scanned, _), results = op.parts(node.inputs), op.body.results[1:]
    given = [*(x.type for x in carried), *(x.type.with_shape(x.shape[1:]) for x in scanned)]
    left = [x.type for x in results[: op.carried]]
    return (
        not op.names
        and not any(isinstance(each.op, HostOp) for each in op.body.nodes)
        and given == [x.type for x in op.body.inputs.values()][1 : 1 + len(given)]
        and left == given[: op.carried]
        and op.shapes == (*(x.shape for x in left), *((turns, *x.shape) for x in results[op.carried :]))
        and not any(0 in shape for shape in [(turns,), *(x.shape for x in given), *op.shapes])
    )


def _checks_ahead(op: Loop, graph: Graph) -> bool:
    """Whether the body checks sizes or indices that no turn changes. A loop of no turns must not fail so."""
    changing = set(list(op.body.inputs.values())[: 1 + op.carried + op.scanned])
    for node in live_nodes(op.body.nodes, op.body.results):
        has_integers = any(x.dtype.kind in "iu" for x in node.inputs)
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
        elif has_integers and not isinstance(node.op, Elementwise | Cast | View):
            return True
    return not op.body.requirements.keys() <= graph.requirements.keys()
