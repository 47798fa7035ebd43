"""Float32 master weights for the params that a graph declares in a 16-bit float."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from shoal.ir import DType, Graph, Node, TensorType, Value
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import ValueMap, clone_interface, live_nodes, replay
from shoal.ops.concat import Concat
from shoal.ops.control_flow import HostOp
from shoal.ops.indexing import Gather
from shoal.ops.promotion import Cast
from shoal.ops.views import View


def with_master_weights(graph: Graph, trained: Collection[str]) -> Graph:
    """The graph with its trained 16-bit params declared as float32 master weights, with no values bound.

    Where the graph casts such a param to a wider float, it reads the master weight itself, even if it first
    slices, transposes, gathers or concatenates the param. Every other use reads a rounded copy.
    """
    half_params = {name: x for name, x in graph.params.items() if name in trained and x.dtype in HALF_FLOATS}
    if not half_params:
        return graph
    new, translation = clone_interface(graph)
    masters = {}
    for name, x in half_params.items():
        masters[x] = new.params[name] = Value(new, TensorType(DType.float32, x.shape), name=name)
        translation[x] = masters[x].astype(x.dtype)
        new.arrays.pop(name, None)
    return _rebuild(graph, new, translation, masters)


def _rebuild(graph: Graph, new: Graph, translation: ValueMap, masters: ValueMap) -> Graph:
    """Copy the nodes of `graph` into `new`. `masters` maps each old 16-bit value to its float32 original."""

    def rule(into: Graph, node: Node, values: ValueMap) -> Value | tuple[Value, ...] | None:
        op = node.op
        if masters.keys().isdisjoint(node.inputs):
            return None
        if isinstance(op, Cast) and op.dtype in (DType.float32, DType.float64):
            return masters[node.inputs[0]].astype(op.dtype)
        if isinstance(op, View | Gather | Concat):
            wide = (masters[x] if x in masters else values[x].astype(x.dtype.widened) for x in node.inputs)
            masters[node.outputs[0]] = into.apply(op, *wide)[0]
        elif isinstance(op, HostOp) and op.subgraphs:
            # Loop-invariant operands come last, so master weights can be appended as further invariants.
            invariants = range(-op.invariant_count(len(node.inputs)), 0)
            extra = {k: masters[node.inputs[k]] for k in invariants if node.inputs[k] in masters}
            bodies = {key: _extend_body(x, extra) for key, x in op.attributes.items() if isinstance(x, Graph)}
            op = dataclasses.replace(op, **bodies)
            return into.apply(op, *(values[x] for x in node.inputs), *extra.values())
        return None

    replay(live_nodes(graph.nodes, graph.results), new, translation, rule)
    new.outputs = {name: translation[value] for name, value in graph.outputs.items()}
    new.updates = {name: translation[value] for name, value in graph.updates.items()}
    new.nodes = live_nodes(new.nodes, new.results)
    return new


def _extend_body(body: Graph, extra: Mapping[int, Value]) -> Graph:
    """A control-flow op's subgraph, with an extra master-weight input for each input position in `extra`."""
    new, translation = clone_interface(body)
    inputs = list(body.inputs.values())
    masters = {
        inputs[position]: new.input(unused_name("master", new.sources), x.shape, x.dtype)
        for position, x in extra.items()
    }
    return _rebuild(body, new, translation, masters)
