"""The GPU kernel for argsort and top-k of short rows, such as a router's scores for its experts."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, product
from shoal.kernels.common.builder import Point
from shoal.kernels.common.sort_keys import sort_keys
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder
from shoal.kernels.lang.expr import Expr, Index, as_expr
from shoal.kernels.specs.sort import SortSpec


@dataclass(frozen=True)
class RankSort(Kernel):
    """A thread finds one element's rank by counting the elements of its row that sort before it. The work is
    quadratic in a row's length, but needs no synchronisation."""

    op: SortSpec

    name = "sort"

    @property
    def groups(self) -> Size:
        return ceil_divide(product(self.op.keys.shape), THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        op = self.op
        item, in_range = k.clamp(k.group * THREADS + k.thread, k.size(product(op.keys.shape)))
        row, own = k.unravel(item, op.keys.shape[1:])

        def key(index: Index) -> Expr:
            return k.let(sort_keys(k.read(op.keys, Point((row, index))), op.descending))

        own_key, rank = key(own), k.accumulator(DType.int32)
        with k.loop(0, k.size(op.keys.shape[1])) as other:
            other_key = key(other)
            precedes = (other_key < own_key) | other_key.eq(own_key) & (other < own)
            rank.set(rank.get() + precedes.to(DType.int32))
        with k.when(in_range & (rank.get() < k.size(op.indices.shape[1]))):
            k.write(op.indices, Point((row, rank.get())), as_expr(own).to(DType.int64))
