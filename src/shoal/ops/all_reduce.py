"""The all-reduce op, which sums partial results across the ranks of a tensor-parallel group."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import Array, Checks, DType, RuleContext, Sample, TensorType, Value, apply
from shoal.ops.control_flow import HostOp

ALL_REDUCE_DTYPES = (DType.float32, DType.float64)


@dataclass(frozen=True)
class AllReduce(HostOp, stored_as="join"):
    """The sum of the operand over a tensor-parallel group, in rank order. On a single rank it is the
    identity.

    `number` stops common-subexpression elimination from merging two all-reduces, since every rank must take
    part in each one.
    """

    number: int

    samples = (Sample(lambda x: apply(AllReduce(0), x * x), [(3, 5)], ALL_REDUCE_DTYPES),)

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.dtype(ALL_REDUCE_DTYPES, x)
        return x

    def reference(self, x: Array) -> Array:
        return x

    def vjp(self, at: RuleContext, d: Value) -> list[Value]:
        return [apply(self, d)]

    def jvp(self, at: RuleContext, *tangents: Value | None) -> list[Value | None]:
        return [None if d is None else apply(self, d) for d in tangents]

    def batch(self, at: RuleContext, x: Value) -> Value:
        return apply(self, x)
