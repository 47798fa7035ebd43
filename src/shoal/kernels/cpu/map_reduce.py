"""Maps and reductions: any elementwise steps, around any number of reductions over the same axis.

The domain is [outer, span, inner], and reductions run over `span`. A plain map has a span of 1. Vectors run
along `inner`, or along `span` when there is no inner axis. A softmax or a norm is several passes over one
span, which stays in cache between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import exact_quotient, round_up
from shoal.kernels.cpu.loops import share_out, stop_if_interrupted, unravel, vectors
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.elementwise import COSTLY, PRIMITIVES, identity
from shoal.kernels.lang.expr import Expr, Index, as_expr, fold_lanes, least, literal, pieces, select
from shoal.kernels.lang.target import Target
from shoal.kernels.specs.body import (
    WRITES,
    Body,
    Known,
    arithmetic_steps,
    evaluate,
    needed_for,
    prefetch_rows,
    steps_of,
)
from shoal.kernels.specs.template import KernelBuilder, Point, Template

SPAN, INNER = 1, 2
_LEAST_TASK_STEPS = 1 << 16
_MOST_TASK_STEPS = 1 << 22
"""Few enough to answer Ctrl-C soon even if each step gathers its operands one by one."""
_POLL_INTERVAL = 1 << 18
"""A pass over a longer span checks for Ctrl-C after each stretch of this length."""
_MAP_BLOCK = 4096
_SQUARE_COLUMNS, _SQUARE_ROWS = 16, 64
_ROWS_AHEAD = 12
_LONGEST_UNROLLED_SPAN = 9
_SUM_BLOCK = 256
"""A float32 sum takes this many terms a lane before it is carried into float64."""


@dataclass(frozen=True)
class MapReduce(Template):
    outer: Size
    span: Size
    inner: Size
    body: Body

    name = "sweep"

    @property
    def flops(self) -> Size:
        return self.outer * self.span * self.inner * arithmetic_steps(self.body)

    @property
    def vector_axis(self) -> int:
        return SPAN if self.inner == 1 else INNER

    def lanes(self, target: Target) -> int:
        """Reductions take several registers at a time, so that one addition need not wait for the last."""
        native = target.lanes(DType.float64 if DType.float64 in self.buffers else DType.float32)
        length = self.span if self.vector_axis == SPAN else self.inner
        if isinstance(length, int) and length < native:
            return 1 << max(length - 1, 0).bit_length()
        layouts = [step.layout for step in self.body if step.layout and step.op != "store"]
        for lanes in (4 * native, 2 * native) if steps_of(self.body, "reduce") else ():
            long = self.vector_axis == INNER and isinstance(length, int) and length > 4 * lanes
            fits = long or exact_quotient(length, lanes) is not None
            if fits and all(layout.keeps_groups(self.vector_axis, lanes) for layout in layouts):
                return lanes
        return native

    def scratch(self, target: Target) -> list[tuple[DType, Size]]:
        lanes = self.lanes(target)
        count = round_up(self.span, lanes) if self.vector_axis == SPAN else self.span * lanes
        return [(self.body[number].dtype, count) for number in Passes(self.body).kept]

    def write(self, k: KernelBuilder) -> None:
        lanes, outer, span, inner = self.lanes(k.target), *map(k.size, (self.outer, self.span, self.inner))
        block, rows = lanes, math.lcm(*(self.body[n].rows_added for n in steps_of(self.body, "accumulate")))
        if self.span == 1:
            block, rows = (_SQUARE_COLUMNS, _SQUARE_ROWS) if self._transposes else (_MAP_BLOCK, 1)
        blocks, weight = pieces(inner, block), sum(16 if step.op in COSTLY else 1 for step in self.body)
        cost = (span + 1) * least(inner, block) * rows * weight // 2
        items = pieces(outer, rows) * blocks
        if Passes(self.body).stores == steps_of(self.body, *WRITES):
            items = items * least(span, 1)  # an empty span leaves nothing to write, however many there are
        first, end = share_out(k, items, cost, _LEAST_TASK_STEPS, _MOST_TASK_STEPS)

        def write_items(polls: bool) -> None:
            with k.loop(first, end) as item:
                band, piece = unravel(item, [blocks])
                with k.loop(0, 1 if rows == 1 else least(outer - band * rows, rows)) as row:
                    columns = piece * block, least((piece + 1) * block, inner)
                    self._write_piece(k, band * rows + row, *columns, polls)

        # A call among the passes would cost short spans a tenth of their speed, so long ones get a copy.
        is_long = k.target.has_signals and span > _POLL_INTERVAL
        if isinstance(is_long, bool):
            write_items(polls=is_long)
            return
        with k.when(is_long):
            write_items(polls=True)
        with k.otherwise():
            write_items(polls=False)

    @property
    def _transposes(self) -> bool:
        """Whether some operand has a long stride along the vectors. The map then goes square by square."""
        runs = [run for step in self.body if step.layout for run in step.layout.axes[INNER]]
        return any(not isinstance(run.stride, int) or abs(run.stride) >= _SQUARE_COLUMNS for run in runs)

    def _write_piece(self, k: KernelBuilder, row: Index, start: Index, stop: Index, polls: bool) -> None:
        lanes = self.lanes(k.target)
        if self.vector_axis == SPAN:
            _Span(k, self, Point((row, 0, 0), SPAN, lanes), polls).write()
            return
        for column, mask in vectors(k, start, stop, lanes, exact_quotient(self.inner, lanes) is not None):
            _Span(k, self, Point((row, 0, column), INNER, lanes, mask), polls).write()


class Passes:
    """Which pass over the span each step belongs to, and which results are kept between passes."""

    def __init__(self, body: Body) -> None:
        self.stage: list[int] = []
        self.varies: list[bool] = []
        for step in body:
            self.stage.append(max((self.stage[arg] for arg in step.args), default=0) + (step.op == "reduce"))
            moves = any(self.varies[arg] for arg in step.args) or bool(
                step.layout and step.layout.varies(SPAN)
            )
            self.varies.append(moves and step.op != "reduce")
        self.reductions: list[list[int]] = [[] for _ in range(max(self.stage) + 1)]
        for number in steps_of(body, "reduce"):
            self.reductions[self.stage[number] - 1].append(number)
        self.stores = [number for number in steps_of(body, *WRITES) if self.varies[number]]
        last = max(
            [0, *(self.stage[n] for n in self.stores), *(n for n, r in enumerate(self.reductions) if r)]
        )
        self.wanted = [[body[number].args[0] for number in found] for found in self.reductions[: last + 1]]
        self.wanted[last] += self.stores
        self.kept = self._worth_keeping(body)

    def _worth_keeping(self, body: Body) -> list[int]:
        """Results of one pass that a later one uses, and that took more than a little arithmetic."""
        kept: list[int] = []
        fixed = [number for number, varies in enumerate(self.varies) if not varies]
        earlier: set[int] = set()
        for wanted in self.wanted:
            fresh = needed_for(body, wanted, [*fixed, *earlier])
            for number in sorted(earlier & {*wanted, *(arg for step in fresh for arg in body[step].args)}):
                again = [body[step].op for step in needed_for(body, [number], fixed + kept)]
                if len(again) > 6 or COSTLY.intersection(again):
                    kept.append(number)
            earlier.update(fresh)
        return kept


class _Span:
    """Writes every pass over the span at one place."""

    def __init__(self, k: KernelBuilder, sweep: MapReduce, start: Point, polls: bool) -> None:
        self.k, self.sweep, self.body, self.start, self.polls = k, sweep, sweep.body, start, polls
        self.passes = Passes(sweep.body)
        self.across = start.axis == SPAN
        self.fixed: Known = {}
        self.saved: set[int] = set()

    def write(self) -> None:
        body, passes = self.body, self.passes
        steady = [
            n for n, step in enumerate(body) if not passes.varies[n] and step.op not in ("reduce", "store")
        ]
        for stage, wanted in enumerate(passes.wanted):
            ready = [number for number in steady if passes.stage[number] <= stage]
            self.fixed = evaluate(self.k, body, self.start, ready, self.fixed)
            for number in ready:
                self.k.let(self.fixed[number])
            if wanted:
                self._pass(wanted, passes.reductions[stage])
        rest = [number for number in steps_of(body, "store") if not passes.varies[number]]
        evaluate(self.k, body, self.start, rest, self.fixed)

    def _pass(self, wanted: list[int], reductions: list[int]) -> None:
        k, body, lanes = self.k, self.body, self.start.lanes
        identities = {
            n: literal(identity(body[n].detail, body[n].dtype), body[n].dtype, lanes) for n in reductions
        }
        partial = {number: k.variable(start) for number, start in identities.items()}
        sums = [n for n in reductions if (body[n].detail, body[n].dtype) == ("add", DType.float32)]
        span, block = k.size(self.sweep.span), _SUM_BLOCK * (lanes if self.across else 1)
        steps = needed_for(body, wanted, [*self.fixed, *self.saved])
        slots = dict(zip(self.passes.kept, k.scratch))

        def visit(start: Index, stop: Index) -> None:
            for point, place in self._points(start, stop):
                known = self.fixed | {number: k.load(slots[number], place, lanes) for number in self.saved}
                values = evaluate(k, body, point, wanted, known)
                for number in slots.keys() & steps:
                    k.store(slots[number], place, values[number].spread(lanes))
                for number, cell in partial.items():
                    term = values[body[number].args[0]]
                    if self.across and point.mask is not None:
                        term = select(point.mask, term, identities[number])
                    cell.set(PRIMITIVES[body[number].detail](cell.get(), term))

        totals: dict[int, Variable] = {}
        block = block if sums else _POLL_INTERVAL
        if not (sums or self.polls) or (isinstance(span, int) and span <= block):
            visit(0, span)
        else:
            totals = {number: k.variable(literal(0, DType.float64, lanes)) for number in sums}
            with k.loop(0, span, block) as first:
                visit(first, least(first + block, span))
                for number, total in totals.items():
                    total.set(total.get() + partial[number].get().to(DType.float64))
                    partial[number].set(0)
                if self.polls:
                    stop_if_interrupted(k, as_expr(first % _POLL_INTERVAL).eq(0))
        for number, cell in (partial | totals).items():
            combine: Callable[[Expr, Expr], Expr] = PRIMITIVES[body[number].detail]
            result = fold_lanes(cell.get(), combine) if self.across else cell.get()
            self.fixed[number] = k.let(result.to(body[number].dtype))
        self.saved |= slots.keys() & steps

    def _points(self, start: Index, stop: Index) -> Iterator[tuple[Point, Index]]:
        """Each point of a stretch of the span, and its place in the scratch arrays."""
        k, (row, _, column), lanes = self.k, self.start.indices, self.start.lanes
        if self.across:
            for position, mask in vectors(
                k, start, stop, lanes, exact_quotient(self.sweep.span, lanes) is not None
            ):
                yield Point((row, position, 0), SPAN, lanes, mask), position
        elif isinstance(start, int) and isinstance(stop, int) and stop <= _LONGEST_UNROLLED_SPAN:
            for position in range(start, stop):
                yield self.start._replace(indices=(row, position, column)), position * lanes
        else:
            with k.loop(start, stop) as position:
                ahead = self.start._replace(indices=(row, position + _ROWS_AHEAD, column))
                prefetch_rows(k, self.body, ahead)
                yield self.start._replace(indices=(row, position, column)), position * lanes
