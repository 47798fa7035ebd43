"""Moves argsort and top-k from the host into a kernel where the keys fit 32 bits, to avoid a graph break."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.compiler.passes.pass_driver import replace_nodes
from shoal.ir import Array, Checks, DType, Graph, Node, Op, Size, TensorType, Value, apply
from shoal.ops.sorting import ArgSort
from shoal.ops.views import moveaxis

_MAX_SHORT_SORT = 1024


@dataclass(frozen=True)
class SortRows(Op):
    """An argsort or top-k along the last axis of a float32 or int32 tensor, computed by the sort kernel."""

    count: Size
    descending: bool

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return TensorType(DType.int64, (*x.shape[:-1], self.count))

    def reference(self, x: Array) -> Array:
        return ArgSort(x.ndim - 1, self.count, self.descending).reference(x)


def is_short_sort(node: Node) -> bool:
    """Whether a node is a sort that every device runs in a kernel, such as a router's choice of experts."""
    if not isinstance(node.op, ArgSort) or not _has_32_bit_keys(node):
        return False
    length = node.inputs[0].shape[node.op.axis]
    return isinstance(length, int) and length <= _MAX_SHORT_SORT


def _has_32_bit_keys(node: Node) -> bool:
    return (dtype := node.inputs[0].dtype) in (DType.float32, DType.int32) or dtype.itemsize < 4


def sort_in_kernels(graph: Graph, *, short_only: bool = False) -> Graph:
    def is_supported(op: ArgSort, node: Node) -> bool:
        return is_short_sort(node) if short_only else _has_32_bit_keys(node)

    def build(op: ArgSort, node: Node, x: Value) -> Value:
        rows = moveaxis(x if x.dtype.kind == "f" else x.astype(DType.int32), op.axis, -1)
        return moveaxis(apply(SortRows(op.count, op.descending), rows), -1, op.axis)

    return replace_nodes(graph, ArgSort, is_supported, build)
