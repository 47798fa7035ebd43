"""Host ops, which Python runs between compiled segments, and the `cond` op. Loops are in `loop_op.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Array, Checks, DType, Graph, Op, RuleContext, Sample, TensorType, Value
from shoal.ir.rewrite import as_values, inline
from shoal.ir.sizes import names_within
from shoal.ir.tracing import enclosing_graph, tracing
from shoal.ops.creation import arange
from shoal.ops.elementwise import stop_gradient
from shoal.ops.indexing import take
from shoal.ops.logic import where
from shoal.ops.promotion import Operand, argument_error
from shoal.ops.views import broadcast_to, expand_dims, zeros_like

RunSubgraph: TypeAlias = Callable[[Graph, Sequence[Array]], list[Array]]
"""A function that runs a subgraph once. The `reference` of a control-flow op receives one as `run`."""
FLAG = TensorType(DType.bool, ())


class HostOpError(ShoalError):
    """Raised by a host op whose operands have invalid values. The runtime adds the op's source location."""


class HostOp(Op):
    """An op that has no kernel: on every device, the runtime calls its NumPy `reference` between compiled
    segments."""

    moves_data = True

    def invariant_count(self, operands: int) -> int:
        """The number of trailing operands that are passed unchanged to every run of a subgraph, as its last
        inputs."""
        return 0

    @property
    def subgraphs(self) -> list[Graph]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Graph)]

    def result_types(self, check: Checks, body: Graph, operands: Sequence[TensorType]) -> list[TensorType]:
        check.that(not body.params and not body.states, "a subgraph cannot have params or state of its own")
        check.that([x.type for x in body.inputs.values()] == list(operands), "a subgraph's inputs differ")
        return [value.type for value in body.outputs.values()]


@dataclass(frozen=True)
class Cond(HostOp, stored_as="cond"):
    """If-else: runs one of two subgraphs on the operands that follow the condition.

    Where the branches' result shapes differ, both branches define a data-dependent dimension of the same
    name.
    """

    then: Graph
    otherwise: Graph

    samples = (Sample(lambda x, y: cond(x.sum() > 0, lambda a: a * y, lambda a: a - 1, x), [(3, 5), (5,)]),)

    def infer(self, check: Checks, flag: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        check.that(flag == FLAG, "the condition must be a bool scalar")
        then, otherwise = (self.result_types(check, body, operands) for body in self.subgraphs)
        check.that(then == otherwise, f"one branch gives {then}, and the other {otherwise}")
        return tuple(then)

    @property
    def defined_dims(self) -> tuple[str, ...]:
        within = {name for node in self.then.nodes for name in node.op.defined_dims}
        return tuple(sorted(within & names_within(tuple(x.shape for x in self.then.results))))

    def invariant_count(self, operands: int) -> int:
        return operands - 1

    def reference(self, flag: Array, *operands: Array, run: RunSubgraph) -> Sequence[Array]:
        return run(self.then if flag else self.otherwise, operands)

    def _transformed(self, at: RuleContext, flag: Value, *operands: Value) -> tuple[Value, ...]:
        """Applies the current transform to both branches, and returns the results of the new `cond`."""
        op = Cond(*(at.transform(body, at.varying[1:]) for body in self.subgraphs))
        return flag.graph.apply(op, flag, *operands)

    def jvp(self, at: RuleContext, *tangents: Value | None) -> list[Value | None]:
        """Differentiates both branches in forward mode. Each varying input and each float output is followed
        by its tangent."""
        operands = [x for pair in zip(at.operands, tangents) for x in pair if x is not None]
        results = iter(self._transformed(at, *operands))
        return [next(results) if result.dtype.kind == "f" else None for result in results]

    def vjp(self, at: RuleContext, *cotangents: Value | None) -> list[Value | None]:
        """Builds a second `cond` whose branches recompute the forward pass, and return the gradients of the
        varying inputs."""
        seeded, seeds = [d is not None for d in cotangents], [d for d in cotangents if d is not None]
        op = Cond(*(at.transform(body, at.varying[1:], seeded) for body in self.subgraphs))
        gradients = iter(at.result.graph.apply(op, *at.operands, *seeds))
        return [next(gradients) if varies else None for varies in at.varying]

    def batch(self, at: RuleContext, flag: Value, *operands: Value) -> Sequence[Value]:
        if not at.varying[0]:
            return self._transformed(at, flag, *operands)
        if self.defined_dims:
            raise argument_error("vmap", "the branches of a cond could give each example a shape of its own")

        def branch(body: Graph, active: Value) -> tuple[Value, ...]:
            """Runs one branch of a vmapped `cond` for the examples that take it, or skips it if none does."""
            batched = at.transform(body, at.varying[1:])

            def run(active: Value, *inputs: Value) -> list[Value]:
                return inline(batched, active.graph, active_only(active, inputs, at.varying[1:]))

            def skip(active: Value, *inputs: Value) -> list[Value]:
                return [zeros_like(active, x.dtype, x.shape) for x in batched.results]

            return as_values(cond(active.max(), run, skip, active, *operands))

        return select_examples(flag, branch(self.then, flag), branch(self.otherwise, ~flag))


def select_examples(flags: Value, chosen: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
    return [where(expand_dims(flags, range(1, x.ndim)), x, y) for x, y in zip(chosen, otherwise)]


def active_only(active: Value, operands: Sequence[Value], mapped: Sequence[bool]) -> list[Value]:
    """For vmapped control flow: replaces each inactive example's operands with those of the first active
    example.

    A batched body then sees only values that it would see in a loop over the examples, so it meets no bad
    index, endless loop or NaN that the loop would not. No gradient flows back through the copies.
    """
    size = active.shape[0]
    first = broadcast_to(where(active, arange(active.graph, size), size).min(), size)
    return [
        select_examples(active, [x], [stop_gradient(take(x, first, 0))])[0] if is_mapped else x
        for x, is_mapped in zip(operands, mapped, strict=True)
    ]


def cond(
    condition: Value, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Operand
) -> Any:
    """`then(*operands)` if the scalar condition holds at run time, and `otherwise(*operands)` if not.

    Both return a Value, or tuples of Values, of the same types. They may use Values from outside.
    """
    graph = enclosing_graph([condition, *operands])
    require_functions("cond", then, otherwise)
    condition, *arguments = (value_in(graph, operand) for operand in (condition, *operands))
    bodies, extra, single = trace_subgraphs(graph, [then, otherwise], [x.type for x in arguments])
    results = graph.apply(Cond(*bodies), condition, *arguments, *extra)
    return results[0] if single else results


def require_functions(op: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise argument_error(op, f"it takes two functions, and got {function!r}")


def value_in(graph: Graph, operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else graph.constant(operand)


def trace_subgraphs(
    parent: Graph, functions: Sequence[Callable[..., Any]], arguments: Sequence[TensorType]
) -> tuple[list[Graph], list[Value], bool]:
    """Trace functions into graphs with the same inputs: the arguments, then all that any of them captures.

    Returns the graphs, the captured values, and whether the functions return one Value rather than a tuple.
    """
    bodies, single = [], False
    for function in functions:
        with tracing(Graph("body", parent=parent)) as body:
            results = function(
                *(body.input(f"argument_{i}", x.shape, x.dtype) for i, x in enumerate(arguments))
            )
        single = not isinstance(results, tuple | list)
        body.set_outputs(*(value_in(body, result) for result in ([results] if single else results)))
        bodies.append(body)
    return bodies, share_captures(bodies), single


def share_captures(bodies: Sequence[Graph]) -> list[Value]:
    """Gives all the subgraphs the same captured inputs, last and in the same order, and returns the captured
    values."""
    captured = list(dict.fromkeys(outer for body in bodies for outer in body.captures))
    for body in bodies:
        for inner in map(body.adopt, captured):
            body.inputs[inner.name] = body.inputs.pop(inner.name)
    return captured
