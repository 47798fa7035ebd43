"""The spec of the gated delta rule's kernel."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import evaluate, product
from shoal.kernels.specs.base import Access, Template


@dataclass(frozen=True)
class DeltaRuleSpec(Template):
    """The gated delta rule, token by token. It writes `outputs`, and updates `states` in place.

    The operands are those of the op, with one axis of heads to which the queries and keys are broadcast.
    """

    states: Access
    outputs: Access
    queries: Access
    keys: Access
    values: Access
    log_decay: Access
    beta: Access
    starts: Access
    slots: Access
    sources: Access

    name = "delta_rule"

    @property
    def dtype(self) -> DType:
        return self.buffers[self.states.buffer]

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The number of heads, the size of a key and the size of a value."""
        return tuple(evaluate(size, {}) for size in self.states.shape[1:])

    @property
    def flops(self) -> Size:
        return 7 * self.values.shape[0] * product(self.state_shape)
