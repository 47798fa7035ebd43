"""Forward-mode differentiation (jvp) of graphs."""

from __future__ import annotations

from collections.abc import Sequence

from shoal import ops
from shoal.ir import Graph, RuleContext, Value
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import rewrite
from shoal.transforms.decompose_for_autodiff import differentiable, require_rule, varying_names


def push_forward(graph: Graph, varying: Sequence[bool]) -> Graph:
    """Returns the jvp of a graph: each varying input, and each float output, is followed by its tangent."""
    names = varying_names(graph, varying)
    new, active = differentiable(graph, names, "jvp")
    tangents: dict[Value, Value] = {}
    for name in graph.inputs:
        value = new.inputs[name] = new.inputs.pop(name)
        if value in active:
            tangents[value] = new.input(unused_name(f"d_{name}", new.inputs), value.shape, value.dtype)
    for node in list(new.nodes):
        given = [tangents.get(value) for value in node.inputs]
        if active.isdisjoint(node.outputs) or all(d is None for d in given):
            continue
        require_rule(node, "jvp")
        with new.building(node.origin):
            at = RuleContext(node.inputs, node.outputs, tuple(d is not None for d in given), push_forward)
            found = node.op.jvp(at, *given)
            for value, d in zip(node.outputs, [found] if isinstance(found, Value) else found, strict=True):
                if d is not None:
                    tangents[value] = ops.broadcast_to(d, value.shape)
    outputs = []
    for value in new.outputs.values():
        outputs.append(value)
        if value.dtype.kind == "f":
            outputs.append(tangents[value] if value in tangents else ops.zeros_like(value))
    new.set_outputs(*outputs)
    return rewrite(new)
