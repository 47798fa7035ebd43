"""Choosing the convolutions that Winograd's method speeds up, and transforming their filters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from shoal.compiler.buffers import typical
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.passes.pack_weights import PreparedWeight, invariant_values, panels_of
from shoal.ir import Array, Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ir.sizes import evaluate, product
from shoal.kernels.specs.convolution import FILTER_TRANSFORM, POINTS, TAPS
from shoal.ops.convolution import Conv
from shoal.ops.views import moveaxis

_CHANNEL_MULTIPLE = 16
_LEAST_CHANNELS = 32
_LEAST_PIXELS = 36
"""With fewer, the time goes on reading the filters, which the transform makes larger."""
_LEAST_PIXELS_IN_THE_RUN = 512
"""For filters that each run must transform, as in training."""
_TRANSFORM = np.kron(FILTER_TRANSFORM, FILTER_TRANSFORM).astype(np.float32)

Operand = TypeVar("Operand", Array, Value)


class TransformFilters(Op):
    """From [panels, taps * channels, width] to [panels, points * channels, width]."""

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], x.shape[1] // TAPS * POINTS, x.shape[2]))

    def reference(self, x: Array) -> Array:
        return _transformed(_TRANSFORM, x)


def _transformed(transform: Operand, x: Operand) -> Operand:
    panels, _, width = x.shape
    return (transform @ x.reshape(panels, TAPS, -1)).reshape(panels, -1, width)


@dataclass(frozen=True)
class WinogradConv(Op):
    """Channels come last in the image and the result. The filters come transformed, and then as they were."""

    conv: Conv
    filters: int

    def infer(self, check: Checks, x: TensorType, *filters: TensorType) -> TensorType:
        positions = self.conv.positions(check, x.with_shape((x.shape[0], x.shape[3], *x.shape[1:3])))
        return x.with_shape((x.shape[0], *positions, self.filters))


def winograd(graph: Graph, capabilities: Capabilities) -> Graph:
    if not capabilities.has_convolutions or not any(map(_suits, graph.nodes)):
        return graph
    fixed = invariant_values(graph)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (isinstance(node.op, Conv) and _suits(node)):
            return None
        if not (is_fixed := node.inputs[1] in fixed) and _pixels(node) < _LEAST_PIXELS_IN_THE_RUN:
            return None
        x, weights = (translation[value] for value in node.inputs)
        filters = evaluate(weights.shape[0], {})
        direct = panels_of(
            weights.transpose(2, 3, 1, 0).reshape(-1, filters), capabilities.panel_width(x.dtype)
        )
        if is_fixed:
            forms = [apply(PreparedWeight(), each) for each in (apply(TransformFilters(), direct), direct)]
        else:
            forms = [_transformed(new.constant(_TRANSFORM), direct), direct]
        result = apply(WinogradConv(node.op, filters), moveaxis(x, 1, -1), *forms)
        return moveaxis(result, -1, 1)

    return rewrite(graph, rule, Conv)


def _suits(node: Node) -> bool:
    op = node.op
    if not (isinstance(op, Conv) and op.window == (3, 3) and {*op.strides, *op.dilations, op.groups} == {1}):
        return False
    x, weights = node.inputs
    filters, channels = map(typical, weights.shape[:2])
    wide = min(filters, channels) >= _LEAST_CHANNELS and channels % _CHANNEL_MULTIPLE == 0
    plain = x.dtype is DType.float32 and weights.type.is_static and x.shape[1] == channels and x.size != 0
    # With more padding, an empty image would have results, and the kernel no pixel to read.
    snug = all(
        before + after in (0, 1, 2) and isinstance(before, int) for before, after in zip(op.before, op.after)
    )
    return plain and snug and wide and _pixels(node) >= _LEAST_PIXELS


def _pixels(node: Node) -> int:
    batch, _, *positions = node.outputs[0].shape
    return typical(batch * product(positions))
