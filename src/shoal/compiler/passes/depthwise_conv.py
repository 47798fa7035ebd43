"""Choosing the convolutions that the depthwise kernel takes."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.compiler.capabilities import Capabilities
from shoal.ir import Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ops.convolution import Conv
from shoal.ops.views import moveaxis

_LEAST_CHANNELS = 8
_LONGEST_STRIDE, _LONGEST_REACH = 2, 37
"""These bound the patch of inputs that a task holds."""


@dataclass(frozen=True)
class DepthwiseConv(Op):
    """Channels come last in the image and the result. The filters are [taps, channels]."""

    conv: Conv

    def infer(self, check: Checks, x: TensorType, filters: TensorType) -> TensorType:
        batch, *spatial, channels = x.shape
        positions = self.conv.positions(check, x.with_shape((batch, channels, *spatial)))
        return x.with_shape((batch, *positions, channels))


def depthwise(graph: Graph, capabilities: Capabilities) -> Graph:
    if not capabilities.has_convolutions or not any(map(_suits, graph.nodes)):
        return graph

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (isinstance(node.op, Conv) and _suits(node)):
            return None
        x, weights = (translation[value] for value in node.inputs)
        filters = weights.reshape(node.op.groups, -1).T
        return moveaxis(apply(DepthwiseConv(node.op), moveaxis(x, 1, -1), filters), -1, 1)

    return rewrite(graph, rule, Conv)


def _suits(node: Node) -> bool:
    op = node.op
    if not (isinstance(op, Conv) and len(op.window) <= 2 and op.groups >= _LEAST_CHANNELS):
        return False
    x, weights = node.inputs
    plain = x.dtype is DType.float32 and x.size != 0 and x.shape[1] == op.groups
    compact = max(op.strides) <= _LONGEST_STRIDE and max(op.view.reach) <= _LONGEST_REACH
    return plain and compact and weights.shape[:2] == (op.groups, 1)
