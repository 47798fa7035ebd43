"""Rewrites a convolution with too few output channels to fill a vector, such as one that produces RGB.

Each filter tap along the last axis becomes its own set of output channels, and those partial outputs are then
shifted and added. No weight is padded with zeros, so an infinity in the input reaches only its own windows.
"""

from __future__ import annotations

from dataclasses import replace

from shoal.compiler.buffers import size_hint
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pass_driver import replace_nodes
from shoal.ir import Graph, Node, Value, apply
from shoal.ir.sizes import evaluate, product
from shoal.ops.convolution import Conv
from shoal.ops.transform_rules import sum_of
from shoal.ops.views import moveaxis, narrow

_MIN_FMAS_PER_TAP = 32
"""The fewest multiply-adds behind each tap's partial output for the rewrite to pay off. With fewer, adding up
the partial outputs costs as much as the fuller vectors save."""
_MAX_TAPS = 16


def few_filters(graph: Graph, capabilities: Capabilities) -> Graph:
    def matches(op: Conv, node: Node) -> bool:
        dtype, (filters, *others, taps) = node.inputs[1].type
        is_narrow = isinstance(filters, int) and 1 < filters <= capabilities.panel_width(dtype) // 4
        pays_off = 2 < size_hint(taps) <= _MAX_TAPS and size_hint(product(others)) >= _MIN_FMAS_PER_TAP
        return (op.groups, op.strides[-1]) == (1, 1) and is_narrow and pays_off

    return replace_nodes(graph, Conv, matches, _split_taps) if capabilities.has_convolutions else graph


def _split_taps(op: Conv, node: Node, x: Value, weights: Value) -> Value:
    filters, taps, length = evaluate(weights.shape[0], {}), op.window[-1], node.outputs[0].shape[-1]
    per_tap = moveaxis(weights, -1, 0).reshape(taps * filters, *weights.shape[1:-1], 1)
    partials = apply(replace(op, window=(*op.window[:-1], 1)), x, per_tap)
    return sum_of(
        narrow(narrow(partials, 1, tap * filters, filters), x.ndim - 1, tap * op.dilations[-1], length)
        for tap in range(taps)
    )
