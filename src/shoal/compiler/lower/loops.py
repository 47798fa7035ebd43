"""Lowering a loop. The number of its turn is a dimension, so rows are views and results are plain stores.

A carried value has two halves, which take turns: one is read while the other is written.
"""

from __future__ import annotations

from collections.abc import Iterator

from shoal.compiler.buffers import Buffer, Immediate, TensorView
from shoal.compiler.fusion.groups import CountedLoop
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.lower.primitives import lower_node
from shoal.compiler.passes.inline_loops import BeginLoop, EndLoop
from shoal.ir import DType, Graph, Node, Size, Value
from shoal.ir.graph import unused_name
from shoal.ir.sizes import named, names_within
from shoal.kernels.lang.layout import Layout


def turn_dimension(graph: Graph) -> str:
    """Loops in line never nest, so they all share one, and equal bodies have equal kernels."""
    taken = names_within(tuple(x.shape for x in graph.inputs.values()))
    return unused_name("turn", taken.union(*(node.op.dimensions for node in graph.nodes)))


def lower_loop(begin: Node, following: Iterator[Node], to: Lowering, dimension: str) -> None:
    """Takes the loop's nodes from those `following`, up to its end."""
    op = begin.op
    assert isinstance(op, BeginLoop)
    turn, carried = named(dimension), begin.inputs[: op.carried]
    pairs = [Buffer(x.dtype, 2 * x.size, "carried") for x in carried]
    for x, pair in zip(carried, pairs):
        to.fuser.store(to.tensors[x], _piece(pair, x, 0), begin)
    given = [
        TensorView(Immediate(DType.int64, "size", turn), Layout(())),
        *(_piece(pair, x, turn % 2) for x, pair in zip(carried, pairs)),
        *(_row(to, x, turn) for x in begin.inputs[op.carried :]),
    ]
    with to.looping(CountedLoop(op.number, dimension, op.turns)):
        to.tensors.update(zip(begin.outputs, given))
        while not isinstance((node := next(following)).op, EndLoop):
            lower_node(node, to)
        blocks = [Buffer(x.dtype, x.size) for x in node.outputs[op.carried :]]
        places = [(turn + 1) % 2] * len(pairs) + [turn] * len(blocks)
        for x, buffer, place in zip(node.inputs[1:], [*pairs, *blocks], places):
            to.fuser.store(to.tensors[x], _piece(buffer, x, place), node)
    places = [op.turns % 2] * len(pairs) + [0] * len(blocks)
    for x, buffer, place in zip(node.outputs, [*pairs, *blocks], places):
        to.tensors[x] = _piece(buffer, x, place)


def _piece(buffer: Buffer, like: Value, place: Size) -> TensorView:
    return TensorView(buffer, Layout.dense(like.shape, offset=place * like.size))


def _row(to: Lowering, x: Value, turn: Size) -> TensorView:
    starts, shape = (turn, *[0] * (x.ndim - 1)), (1, *x.shape[1:])
    source, layout = to.view(x, lambda layout: layout.slice(starts, shape, [1] * x.ndim))
    return TensorView(source, Layout(layout.axes[1:], layout.offset))
