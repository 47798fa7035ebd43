"""The general loop: it counts its turns, walks along tensors, and collects a row from each turn."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from shoal.errors import ShoalError
from shoal.ir import Array, Checks, DType, Graph, RuleContext, Sample, Shape, TensorType, Value
from shoal.ir.graph import unused_name
from shoal.ir.op import RuleName
from shoal.ir.rewrite import clone_interface, inline, live_nodes, replay
from shoal.ir.sizes import named, names_within
from shoal.ir.tracing import enclosing_graph, tracing
from shoal.ops.control_flow import HostOp, RunSubgraph, share_captures
from shoal.ops.creation import size_of
from shoal.ops.dynamic_shape import DataDependentShape
from shoal.ops.loop_iterations import run_loop
from shoal.ops.views import flip, narrow, spread, zeros_like

Item = TypeVar("Item")

ENDLESS = 2**63 - 1
_TURN, _FLAG = TensorType(DType.int64, ()), TensorType(DType.bool, ())


def _sample(x: Value, rows: Value) -> list[Value]:
    return scan(lambda turn, total, row: [total * row + turn.astype(x.dtype), total - x * row], [x], [rows])


@dataclass(frozen=True)
class Loop(DataDependentShape, stored_as="loop"):
    """The operands are the most turns, a flag, the `carried` values, the `scanned` tensors, and the rest.

    The body takes the turn's number, the carried values, a row of each scanned tensor and the rest. It gives
    the next flag, the carried values, and rows to collect. The results, of these `shapes`, are the last
    carried values and then the collected rows. The body's own dimensions may change from turn to turn.
    """

    body: Graph
    carried: int
    scanned: int
    shapes: tuple[Shape, ...]

    missing_rules: ClassVar[Mapping[RuleName, str]] = {
        "batch": "each example could take its own number of turns"
    }
    samples = (Sample(_sample, [(5,), (4, 5)], (DType.float32, DType.float64, DType.int32)),)

    def infer(
        self, check: Checks, most: TensorType, flag: TensorType, *operands: TensorType
    ) -> tuple[TensorType, ...]:
        takes = [x.type for x in self.body.inputs.values()]
        gives = self.result_types(check, self.body, takes)
        check.that([most, flag] == [_TURN, _FLAG] == takes[:1] + gives[:1], "it needs a count and a flag")
        counts = len(takes) - 1 == len(operands) >= self.carried + self.scanned
        counts = counts and min(self.carried, self.scanned) >= 0 and len(gives) - 1 == len(self.shapes)
        check.that(counts and len(self.shapes) >= max(self.carried, 1), "the body does not fit the operands")
        for place, (given, taken) in enumerate(zip(operands, takes[1:])):
            walked = 0 <= place - self.carried < self.scanned
            check.that((given.dtype, given.ndim - walked) == (taken.dtype, taken.ndim), "an input differs")
            check.that(place < self.carried + self.scanned or given == taken, "an input differs")
        for taken, following in zip(takes[1 : 1 + self.carried], gives[1:]):
            same = (taken.dtype, taken.ndim) == (following.dtype, following.ndim)
            check.that(same, f"the body turns {taken} into {following}")
        return tuple(tensor.with_shape(shape) for tensor, shape in zip(gives[1:], self.shapes))

    def invariant_count(self, operands: int) -> int:
        return operands - 2 - self.carried - self.scanned

    def execute(self, run: RunSubgraph, most: Array, flag: Array, *operands: Array) -> list[Array | None]:
        return run_loop(run, self.body, int(most), bool(flag), *self.parts([most, flag, *operands]))

    def parts(self, items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        """Of an item for each operand: those of the carried values, the scanned ones and the rest."""
        split = 2 + self.carried + self.scanned
        return items[2 : 2 + self.carried], items[2 + self.carried : split], items[split:]

    def jvp(self, at: RuleContext, *tangents: Value | None) -> list[Value | None]:
        """The same loop, with each value followed by its tangent. This one has decided the dimensions."""
        carried, scanned, rest = self.parts(list(zip(at.operands, tangents)))
        carried = [(x, _or_zeros(d, x) if _is_float(x) else None) for x, d in carried]
        body = at.transform(self.body, [False, *(d is not None for _, d in [*carried, *scanned, *rest])])
        groups = [[x for pair in part for x in pair if x is not None] for part in (carried, scanned, rest)]
        shapes = tuple(x.shape for x in at.results for _ in range(1 + _is_float(x)))
        op = Loop((), body, len(groups[0]), len(groups[1]), shapes)
        results = iter(at.result.graph.apply(op, *at.operands[:2], *itertools.chain(*groups)))
        return [next(results) if _is_float(result) else None for result in results]

    def vjp(self, at: RuleContext, *cotangents: Value | None) -> list[Value | None]:
        """The loop runs again to record what it carries. Another then takes its turns from last to first."""
        (carried, scanned, rest), (_, walked, shared) = self.parts(at.operands), self.parts(at.varying)
        floats, d_rows = list(map(_is_float, carried)), cotangents[self.carried :]
        seeded = [False, *floats, *(d is not None for d in d_rows)]
        backward = at.transform(self.body, [False, *floats, *walked, *shared], seeded)
        history = self._history(at)
        turns, live, walking = history[0].shape[0], sum(floats), sum(walked)
        rows = [*history, *(narrow(x, 0, 0, turns) for x in scanned), *(d for d in d_rows if d is not None)]
        start = [_or_zeros(d, x) for x, d in zip(carried, cotangents) if _is_float(x)]
        summed = list(itertools.compress(rest, shared))
        start += [zeros_like(x, x.dtype.widened) for x in summed]  # a 16-bit total would soon stop growing

        def step(turn: Value, *values: Value) -> list[Value]:
            seeds, totals, given = values[:live], values[live : len(start)], values[len(start) :]
            own = len(history) + self.scanned
            found = inline(backward, turn.graph, [*given[:own], *rest, *seeds, *given[own:]])
            shares = found[live + walking :]
            return [*found[:live], *map(operator.add, totals, shares), *found[live : live + walking]]

        results = scan(step, start, [flip(x, 0) for x in rows])
        d_scanned = [
            spread(flip(d, 0), [0] * x.ndim, [1] * x.ndim, x.shape)
            for d, x in zip(results[len(start) :], itertools.compress(scanned, walked))
        ]
        d_shared = [total.astype(x.dtype) for total, x in zip(results[live:], summed)]
        gradients = iter([*results[:live], *d_scanned, *d_shared])
        return [next(gradients) if has else None for has in (False, False, *floats, *walked, *shared)]

    def _history(self, at: RuleContext) -> Sequence[Value]:
        """The number of each turn, and the values that were carried into it."""
        (counter, *inputs), (flag, *results) = self.body.inputs.values(), self.body.results
        own = {name for node in self.body.nodes for name in node.op.defined_dims}
        grows = any(x.type != y.type for x, y in zip(self.parts(at.operands)[0], inputs))
        if grows or own & names_within(tuple(x.shape for x in results)):
            problem = "a loop whose values change their sizes has no reverse derivative"
            raise ShoalError(f"{problem} ({at.result.node and at.result.node.origin})")
        recording, translation = clone_interface(self.body)
        replay(self.body.nodes, recording, translation)
        kept = [counter, *inputs[: self.carried]]
        recording.set_outputs(*(translation[x] for x in (flag, *results[: self.carried], *kept)))
        recording.nodes = live_nodes(recording.nodes, recording.results)
        graph, shapes = at.result.graph, self.shapes
        names = () if shapes[self.carried :] else (_name_for_turns(graph, self.body),)
        turns = named(names[0]) if names else shapes[-1][0]
        shapes = (*shapes[: self.carried], *((turns, *x.shape) for x in kept))
        op = replace(self, names=names, body=recording, shapes=shapes)
        return graph.apply(op, *at.operands)[self.carried :]


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


def _or_zeros(derivative: Value | None, x: Value) -> Value:
    return zeros_like(x) if derivative is None else derivative


def _name_for_turns(graph: Graph, body: Graph) -> str:
    """A new dimension. Loops around this one and inside it have another height, and so take other names."""
    taken = {name for node in graph.nodes for x in node.outputs for name in names_within(x.shape)}
    return unused_name(f"turns_{_height(body)}", taken)


def _height(graph: Graph) -> int:
    inner = (body for node in graph.nodes if isinstance(node.op, HostOp) for body in node.op.subgraphs)
    return 1 + max(map(_height, inner), default=0)


def counted(body: Graph, results: Sequence[Value]) -> Loop:
    """The loop that does what a `While` with this body and these results does, given an `ENDLESS` count."""
    new, translation = clone_interface(body)
    counter = new.input(unused_name("turn", new.inputs), (), DType.int64)
    new.inputs = {counter.name: counter} | new.inputs
    replay(body.nodes, new, translation)
    new.set_outputs(*(translation[x] for x in body.results))
    return Loop((), new, len(results), 0, tuple(x.shape for x in results))


def scan(
    step: Callable[..., Sequence[Value]], carried: Sequence[Value], scanned: Sequence[Value]
) -> list[Value]:
    """Walk along the first axis of the `scanned` tensors. `step(turn, *carried, *rows)` returns the carried
    values and then any others, which come back stacked after the last of the carried ones."""
    graph, length = enclosing_graph([*carried, *scanned]), scanned[0].shape[0]
    types = [_TURN, *(x.type for x in carried), *(x.type.with_shape(x.shape[1:]) for x in scanned)]
    with tracing(Graph("body", parent=graph)) as body:
        results = step(*(body.input(f"argument_{i}", x.shape, x.dtype) for i, x in enumerate(types)))
    body.set_outputs(body.constant(True), *results)
    body.nodes = live_nodes(body.nodes, body.results)
    shapes = (*(x.shape for x in carried), *((length, *x.shape) for x in results[len(carried) :]))
    op = Loop((), body, len(carried), len(scanned), shapes)
    start = size_of(graph, length), graph.constant(True)
    return list(graph.apply(op, *start, *carried, *scanned, *share_captures([body])))
