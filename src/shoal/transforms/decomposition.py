"""Bringing a graph down to ops that have the rule that a transform needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shoal.errors import ShoalError, user_line
from shoal.ir import Graph, Node, Value
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.op import RuleName
from shoal.ir.rewrite import ValueMap, as_values, clone_interface, copy_node, live_nodes
from shoal.ops.indexing import Scatter
from shoal.ops.reductions import Max, Min, Prod

_LACKS = {"vjp": "reverse derivative", "jvp": "forward derivative", "batch": "batching rule"}


def differentiable(graph: Graph, wrt: Collection[str], rule: RuleName) -> tuple[Graph, set[Value]]:
    """A copy of `graph` that is ready for `rule`, and its values that vary with the sources named `wrt`."""
    new, translation = clone_interface(graph)
    sources = new.sources
    varying = {sources[name] for name in wrt}

    def expand(old: Graph, known: ValueMap) -> None:
        new.requirements |= old.requirements
        for node in live_nodes(old.nodes, old.results):
            operands = [known[value] for value in node.inputs]
            varies = not node.op.flat and not varying.isdisjoint(operands)
            if varies and (body := _stand_in(node, rule)):
                inner = dict(zip(body.inputs.values(), operands))
                expand(body, inner)
                results = tuple(inner[value] for value in body.results)
            else:
                results = copy_node(new, node, known)
                varying.update(value for value in results if varies and value.dtype.kind == "f")
            known.update(zip(node.outputs, results))

    expand(graph, translation)
    new.outputs = {name: translation[value] for name, value in graph.outputs.items()}
    new.updates = {name: translation[value] for name, value in graph.updates.items()}
    return new, varying


def decomposition(node: Node) -> Graph:
    """A composite node as a graph of simpler ops. One on 16-bit floats first becomes one on float32."""
    if _has_halves(node):
        return _in_float32(node)
    body, operands = _with_inputs_of(node)
    with body.building(node.origin):
        body.set_outputs(*as_values(node.op.decompose(*operands)))
    return body


def require_rule(node: Node, rule: RuleName) -> None:
    if not node.op.has_rule(rule):
        reason = f": {node.op.missing_rules[rule]}" if rule in node.op.missing_rules else ""
        places = ", needed at ".join(dict.fromkeys([node.origin, user_line()]))
        raise ShoalError(f"{node.op.name} has no {_LACKS[rule]}{reason} ({places})")


def varying_names(graph: Graph, varying: Sequence[bool]) -> list[str]:
    return [name for name, varies in zip(graph.inputs, varying, strict=True) if varies]


def _stand_in(node: Node, rule: RuleName) -> Graph | None:
    """The graph to differentiate in place of a node, if the node itself will not do."""
    if all(value.dtype.kind != "f" for value in node.outputs):
        return None
    if _has_halves(node):
        # The derivatives of these primitives count ties or multiply many elements, beyond what 16 bits hold.
        needs_range = isinstance(node.op, Max | Min | Prod | Scatter)
        return _in_float32(node) if node.op.is_composite or needs_range else None
    return decomposition(node) if node.op.is_composite and not node.op.has_rule(rule) else None


def _has_halves(node: Node) -> bool:
    return any(value.dtype in HALF_FLOATS for value in node.inputs)


def _in_float32(node: Node) -> Graph:
    """The node between casts. An op computes in float32 and rounds once, and so must its transforms."""
    body, operands = _with_inputs_of(node)
    with body.building(node.origin):
        results = body.apply(node.op, *(x.astype(x.dtype.widened) for x in operands))
        body.set_outputs(*(wide.astype(value.dtype) for wide, value in zip(results, node.outputs)))
    return body


def _with_inputs_of(node: Node) -> tuple[Graph, list[Value]]:
    body = Graph(node.op.name)
    return body, [body.input(f"operand_{i}", x.shape, x.dtype) for i, x in enumerate(node.inputs)]
