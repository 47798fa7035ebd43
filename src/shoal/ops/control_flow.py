"""Control flow. These ops hold subgraphs, and run as host steps between native segments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from shoal import ops
from shoal.errors import ShoalError
from shoal.ir import Array, Checks, DType, Graph, Op, RuleContext, Sample, TensorType, Value
from shoal.ir.rewrite import as_values, inline
from shoal.ir.sizes import names_within
from shoal.ir.tracing import enclosing_graph, tracing
from shoal.ops.creation import arange
from shoal.ops.elementwise import stop_gradient
from shoal.ops.logic import where
from shoal.ops.operands import Operand, argument_error
from shoal.ops.views import broadcast_to, expand_dims, stacked, zeros_like

TakeTurns: TypeAlias = Callable[[Sequence[Array], Sequence[Array], int], int]
"""Runs a subgraph up to so many times, at the sizes of its last run, and says how many turns it finished.

It takes an array for each input and each output, whose rows it goes round, one to a turn. The first output
is a flag, and a turn in which that is false is the last. Rows that are written must be aligned and row-major.
"""
_FLAG = TensorType(DType.bool, ())


class RunSubgraph(NamedTuple):
    """How a device runs the subgraphs of a host op."""

    once: Callable[[Graph, Sequence[Array]], list[Array]]
    in_turns: Callable[[Graph], TakeTurns | None] = lambda body: None


class HostOpError(ShoalError):
    """What a host op finds wrong with its operands' values. The runtime adds where the op came from."""


class HostOp(Op):
    """An op that Python carries out, on every device. One without subgraphs runs its `reference`."""

    moves_data = True

    def execute(self, run: RunSubgraph, *operands: Any, **_: Any) -> Sequence[Array | None]:
        """None stands for an empty result."""
        results = self.reference(*operands)
        return results if isinstance(results, tuple) else [results]

    def invariant_count(self, operands: int) -> int:
        """How many of the last operands are also the last inputs of every run of a subgraph."""
        return 0

    @property
    def subgraphs(self) -> list[Graph]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Graph)]

    def result_types(self, check: Checks, body: Graph, operands: Sequence[TensorType]) -> list[TensorType]:
        check.that(not body.params and not body.states, "a subgraph cannot have params or state of its own")
        check.that([x.type for x in body.inputs.values()] == list(operands), "a subgraph's inputs differ")
        return [value.type for value in body.outputs.values()]


class Transformable(HostOp):
    """Control flow whose only attributes are its subgraphs."""

    def transformed(self, at: RuleContext, varying: Sequence[bool], *operands: Value) -> tuple[Value, ...]:
        """The results of this op with its subgraphs transformed. The first operand is the flag."""
        op = type(self)(*(at.transform(body, varying) for body in self.subgraphs))
        return operands[0].graph.apply(op, *operands)

    def jvp(self, at: RuleContext, *tangents: Value | None) -> list[Value | None]:
        """In a transformed subgraph each varying input, and each float output, is followed by its tangent."""
        operands = [x for pair in zip(at.operands, tangents) for x in pair if x is not None]
        results = iter(self.transformed(at, [d is not None for d in tangents[1:]], *operands))
        return [next(results) if result.dtype.kind == "f" else None for result in results]


@dataclass(frozen=True)
class Cond(Transformable, stored_as="cond"):
    """Runs one of two graphs on the operands that follow the condition.

    Results whose shapes differ have dimensions that both graphs decide, under the same names.
    """

    then: Graph
    otherwise: Graph

    samples = (Sample(lambda x, y: cond(x.sum() > 0, lambda a: a * y, lambda a: a - 1, x), [(3, 5), (5,)]),)

    def infer(self, check: Checks, flag: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        check.that(flag == _FLAG, "the condition must be a bool scalar")
        then, otherwise = (self.result_types(check, body, operands) for body in self.subgraphs)
        check.that(then == otherwise, f"one branch gives {then}, and the other {otherwise}")
        return tuple(then)

    @property
    def defined_dims(self) -> tuple[str, ...]:
        within = {name for node in self.then.nodes for name in node.op.defined_dims}
        return tuple(sorted(within & names_within(tuple(x.shape for x in self.then.results))))

    def invariant_count(self, operands: int) -> int:
        return operands - 1

    def execute(self, run: RunSubgraph, flag: Array, *operands: Array) -> Sequence[Array]:
        return run.once(self.then if flag else self.otherwise, operands)

    def vjp(self, at: RuleContext, *cotangents: Value | None) -> list[Value | None]:
        """A transformed branch runs again, with the cotangents last, for its varying inputs' gradients."""
        seeded, seeds = [d is not None for d in cotangents], [d for d in cotangents if d is not None]
        op = Cond(*(at.transform(body, at.varying[1:], seeded) for body in self.subgraphs))
        gradients = iter(at.result.graph.apply(op, *at.operands, *seeds))
        return [next(gradients) if varies else None for varies in at.varying]

    def batch(self, at: RuleContext, flag: Value, *operands: Value) -> Sequence[Value]:
        if not at.varying[0]:
            return self.transformed(at, at.varying[1:], flag, *operands)
        if self.defined_dims:
            raise argument_error("vmap", "the branches of a cond could give each example a shape of its own")

        def branch(body: Graph, active: Value) -> tuple[Value, ...]:
            """The results for the active examples. Without any, the body does not run."""
            batched = at.transform(body, at.varying[1:])

            def run(active: Value, *inputs: Value) -> list[Value]:
                return inline(batched, active.graph, _active_only(active, inputs, at.varying[1:]))

            def skip(active: Value, *inputs: Value) -> list[Value]:
                return [zeros_like(active, x.dtype, x.shape) for x in batched.results]

            return as_values(cond(active.max(), run, skip, active, *operands))

        return _per_example(flag, branch(self.then, flag), branch(self.otherwise, ~flag))


@dataclass(frozen=True)
class While(Transformable, stored_as="while"):
    """Runs `body` while a flag holds. It returns the next flag, then new values of its first inputs."""

    body: Graph

    samples = (
        Sample(lambda x: while_loop(lambda n, a: n < 3, lambda n, a: (n + 1, a * x), 0, x)[1], [(4,)]),
    )

    def infer(self, check: Checks, flag: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        results = self.result_types(check, self.body, operands)
        check.that(results[:1] == [flag] == [_FLAG], "the condition must be a bool scalar")
        carried = tuple(results[1:])
        check.that(carried == operands[: len(carried)], f"the body changes its values' types to {carried}")
        return carried

    def invariant_count(self, operands: int) -> int:
        return operands - len(self.body.outputs)

    def execute(self, run: RunSubgraph, flag: Array, *operands: Array) -> Sequence[Array | None]:
        count = len(self.body.outputs) - 1
        carried, rest = operands[:count], operands[count:]
        return ops.loop_iterations.run_loop(
            run, self.body, ops.loops.ENDLESS, bool(flag), carried, [], rest, numbered=False
        )

    def jvp(self, at: RuleContext, *tangents: Value | None) -> list[Value | None]:
        # A carried value that starts out constant may come to vary in a later turn.
        filled = [
            zeros_like(x) if d is None and x.dtype.kind == "f" and place <= len(at.results) else d
            for place, (x, d) in enumerate(zip(at.operands, tangents))
        ]
        return super().jvp(at, *filled)

    def vjp(self, at: RuleContext, *cotangents: Value | None) -> list[Value | None]:
        most = at.result.graph.constant(ops.loops.ENDLESS)
        site = at._replace(operands=(most, *at.operands), varying=(False, *at.varying))
        return ops.loops.counted(self.body, at.results).vjp(site, *cotangents)[1:]

    def batch(self, at: RuleContext, *operands: Value) -> Sequence[Value]:
        """The loop runs until every example is done, and those that end early keep their values."""
        count = len(at.results)
        mapped = (True,) * count + at.varying[1 + count :]
        body = at.transform(self.body, mapped)

        def step(running: Value, *carried: Value) -> tuple[Value, ...]:
            inputs = _active_only(running, [*carried, *operands[1 + count :]], mapped)
            going_on, *following = inline(body, running.graph, inputs)
            return (running & going_on, *_per_example(running, following, carried))

        initial = stacked(at, *operands)[: 1 + count]
        return as_values(while_loop(lambda running, *_: running.max(), step, *initial))[1:]


def _per_example(flags: Value, chosen: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
    return [where(expand_dims(flags, range(1, x.ndim)), x, y) for x, y in zip(chosen, otherwise)]


def _active_only(active: Value, operands: Sequence[Value], mapped: Sequence[bool]) -> list[Value]:
    """The operands, with each inactive example replaced by the first active one, of which there must be one.

    A batched body then sees only values that it would see in a loop over the examples, so it meets no bad
    index, endless loop or NaN that the loop would not. No gradient flows back through the copies.
    """
    size = active.shape[0]
    first = broadcast_to(where(active, arange(active.graph, size), size).min(), size)
    return [
        _per_example(active, [x], [stop_gradient(ops.take(x, first, 0))])[0] if is_mapped else x
        for x, is_mapped in zip(operands, mapped, strict=True)
    ]


def cond(
    condition: Value, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Operand
) -> Any:
    """`then(*operands)` if the scalar condition holds at run time, and `otherwise(*operands)` if not.

    Both return a Value, or tuples of Values, of the same types. They may use Values from outside.
    """
    graph = enclosing_graph([condition, *operands])
    _require_functions("cond", then, otherwise)
    condition, *arguments = (_in(graph, operand) for operand in (condition, *operands))
    bodies, extra, single = trace_subgraphs(graph, [then, otherwise], arguments)
    results = graph.apply(Cond(*bodies), condition, *arguments, *extra)
    return results[0] if single else results


def while_loop(condition: Callable[..., Value], body: Callable[..., Any], *initial: Operand) -> Any:
    """Replace the values with `body(*values)` for as long as `condition(*values)` holds, and return them."""
    graph = enclosing_graph(initial)
    _require_functions("while_loop", condition, body)
    arguments = [_in(graph, x) for x in initial]

    def step(*values: Value) -> tuple[Value, ...]:
        following = as_values(body(*values))
        if len(following) != len(values):
            raise argument_error(
                "while_loop", f"the body takes {len(values)} values and returns {len(following)}"
            )
        return (condition(*following), *following)

    (traced,), extra, _ = trace_subgraphs(graph, [step], arguments)
    results = graph.apply(While(traced), condition(*arguments), *arguments, *extra)
    return results[0] if len(results) == 1 else results


def _require_functions(op: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise argument_error(op, f"it takes two functions, and got {function!r}")


def _in(graph: Graph, operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else graph.constant(operand)


def trace_subgraphs(
    parent: Graph, functions: Sequence[Callable[..., Any]], arguments: Sequence[Value]
) -> tuple[list[Graph], list[Value], bool]:
    """Trace functions into graphs with the same inputs: the arguments, then all that any of them captures.

    Also returns those captured values, and whether the functions return one Value rather than a tuple.
    """
    bodies, single = [], False
    for function in functions:
        with tracing(Graph("body", parent=parent)) as body:
            results = function(
                *(body.input(f"argument_{i}", x.shape, x.dtype) for i, x in enumerate(arguments))
            )
        single = not isinstance(results, tuple | list)
        body.set_outputs(*(_in(body, result) for result in ([results] if single else results)))
        bodies.append(body)
    return bodies, share_captures(bodies), single


def share_captures(bodies: Sequence[Graph]) -> list[Value]:
    """Give every body the same captured inputs, last and in one order, and return what they capture."""
    captured = list(dict.fromkeys(outer for body in bodies for outer in body.captures))
    for body in bodies:
        for inner in map(body.adopt, captured):
            body.inputs[inner.name] = body.inputs.pop(inner.name)
    return captured
