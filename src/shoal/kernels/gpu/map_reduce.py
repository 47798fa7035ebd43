"""Maps, with a thread to a vector, and reductions, with a team of threads to a span."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.ir import Shape, Size
from shoal.ir.sizes import ceil_divide, product
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import Known, evaluate
from shoal.kernels.common.reduction_passes import Passes
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder, lanes_for
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.elementwise import PRIMITIVES, identity
from shoal.kernels.lang.expr import Expr, Index, fold_lanes, least, literal, select
from shoal.kernels.specs.body import WRITES, Body, accumulated_rows, body_steps
from shoal.kernels.specs.map_reduce import INNER, SPAN

_MOST_HELD = 9
"""How many vectors of a span a thread keeps in registers. A longer span is read again in each pass."""
_SUM_BLOCK = 256
"""A thread sums this many terms at a time, and then those sums."""


@dataclass(frozen=True)
class Map(Kernel):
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
            evaluate(k, self.body, point, body_steps(self.body, *WRITES), {})


@dataclass(frozen=True)
class Reduce(Kernel):
    """The domain is [outer, span, inner]. Neighbouring threads take neighbours in memory: they are one team
    if there is no inner axis, and members of different teams if there is."""

    domain: Shape
    body: Body
    team: int

    name = "reduce"

    @property
    def axis(self) -> int:
        return SPAN if self.domain[INNER] == 1 else INNER

    @property
    def lanes(self) -> int:
        return lanes_for(self.domain[self.axis])

    @property
    def reach(self) -> int:
        """How far along the span one thread's vector reaches."""
        return self.lanes if self.axis == SPAN else 1

    @property
    def holds_span(self) -> bool:
        span = self.domain[SPAN]
        return isinstance(span, int) and span <= _MOST_HELD * self.team * self.reach

    @property
    def band(self) -> int:
        """How many rows are summed down the columns as they pass."""
        return accumulated_rows(self.body)

    @property
    def shares_band(self) -> bool:
        """Whether a workgroup's teams take a band between them, with its sums in registers."""
        bands = {self.body[number].rows_added for number in body_steps(self.body, "accumulate")}
        return self.holds_span and len(bands) == 1

    @property
    def items(self) -> Size:
        outer, _, inner = self.domain
        return outer // self.band * (inner // self.lanes if self.axis == INNER else 1)

    @property
    def groups(self) -> Size:
        return self.items if self.shares_band else ceil_divide(self.items, THREADS // self.team)

    def write(self, k: WorkgroupBuilder) -> None:
        teams = THREADS // self.team
        number, member, stride = k.teams(self.team, neighbours=self.axis == SPAN)
        team = _Team(k, self, member, stride)
        if self.shares_band:
            with k.loop(0, self.band, teams) as first:
                row, valid = k.within(number + first, self.band)
                team.write(k.group * self.band + row, 0, valid)
            team.write_column_sums(k.group * self.band, number)
            return
        item, valid = k.within(k.group * teams + number, k.size(self.items))
        band, column = unravel(item, [k.size(self.domain[INNER] // self.lanes) if self.axis == INNER else 1])
        with k.loop(0, self.band) as row:
            team.write(band * self.band + row, column * self.lanes, valid)


class _Team:
    """Writes one member's part of every pass over a span."""

    def __init__(self, k: WorkgroupBuilder, kernel: Reduce, member: Expr, stride: int) -> None:
        self.k, self.kernel, self.body, self.member, self.stride = k, kernel, kernel.body, member, stride
        self.passes, self.step = Passes(kernel.body), kernel.team * kernel.reach
        span = kernel.domain[SPAN]
        starts = range(0, span, self.step) if isinstance(span, int) and kernel.holds_span else ()
        self.places = [self._held_place(start) for start in starts]
        self.column_sums = {
            number: [k.variable(literal(0, self.body[number].dtype, kernel.lanes)) for _ in starts]
            for number in body_steps(self.body, "accumulate")
            if kernel.shares_band
        }

    def write(self, row: Index, column: Index, valid: Expr) -> None:
        k, body, passes = self.k, self.body, self.passes
        self.row, self.column, self.valid = row, column, valid
        self.fixed: Known = {}
        self.held: list[Known] = [{} for _ in self.places]
        with k.writing_where(valid):
            for stage, wanted in enumerate(passes.wanted):
                ready = passes.loop_invariant(stage)
                self.fixed = evaluate(k, body, self._point(0), ready, self.fixed)
                for number in ready:
                    k.let(self.fixed[number])
                self._pass(wanted, passes.reductions[stage])
            with k.when(self.member.eq(0)):
                evaluate(k, body, self._point(0), passes.final_stores, self.fixed)

    def write_column_sums(self, row: Index, team_number: Expr) -> None:
        k, team = self.k, self.kernel.team
        for number, cells in self.column_sums.items():
            for cell, (position, inside) in zip(cells, self.places):
                total = k.across(cell.get(), operator.add, THREADS // team, team)
                with k.when(team_number.eq(0)), k.writing_where(inside):
                    k.write(self.body[number].access, Point((row, position, 0), SPAN, total.lanes), total)

    def _pass(self, wanted: list[int], reductions: list[int]) -> None:
        k, body, kernel = self.k, self.body, self.kernel
        starts = {n: literal(identity(body[n].detail, body[n].dtype), body[n].dtype) for n in reductions}

        def fresh() -> dict[int, Variable]:
            return {number: k.variable(start.spread(kernel.lanes)) for number, start in starts.items()}

        def combine(cells: dict[int, Variable], terms: Known) -> None:
            for number, cell in cells.items():
                cell.set(PRIMITIVES[body[number].detail](cell.get(), terms[number]))

        totals = fresh()
        if kernel.holds_span:
            for values, inside in self._held_values(wanted):
                combine(totals, {n: _where(inside, values[body[n].args[0]], starts[n]) for n in reductions})
        else:
            span, block = k.size(kernel.domain[SPAN]), _SUM_BLOCK * self.step
            with k.loop(self.member * kernel.reach, span, block) as first:
                partial = fresh()
                with k.loop(first, first + least(block, span - first), self.step) as position:
                    values = evaluate(k, body, self._point(position), wanted, self.fixed)
                    combine(partial, {number: values[body[number].args[0]] for number in reductions})
                combine(totals, {number: cell.get() for number, cell in partial.items()})
        for number, cell in totals.items():
            primitive = PRIMITIVES[body[number].detail]
            own = fold_lanes(cell.get(), primitive) if kernel.axis == SPAN else cell.get()
            self.fixed[number] = k.across(own, primitive, kernel.team, self.stride)

    def _held_values(self, wanted: list[int]) -> Iterator[tuple[Known, Expr | bool]]:
        """Carry out a pass at each of this member's places, from what earlier passes left in registers."""
        terms = {number: self.body[number].args[0] for number in wanted if number in self.column_sums}
        steps = [terms.get(number, number) for number in wanted]
        for turn, (position, inside) in enumerate(self.places):
            with self.k.writing_where(inside):
                known = self.held[turn] | self.fixed
                values = self.held[turn] = evaluate(self.k, self.body, self._point(position), steps, known)
            for number, term in terms.items():
                cell = self.column_sums[number][turn]
                cell.set(cell.get() + select(self.valid, values[term], 0))
            yield values, inside

    def _held_place(self, start: int) -> tuple[Index, Expr | bool]:
        span, reach = self.kernel.domain[SPAN], self.kernel.reach
        assert isinstance(span, int)
        position = start if self.kernel.team == 1 else self.k.let(self.member * reach + start)
        if start + self.step <= span:
            return position, True
        return self.k.pin(least(position, span - reach)), position < span

    def _point(self, position: Index) -> Point:
        return Point((self.row, position, self.column), self.kernel.axis, self.kernel.lanes)


def _where(condition: Expr | bool, then: Expr, otherwise: Expr) -> Expr:
    return select(condition, then, otherwise) if isinstance(condition, Expr) else then
