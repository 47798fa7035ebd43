"""GPU kernels for fused elementwise ops, with a thread per vector, and reductions, with a thread group per
row."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.ir import Shape, Size
from shoal.ir.sizes import ceil_divide, product
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import StepValues, emit_steps
from shoal.kernels.common.multipass_reduction import ReductionPasses
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder, lanes_for
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.expr import Expr, Index, imin, reduce_lanes, select
from shoal.kernels.specs.fused_ops import STORE_OPS, Body, accumulated_rows, body_steps
from shoal.kernels.specs.map_reduce import INNER, REDUCED

_MAX_REGISTER_VECTORS = 9
"""How many vectors of a reduced row a GPU thread can keep in registers. Each pass reloads a longer row."""
_SUM_BLOCK = 256
"""A GPU thread reduces a long row in blocks of this many terms and then combines those, to limit rounding
error."""


@dataclass(frozen=True)
class Map(Kernel):
    """A GPU kernel of fused elementwise ops, in which each thread computes one vector."""

    domain: Shape
    body: Body

    name = "map"

    @property
    def groups(self) -> Size:
        return ceil_divide(product(self.domain) // lanes_for(self.domain[2]), THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        lanes, item = lanes_for(self.domain[2]), k.group * THREADS + k.thread
        with k.when(item < k.size(product(self.domain) // lanes)):
            outer, middle, inner = unravel(item, [k.size(self.domain[1]), k.size(self.domain[2] // lanes)])
            point = Point((0 if self.domain[0] == 1 else outer, middle, inner * lanes), 2, lanes)
            emit_steps(k, self.body, point, body_steps(self.body, *STORE_OPS), {})


@dataclass(frozen=True)
class Reduce(Kernel):
    """A GPU kernel that reduces the middle axis of [outer, reduced, inner], with a group of `row_threads`
    threads for each row.

    Adjacent threads read adjacent elements, so that loads coalesce: they belong to one group if the inner
    size is 1, and to different groups otherwise.
    """

    domain: Shape
    body: Body
    row_threads: int

    name = "reduce"

    @property
    def axis(self) -> int:
        return REDUCED if self.domain[INNER] == 1 else INNER

    @property
    def lanes(self) -> int:
        return lanes_for(self.domain[self.axis])

    @property
    def reduced_lanes(self) -> int:
        """How many elements of the reduced axis one thread's vector covers."""
        return self.lanes if self.axis == REDUCED else 1

    @property
    def is_persistent(self) -> bool:
        """Whether the reduced row is short enough to stay in the threads' registers through all passes."""
        size = self.domain[REDUCED]
        return isinstance(size, int) and size <= _MAX_REGISTER_VECTORS * self.row_threads * self.reduced_lanes

    @property
    def rows_per_block(self) -> int:
        """How many consecutive rows are processed together so that fused column sums can add them up."""
        return accumulated_rows(self.body)

    @property
    def has_register_sums(self) -> bool:
        """Whether a workgroup's thread groups split one block of rows between them, and keep its fused column
        sums in registers."""
        sizes = {self.body[number].rows_per_sum for number in body_steps(self.body, "accumulate")}
        return self.is_persistent and len(sizes) == 1

    @property
    def items(self) -> Size:
        outer, _, inner = self.domain
        return outer // self.rows_per_block * (inner // self.lanes if self.axis == INNER else 1)

    @property
    def groups(self) -> Size:
        return self.items if self.has_register_sums else ceil_divide(self.items, THREADS // self.row_threads)

    def write(self, k: WorkgroupBuilder) -> None:
        groups, rows = THREADS // self.row_threads, self.rows_per_block
        group, rank, stride = k.thread_groups(self.row_threads, adjacent=self.axis == REDUCED)
        emitter = _ThreadGroup(k, self, rank, stride)
        if self.has_register_sums:
            with k.loop(0, rows, groups) as first:
                row, in_range = k.clamp(group + first, rows)
                emitter.emit(k.group * rows + row, 0, in_range)
            emitter.emit_column_sums(k.group * rows, group)
            return
        item, in_range = k.clamp(k.group * groups + group, k.size(self.items))
        block, column = unravel(item, [k.size(self.domain[INNER] // self.lanes) if self.axis == INNER else 1])
        with k.loop(0, rows) as row:
            emitter.emit(block * rows + row, column * self.lanes, in_range)


class _ThreadGroup:
    """Emits one thread's share of every pass over a reduced row, and the reductions across its
    thread group."""

    def __init__(self, k: WorkgroupBuilder, kernel: Reduce, rank: Expr, stride: int) -> None:
        self.k, self.kernel, self.body, self.rank, self.stride = k, kernel, kernel.body, rank, stride
        self.passes, self.step = ReductionPasses(kernel.body), kernel.row_threads * kernel.reduced_lanes
        reduced = kernel.domain[REDUCED]
        starts = range(0, reduced, self.step) if isinstance(reduced, int) and kernel.is_persistent else ()
        self.positions = [self._persistent_position(start) for start in starts]
        self.column_sums = {
            number: [k.accumulator(self.body[number].dtype, kernel.lanes) for _ in starts]
            for number in body_steps(self.body, "accumulate")
            if kernel.has_register_sums
        }

    def emit(self, row: Index, column: Index, in_range: Expr) -> None:
        k, body, passes = self.k, self.body, self.passes
        self.row, self.column, self.in_range = row, column, in_range
        self.invariant: StepValues = {}
        self.registers: list[StepValues] = [{} for _ in self.positions]
        with k.predicated_writes(in_range):
            for stage, outputs in enumerate(passes.outputs):
                self.invariant = passes.hoist(k, stage, self._point(0), self.invariant)
                self._emit_pass(outputs, passes.reductions[stage])
            with k.when(self.rank.eq(0)):
                emit_steps(k, body, self._point(0), passes.final_stores, self.invariant)

    def emit_column_sums(self, row: Index, group: Expr) -> None:
        k, row_threads = self.k, self.kernel.row_threads
        for number, accumulators in self.column_sums.items():
            for acc, (position, in_bounds) in zip(accumulators, self.positions):
                total = k.all_reduce(acc.get(), operator.add, THREADS // row_threads, row_threads)
                with k.when(group.eq(0)), k.predicated_writes(in_bounds):
                    k.write(self.body[number].access, Point((row, position, 0), REDUCED, total.lanes), total)

    def _emit_pass(self, outputs: list[int], reductions: list[int]) -> None:
        k, body, kernel = self.k, self.body, self.kernel
        identities = {number: body[number].initial_value() for number in reductions}

        def fresh() -> dict[int, Variable]:
            return {number: k.variable(x.splat(kernel.lanes)) for number, x in identities.items()}

        def combine(accumulators: dict[int, Variable], terms: StepValues) -> None:
            for number, acc in accumulators.items():
                acc.set(body[number].combine(acc.get(), terms[number]))

        totals = fresh()
        if kernel.is_persistent:
            for values, in_bounds in self._persistent_pass(outputs):
                terms = {n: _where(in_bounds, values[body[n].args[0]], identities[n]) for n in reductions}
                combine(totals, terms)
        else:
            reduced, block = k.size(kernel.domain[REDUCED]), _SUM_BLOCK * self.step
            with k.loop(self.rank * kernel.reduced_lanes, reduced, block) as first:
                partial = fresh()
                with k.loop(first, first + imin(block, reduced - first), self.step) as position:
                    values = emit_steps(k, body, self._point(position), outputs, self.invariant)
                    combine(partial, {number: values[body[number].args[0]] for number in reductions})
                combine(totals, {number: acc.get() for number, acc in partial.items()})
        for number, acc in totals.items():
            reduce = body[number].combine
            local = reduce_lanes(acc.get(), reduce) if kernel.axis == REDUCED else acc.get()
            self.invariant[number] = k.all_reduce(local, reduce, kernel.row_threads, self.stride)

    def _persistent_pass(self, outputs: list[int]) -> Iterator[tuple[StepValues, Expr | bool]]:
        """Emit one pass over this thread's part of a row, reusing the values that earlier passes left in
        registers."""
        terms = {number: self.body[number].args[0] for number in outputs if number in self.column_sums}
        steps = [terms.get(number, number) for number in outputs]
        for slot, (position, in_bounds) in enumerate(self.positions):
            with self.k.predicated_writes(in_bounds):
                point, known = self._point(position), self.registers[slot] | self.invariant
                values = self.registers[slot] = emit_steps(self.k, self.body, point, steps, known)
            for number, term in terms.items():
                acc = self.column_sums[number][slot]
                acc.set(acc.get() + select(self.in_range, values[term], 0))
            yield values, in_bounds

    def _persistent_position(self, start: int) -> tuple[Index, Expr | bool]:
        reduced, reduced_lanes = self.kernel.domain[REDUCED], self.kernel.reduced_lanes
        assert isinstance(reduced, int)
        position = start if self.kernel.row_threads == 1 else self.k.let(self.rank * reduced_lanes + start)
        if start + self.step <= reduced:
            return position, True
        return self.k.pin(imin(position, reduced - reduced_lanes)), position < reduced

    def _point(self, position: Index) -> Point:
        return Point((self.row, position, self.column), self.kernel.axis, self.kernel.lanes)


def _where(condition: Expr | bool, then: Expr, otherwise: Expr) -> Expr:
    return select(condition, then, otherwise) if isinstance(condition, Expr) else then
