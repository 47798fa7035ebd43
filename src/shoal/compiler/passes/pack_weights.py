"""Weight packing. What depends on weights alone is rearranged when they are set, and not in each run."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from shoal.compiler.capabilities import Capabilities
from shoal.ir import Array, Checks, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.rewrite import ValueMap, copy_node, rewrite
from shoal.ir.sizes import evaluate
from shoal.ops.concat import Concat, pad
from shoal.ops.creation import Constant
from shoal.ops.elementwise import Elementwise
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.reductions import Reduction
from shoal.ops.views import BroadcastTo, Pad, Transpose, View, Windows

_LARGEST_FIXED_PRODUCT = 1 << 24


class PreparedWeight(Op):
    """Its operand, computed ahead of the runs and stored in row-major order."""

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class PackedMatmul(Op):
    """A matmul whose right operand is cut into panels of columns: [..., panels, depth, width]."""

    columns: int

    def infer(self, check: Checks, x: TensorType, panels: TensorType) -> TensorType:
        return Matmul().infer(check, x, x.with_shape((*panels.shape[:-3], panels.shape[-2], self.columns)))


def pack_weights(graph: Graph, capabilities: Capabilities) -> Graph:
    fixed = invariant_values(graph) | _already_prepared(graph)
    costly: set[Value] = set()
    packed: dict[Value, Value] = {}

    def rule(new: Graph, node: Node, mapped: ValueMap) -> Value | tuple[Value, ...] | None:
        if node.outputs[0] in fixed or isinstance(node.op, PreparedWeight):
            if isinstance(node.op, Transpose | Matmul) or costly.intersection(node.inputs):
                costly.update(node.outputs)
            return None
        if isinstance(node.op, Matmul) and node.inputs[1] in fixed and node.inputs[1].size != 0:
            x, weights = node.inputs
            if weights not in packed:
                panels = panels_of(_without_widening(mapped[weights]), capabilities.panel_width(x.dtype))
                packed[weights] = apply(PreparedWeight(), panels)
            return apply(PackedMatmul(evaluate(weights.shape[-1], {})), mapped[x], packed[weights])
        # A transposed weight would be read with a stride in every run, and a product worked out again.
        return copy_node(
            new,
            node,
            {x: apply(PreparedWeight(), mapped[x]) if x in costly else mapped[x] for x in node.inputs},
        )

    return rewrite(graph, rule)


def invariant_values(graph: Graph) -> set[Value]:
    """The params and constants, and what cheap ops make of them without repeating them.

    That may take one matmul, as a low-rank update or a projected table of positions does.
    """
    fixed = set(graph.params.values())
    multiplied: set[Value] = set()
    for node in graph.nodes:
        result = node.outputs[0]
        if fixed.issuperset(node.inputs) and result.type.is_static and not node.op.dimensions:
            same_size = any(x.size == result.size for x in node.inputs)
            if isinstance(node.op, Elementwise | Cast | BroadcastTo | Windows):
                fixed.update([result] if same_size else [])
            elif isinstance(node.op, Constant | View | Concat | Pad | Reduction):
                fixed.add(result)
            elif isinstance(node.op, Matmul) and multiplied.isdisjoint(node.inputs):
                fixed.update([result] if evaluate(result.size, {}) <= _LARGEST_FIXED_PRODUCT else [])
            if isinstance(node.op, Matmul) or not multiplied.isdisjoint(node.inputs):
                multiplied.add(result)
    return fixed


def _already_prepared(graph: Graph) -> set[Value]:
    """All that an earlier pass's prepared weights are computed from."""
    sources: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, PreparedWeight) or node.outputs[0] in sources:
            sources.update(node.inputs)
    return sources


def _without_widening(weights: Value) -> Value:
    """Views of 16-bit weights rather than of their cast. The kernel widens them, and reads half the bytes."""
    source, views = weights, []
    while isinstance(source.op, View):
        views.append(source.op)
        source = source.operands[0]
    if not (
        isinstance(source.op, Cast) and source.operands[0].dtype in HALF_FLOATS and source.dtype.kind == "f"
    ):
        return weights
    return functools.reduce(lambda x, view: apply(view, x), reversed(views), source.operands[0])


def panels_of(weights: Value, width: int) -> Value:
    """[..., depth, columns] as [..., panels, depth, width], filled out with zeros."""
    *batch, depth, columns = weights.shape
    padded = pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -columns % width)])
    return padded.reshape(*batch, depth, -1, width).swapaxes(-2, -3)
