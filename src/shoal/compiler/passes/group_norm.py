"""Group norm after a convolution, whose channels lie last in memory.

A group is then a few numbers in every pixel, too few for a vector. So the statistics are summed channel by
channel, and only those sums are joined in groups.
"""

from __future__ import annotations

from shoal.compiler.capabilities import Capabilities
from shoal.ir import Graph, Node, Size, Value
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ops.convolution import Conv
from shoal.ops.normalization import LayerNorm
from shoal.ops.views import Reshape, broadcast_to


def group_norm(graph: Graph, capabilities: Capabilities) -> Graph:
    convolved: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, Conv) or not convolved.isdisjoint(node.inputs):
            convolved.update(node.outputs)

    def suits(node: Node) -> bool:
        return (
            isinstance(node.op, LayerNorm)
            and node.inputs[0] in convolved
            and _has_groups(node.op, *node.inputs)
        )

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (isinstance(node.op, LayerNorm) and suits(node)):
            return None
        (grouped,), groups = node.inputs, node.inputs[0].shape[1]
        x = translation[grouped.operands[0]]
        normal, _ = node.op.statistics(x, average=lambda y: _group_means(y, groups))
        return normal.reshape(grouped.shape)

    return rewrite(graph, rule, LayerNorm) if any(map(suits, graph.nodes)) else graph


def _group_means(x: Value, groups: Size) -> Value:
    means = x.mean(tuple(range(2, x.ndim)), keepdims=True)
    members = means.reshape(x.shape[0], groups, x.shape[1] // groups)
    # Dividing after the broadcast stores a number for each channel, to be read in vectors.
    totals = broadcast_to(members.sum(2, keepdims=True), members.shape)
    return (totals / members.shape[2]).reshape(means.shape)


def _has_groups(op: LayerNorm, grouped: Value) -> bool:
    if not isinstance(grouped.op, Reshape) or grouped.ndim < 3 or op.axes != tuple(range(2, grouped.ndim)):
        return False
    (x,), (batch, groups, *_) = grouped.operands, grouped.shape
    if x.ndim < 3 or x.shape[0] != batch or not (isinstance(groups, int) and isinstance(x.shape[1], int)):
        return False
    return 0 < groups < x.shape[1] and x.shape[1] % groups == 0
