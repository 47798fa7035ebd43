"""vmap on graphs: rebuilds a graph written for one example so that it handles a leading batch axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from shoal import ops
from shoal.ir import Graph, RuleContext, Size, Value
from shoal.ir.rewrite import as_values, copy_node, live_nodes, rewrite
from shoal.transforms.decompose_for_autodiff import decomposition, require_rule


def inline_batched(
    graph: Graph, into: Graph, operands: Sequence[Value], varying: Sequence[bool], size: Size
) -> list[Value]:
    """Inlines `graph` into another graph, batched over `size` examples, and returns its outputs. Only the
    `varying` operands have a batch axis, and only the outputs that depend on them."""
    mapping = dict(zip(graph.inputs.values(), map(into.adopt, operands), strict=True))
    batched = set(itertools.compress(graph.inputs.values(), varying))
    into.requirements |= graph.requirements
    for node in live_nodes(graph.nodes, graph.results):
        inputs, flags = [mapping[x] for x in node.inputs], tuple(x in batched for x in node.inputs)
        results: Sequence[Value]
        if not any(flags):
            results = copy_node(into, node, mapping)
        elif node.op.is_composite and not node.op.has_rule("batch"):
            results = inline_batched(decomposition(node), into, inputs, flags, size)
        else:
            require_rule(node, "batch")
            with into.building(node.origin):
                at = RuleContext(node.inputs, node.outputs, flags, functools.partial(_batched_body, size))
                results = as_values(node.op.batch(at, *inputs))
        mapping.update(zip(node.outputs, results, strict=True))
        batched.update(old for old, new in zip(node.outputs, results) if new.ndim > old.ndim)
    return [mapping[value] for value in graph.results]


def _batched_body(size: Size, body: Graph, varying: Sequence[bool]) -> Graph:
    new = Graph(body.name)
    operands = [
        new.input(name, (size, *x.shape) if varies else x.shape, x.dtype)
        for (name, x), varies in zip(body.inputs.items(), varying, strict=True)
    ]
    results = inline_batched(body, new, operands, varying, size)
    new.set_outputs(
        *(ops.broadcast_to(x, (size, *example.shape)) for x, example in zip(results, body.results))
    )
    return rewrite(new)
