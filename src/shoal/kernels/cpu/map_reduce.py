"""Maps and reductions: any elementwise steps, around any number of reductions over the same axis.

The domain is [outer, span, inner], and reductions run over `span`. A plain map has a span of 1. Vectors run
along `inner`, or along `span` when there is no inner axis. A softmax or a norm is several passes over one
span, which stays in cache between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from shoal.ir import DType, Size
from shoal.ir.sizes import exact_quotient, round_up
from shoal.kernels.common.builder import Point, power_of_two_from, unravel
from shoal.kernels.common.epilogue import Known, evaluate, prefetch_rows
from shoal.kernels.common.reduction_passes import Passes
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out, stop_if_interrupted, vectors
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.elementwise import COSTLY, PRIMITIVES, identity
from shoal.kernels.lang.expr import Expr, Index, as_expr, fold_lanes, least, literal, pieces, select
from shoal.kernels.specs.body import WRITES, accumulated_rows, body_steps, needed_for
from shoal.kernels.specs.map_reduce import INNER, SPAN, MapReduceSpec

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


class MapReduceSchedule(Schedule[MapReduceSpec]):
    @property
    def vector_axis(self) -> int:
        return SPAN if self.op.inner == 1 else INNER

    def lanes(self) -> int:
        """Reductions take several registers at a time, so that one addition need not wait for the last."""
        native = self.target.lanes(DType.float64 if DType.float64 in self.op.buffers else DType.float32)
        length = self.op.span if self.vector_axis == SPAN else self.op.inner
        if isinstance(length, int) and length < native:
            return power_of_two_from(length)
        layouts = [step.layout for step in self.op.body if step.layout and step.op != "store"]
        for lanes in (4 * native, 2 * native) if body_steps(self.op.body, "reduce") else ():
            long = self.vector_axis == INNER and isinstance(length, int) and length > 4 * lanes
            fits = long or exact_quotient(length, lanes) is not None
            if fits and all(layout.keeps_groups(self.vector_axis, lanes) for layout in layouts):
                return lanes
        return native

    def scratch(self) -> list[tuple[DType, Size]]:
        lanes = self.lanes()
        count = round_up(self.op.span, lanes) if self.vector_axis == SPAN else self.op.span * lanes
        return [(self.op.body[number].dtype, count) for number in Passes(self.op.body).kept]

    def write(self, k: KernelBuilder) -> None:
        lanes, outer, span, inner = self.lanes(), *map(k.size, (self.op.outer, self.op.span, self.op.inner))
        block, rows = lanes, accumulated_rows(self.op.body)
        if self.op.span == 1:
            block, rows = (_SQUARE_COLUMNS, _SQUARE_ROWS) if self._transposes else (_MAP_BLOCK, 1)
        blocks, weight = pieces(inner, block), sum(16 if step.op in COSTLY else 1 for step in self.op.body)
        cost = (span + 1) * least(inner, block) * rows * weight // 2
        items = pieces(outer, rows) * blocks
        if Passes(self.op.body).stores == body_steps(self.op.body, *WRITES):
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
        runs = [run for step in self.op.body if step.layout for run in step.layout.axes[INNER]]
        return any(not isinstance(run.stride, int) or abs(run.stride) >= _SQUARE_COLUMNS for run in runs)

    def _write_piece(self, k: KernelBuilder, row: Index, start: Index, stop: Index, polls: bool) -> None:
        lanes = self.lanes()
        if self.vector_axis == SPAN:
            _Span(k, self.op, Point((row, 0, 0), SPAN, lanes), polls).write()
            return
        for column, mask in vectors(k, start, stop, lanes, exact_quotient(self.op.inner, lanes) is not None):
            _Span(k, self.op, Point((row, 0, column), INNER, lanes, mask), polls).write()


class _Span:
    """Writes every pass over the span at one place."""

    def __init__(self, k: KernelBuilder, sweep: MapReduceSpec, start: Point, polls: bool) -> None:
        self.k, self.sweep, self.body, self.start, self.polls = k, sweep, sweep.body, start, polls
        self.passes = Passes(sweep.body)
        self.across = start.axis == SPAN
        self.fixed: Known = {}
        self.saved: set[int] = set()

    def write(self) -> None:
        body, passes = self.body, self.passes
        for stage, wanted in enumerate(passes.wanted):
            ready = passes.loop_invariant(stage)
            self.fixed = evaluate(self.k, body, self.start, ready, self.fixed)
            for number in ready:
                self.k.let(self.fixed[number])
            if wanted:
                self._pass(wanted, passes.reductions[stage])
        evaluate(self.k, body, self.start, passes.final_stores, self.fixed)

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
