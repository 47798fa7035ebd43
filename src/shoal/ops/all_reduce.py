"""The op through which the ranks of a tensor-parallel team meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.ir import Array, Checks, DType, Sample, Site, TensorType, Value, apply
from shoal.ops.control_flow import HostOp, RunSubgraph

JOINED_DTYPES = (DType.float32, DType.float64)


@dataclass(frozen=True)
class Join(HostOp, stored_as="join"):
    """The sum of the operand over a team's ranks, in their order. A rank by itself gets its operand back.

    The number keeps joins of equal operands apart, since every rank must make every one.
    """

    number: int

    samples = (Sample(lambda x: apply(Join(0), x * x), [(3, 5)], JOINED_DTYPES),)

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.dtype(JOINED_DTYPES, x)
        return x

    def execute(self, run: RunSubgraph, x: Array) -> Sequence[Array]:
        return [x]

    def vjp(self, at: Site, d: Value) -> list[Value]:
        return [apply(self, d)]

    def jvp(self, at: Site, *tangents: Value | None) -> list[Value | None]:
        return [None if d is None else apply(self, d) for d in tangents]

    def batch(self, at: Site, x: Value) -> Value:
        return apply(self, x)
