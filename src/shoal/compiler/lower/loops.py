"""Lowers a counted loop that was inlined in the graph. The iteration index is a dynamic dimension, so a row
of a scanned input is a view, and a row of a stacked output is a plain store.

Each loop-carried value is double-buffered: an iteration reads one half of its buffer and writes the other.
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


def iteration_dimension(graph: Graph) -> str:
    """Pick an unused dimension name for the iteration index. Inlined loops never nest, so they all share this
    name, and equal loop bodies get equal kernels."""
    taken = names_within(tuple(x.shape for x in graph.inputs.values()))
    return unused_name("trip", taken.union(*(node.op.dimensions for node in graph.nodes)))


def lower_loop(begin: Node, nodes: Iterator[Node], ctx: Lowering, dimension: str) -> None:
    """Lower the loop that starts at `begin`, consuming its body from `nodes` up to and including its
    `EndLoop`."""
    op = begin.op
    assert isinstance(op, BeginLoop)
    iteration, carried = named(dimension), begin.inputs[: op.carried]
    carries = [Buffer(x.dtype, 2 * x.size, "carried") for x in carried]
    for x, buffer in zip(carried, carries):
        ctx.fuser.store(ctx.tensors[x], _slot_view(buffer, x, 0), begin)
    arguments = [
        TensorView(Immediate(DType.int64, "size", iteration), Layout(())),
        *(_slot_view(buffer, x, iteration % 2) for x, buffer in zip(carried, carries)),
        *(_row(ctx, x, iteration) for x in begin.inputs[op.carried :]),
    ]
    with ctx.loop_scope(CountedLoop(op.number, dimension, op.trip_count)):
        ctx.tensors.update(zip(begin.outputs, arguments))
        while not isinstance((node := next(nodes)).op, EndLoop):
            lower_node(node, ctx)
        stacked = [Buffer(x.dtype, x.size) for x in node.outputs[op.carried :]]
        slots = [(iteration + 1) % 2] * len(carries) + [iteration] * len(stacked)
        for x, buffer, slot in zip(node.inputs[1:], [*carries, *stacked], slots):
            ctx.fuser.store(ctx.tensors[x], _slot_view(buffer, x, slot), node)
    slots = [op.trip_count % 2] * len(carries) + [0] * len(stacked)
    for x, buffer, slot in zip(node.outputs, [*carries, *stacked], slots):
        ctx.tensors[x] = _slot_view(buffer, x, slot)


def _slot_view(buffer: Buffer, like: Value, slot: Size) -> TensorView:
    return TensorView(buffer, Layout.dense(like.shape, offset=slot * like.size))


def _row(ctx: Lowering, x: Value, iteration: Size) -> TensorView:
    starts, shape = (iteration, *[0] * (x.ndim - 1)), (1, *x.shape[1:])
    source, layout = ctx.view(x, lambda layout: layout.slice(starts, shape, [1] * x.ndim))
    return TensorView(source, Layout(layout.axes[1:], layout.offset))
