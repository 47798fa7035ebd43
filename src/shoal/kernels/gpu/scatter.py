"""Scatter, in place and without atomics: one thread takes all of a destination's updates, in order."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, maximum, minimum, product
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import Expr, literal, select, settled
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.scatter import ScatterSpec
from shoal.kernels.specs.template import Access

_MOST_SHARES = 64


@dataclass(frozen=True)
class SharedScatter(Kernel):
    """The destinations along the axis are dealt into shares. A thread reads every index, and skips those of
    the other shares."""

    op: ScatterSpec
    errors: Access | None = None
    """For a long sum, [outer, size, inner]: what rounding has lost of each destination, as in Kahan's sum."""

    name = "scatter"

    @staticmethod
    def compensated(op: ScatterSpec) -> tuple[SharedScatter, Size]:
        """The kernel for a long sum, and the bytes of the extra buffer that it needs."""
        outer, _, inner = op.updates.layout.shape
        errors = Access(len(op.buffers), Layout.dense((outer, op.size, inner)))
        kernel = SharedScatter((*op.buffers, DType.float32), op, errors)
        return kernel, maximum(outer * op.size * inner, 1) * DType.float32.itemsize

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        outer, count, inner = self.op.updates.layout.shape
        return outer, minimum(minimum(count, maximum(self.op.size, 1)), _MOST_SHARES), inner

    @property
    def groups(self) -> Size:
        return ceil_divide(product(self.grid), THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        op, item, (_, shares, inner) = self.op, k.group * THREADS + k.thread, map(k.size, self.grid)
        with k.when(item < k.size(product(self.grid))):
            row, share, column = map(k.pin, unravel(item, [shares, inner]))
            if self.errors:
                with k.loop(share, k.size(op.size), shares) as own:
                    k.write(self.errors, Point((row, own, column)), literal(0, DType.float32))
            with k.loop(0, k.size(op.updates.layout.shape[1])) as update:
                point = Point((row, update, column))
                index, bad = k.checked_index(0, k.read(op.indices, point), op.size)
                with k.when(~bad & (index % shares).eq(share)):
                    shift, value = index * k.size(op.stride), k.read(op.updates, point)
                    if self.errors:
                        total = k.read(op.destination, point, shift)
                        value = _compensated_add(k, self.errors, Point((row, index, column)), total, value)
                    elif op.mode != "set":
                        value = PRIMITIVES[op.mode](k.read(op.destination, point, shift), value)
                    k.write(op.destination, point, value, shift)


def _compensated_add(k: WorkgroupBuilder, errors: Access, point: Point, total: Expr, value: Expr) -> Expr:
    term = settled(value + k.read(errors, point))
    result = k.let(settled(total + term))
    lost = term - settled(result - total)
    k.write(errors, point, select(abs(result) < math.inf, lost, 0))
    return result
