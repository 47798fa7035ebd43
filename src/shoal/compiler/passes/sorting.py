"""Sorting in a kernel, where the elements fit 32 bits, so that a top-k does not split a program."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import Array, Checks, DType, Graph, Node, Op, Size, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.ops.sorting import ArgSort
from shoal.ops.views import moveaxis


@dataclass(frozen=True)
class SortRows(Op):
    """`ArgSort` along the last axis, of float32 or int32."""

    count: Size
    descending: bool

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return TensorType(DType.int64, (*x.shape[:-1], self.count))

    def reference(self, x: Array) -> Array:
        return ArgSort(x.ndim - 1, self.count, self.descending).reference(x)


def sort_in_kernels(graph: Graph) -> Graph:
    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if not (isinstance(op := node.op, ArgSort) and _suits(node)):
            return None
        x = translation[node.inputs[0]]
        rows = moveaxis(x if x.dtype.kind == "f" else x.astype(DType.int32), op.axis, -1)
        return moveaxis(apply(SortRows(op.count, op.descending), rows), -1, op.axis)

    return rewrite(graph, rule, ArgSort) if any(map(_suits, graph.nodes)) else graph


def _suits(node: Node) -> bool:
    if not isinstance(node.op, ArgSort):
        return False
    return (dtype := node.inputs[0].dtype) in (DType.float32, DType.int32) or dtype.itemsize < 4
