"""Reads and writes the routing table of a grouped matmul from inside a kernel."""

from __future__ import annotations

from typing import NamedTuple

from shoal.ir import DType
from shoal.kernels.common.builder import LayoutBuilder
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import Expr, Index, as_expr
from shoal.kernels.specs.base import Access
from shoal.kernels.specs.experts import BUCKET_FIELDS, RoutingTable


class Bucket(NamedTuple):
    """`rows` rows that share an expert, and stand from position `first` on among the sorted rows."""

    expert: Index
    first: Index
    rows: Index


class Routing:
    """A kernel's view of a buffer that is laid out as a `RoutingTable`."""

    def __init__(self, k: LayoutBuilder, table: Access, layout: RoutingTable) -> None:
        self._k, self._count, rows = k, k.pointer(table, 0), k.size(layout.rows)
        self._experts, self._sorted_rows, self._buckets = (self._count + (1 + n * rows) for n in range(3))

    def bucket_count(self) -> Expr:
        return self._load(self._count, 0)

    def expert_of(self, row: Index) -> Expr:
        return self._load(self._experts, row)

    def sorted_row(self, position: Index) -> Expr:
        return self._load(self._sorted_rows, position)

    def bucket(self, number: Index) -> Bucket:
        return Bucket(*(self._load(self._buckets, number * BUCKET_FIELDS + n) for n in range(BUCKET_FIELDS)))

    def set_bucket_count(self, count: Index) -> None:
        self._store(self._count, 0, count)

    def set_expert_of(self, row: Index, expert: Index) -> None:
        self._store(self._experts, row, expert)

    def set_sorted_row(self, position: Index, row: Index) -> None:
        self._store(self._sorted_rows, position, row)

    def set_bucket(self, number: Index, bucket: Bucket) -> None:
        for n, value in enumerate(bucket):
            self._store(self._buckets, number * BUCKET_FIELDS + n, value)

    def _load(self, section: Memory, index: Index) -> Expr:
        return self._k.let(self._k.load(section, index).to(self._k.index))

    def _store(self, section: Memory, index: Index, value: Index) -> None:
        self._k.store(section, index, as_expr(value, DType.int32).to(DType.int32))
