"""The GPU scatter kernel. It needs no atomics, since one thread applies all of a destination's updates in
order."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, maximum, minimum, product
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import Expr, fp_fence, literal, select
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.base import Access
from shoal.kernels.specs.scatter import ScatterSpec

_MAX_PARTITIONS = 64


@dataclass(frozen=True)
class PartitionedScatter(Kernel):
    """An in-place scatter whose destinations are partitioned round-robin among threads. Each thread reads
    every index, and applies only the updates that fall in its own partition."""

    op: ScatterSpec
    errors: Access | None = None
    """For a long scatter-add, each destination's Kahan compensation term, as [outer, size, inner]."""

    name = "scatter"

    @staticmethod
    def compensated(op: ScatterSpec) -> tuple[PartitionedScatter, Size]:
        """The scatter-add kernel with Kahan summation, and the size in bytes of the scratch buffer that it
        needs."""
        outer, _, inner = op.updates.shape
        errors = Access(len(op.buffers), Layout.dense((outer, op.size, inner)))
        kernel = PartitionedScatter((*op.buffers, DType.float32), op, errors)
        return kernel, maximum(outer * op.size * inner, 1) * DType.float32.itemsize

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        outer, count, inner = self.op.updates.shape
        return outer, minimum(minimum(count, maximum(self.op.size, 1)), _MAX_PARTITIONS), inner

    @property
    def groups(self) -> Size:
        return ceil_divide(product(self.grid), THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        op, item, (_, partitions, inner) = self.op, k.group * THREADS + k.thread, map(k.size, self.grid)
        with k.when(item < k.size(product(self.grid))):
            row, partition, column = map(k.pin, unravel(item, [partitions, inner]))
            if self.errors:
                with k.loop(partition, k.size(op.size), partitions) as slot:
                    k.write(self.errors, Point((row, slot, column)), literal(0, DType.float32))
            with k.loop(0, k.size(op.updates.shape[1])) as update:
                point = Point((row, update, column))
                index, bad = k.checked_index(0, k.read(op.indices, point), op.size)
                with k.when(~bad & (index % partitions).eq(partition)):
                    shift, value = k.offset(op.axis, index), k.read(op.updates, point)
                    if self.errors:
                        total = k.read(op.destination, point, shift)
                        value = _compensated_add(k, self.errors, Point((row, index, column)), total, value)
                    elif op.mode != "set":
                        value = PRIMITIVES[op.mode](k.read(op.destination, point, shift), value)
                    k.write(op.destination, point, value, shift)


def _compensated_add(k: WorkgroupBuilder, errors: Access, point: Point, total: Expr, value: Expr) -> Expr:
    term = fp_fence(value + k.read(errors, point))
    result = k.let(fp_fence(total + term))
    error = term - fp_fence(result - total)
    k.write(errors, point, select(abs(result) < math.inf, error, 0))
    return result
