"""Rewrites a group norm that follows a convolution, whose output is channels-last in memory.

A group is then only a few adjacent elements of each pixel, too few to fill a vector. So the statistics are
first reduced per channel, and only those small results are combined by group.
"""

from __future__ import annotations

from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pass_driver import replace_nodes
from shoal.ir import Graph, Node, Size, Value
from shoal.ops.convolution import Conv
from shoal.ops.normalization import LayerNorm
from shoal.ops.views import Reshape, broadcast_to


def group_norm(graph: Graph, capabilities: Capabilities) -> Graph:
    convolved: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, Conv) or not convolved.isdisjoint(node.inputs):
            convolved.update(node.outputs)

    def matches(op: LayerNorm, node: Node) -> bool:
        return node.inputs[0] in convolved and _is_group_norm(op, *node.inputs)

    def build(op: LayerNorm, node: Node, grouped: Value) -> Value:
        (x,), groups = grouped.operands, grouped.shape[1]
        normalised, _ = op.statistics(x, average=lambda y: _group_means(y, groups))
        return normalised.reshape(grouped.shape)

    return replace_nodes(graph, LayerNorm, matches, build)


def _group_means(x: Value, groups: Size) -> Value:
    means = x.mean(tuple(range(2, x.ndim)), keepdims=True)
    members = means.reshape(x.shape[0], groups, x.shape[1] // groups)
    # Dividing after the broadcast makes the kernel store one mean per channel rather than per group, so that
    # its consumers can load whole vectors.
    totals = broadcast_to(members.sum(2, keepdims=True), members.shape)
    return (totals / members.shape[2]).reshape(means.shape)


def _is_group_norm(op: LayerNorm, grouped: Value) -> bool:
    """Whether a layer norm is really a group norm: its input is [batch, channels, ...] reshaped to [batch,
    groups, ...], with several channels per group, and it normalises each group."""
    if not isinstance(grouped.op, Reshape) or grouped.ndim < 3 or op.axes != tuple(range(2, grouped.ndim)):
        return False
    (x,), (batch, groups, *_) = grouped.operands, grouped.shape
    if x.ndim < 3 or x.shape[0] != batch or not (isinstance(groups, int) and isinstance(x.shape[1], int)):
        return False
    return 0 < groups < x.shape[1] and x.shape[1] % groups == 0
