"""Convolutions with too few filters to fill a vector, such as the one that ends a network in an RGB image.

Each tap along the last axis becomes a set of filters of its own, and their results are shifted and added. No
weight is padded with zeros, so an infinity reaches only the results that it belongs to.
"""

from __future__ import annotations

from dataclasses import replace

from shoal.compiler.buffers import typical
from shoal.compiler.capabilities import Capabilities
from shoal.ir import Graph, Node, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ir.sizes import evaluate, product
from shoal.ops.convolution import Conv
from shoal.ops.rule_helpers import sum_of
from shoal.ops.views import moveaxis, narrow

_LEAST_DEPTH = 32
"""Products for each tap's result. With fewer, adding those results up costs what the lanes save."""
_MOST_TAPS = 16


def few_filters(graph: Graph, capabilities: Capabilities) -> Graph:
    def suits(node: Node) -> bool:
        op = node.op
        if not isinstance(op, Conv) or (op.groups, op.strides[-1]) != (1, 1):
            return False
        dtype, (filters, *depth, taps) = node.inputs[1].type
        is_narrow = isinstance(filters, int) and 1 < filters <= capabilities.panel_width(dtype) // 4
        return is_narrow and 2 < typical(taps) <= _MOST_TAPS and typical(product(depth)) >= _LEAST_DEPTH

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (isinstance(op := node.op, Conv) and suits(node)):
            return None
        x, weights = (translation[value] for value in node.inputs)
        filters, taps, length = evaluate(weights.shape[0], {}), op.window[-1], node.outputs[0].shape[-1]
        apart = moveaxis(weights, -1, 0).reshape(taps * filters, *weights.shape[1:-1], 1)
        parts = apply(replace(op, window=(*op.window[:-1], 1)), x, apart)
        return sum_of(
            narrow(narrow(parts, 1, tap * filters, filters), x.ndim - 1, tap * op.dilations[-1], length)
            for tap in range(taps)
        )

    return (
        rewrite(graph, rule, Conv)
        if capabilities.has_convolutions and any(map(suits, graph.nodes))
        else graph
    )
