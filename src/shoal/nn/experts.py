"""Mixture-of-experts (MoE) layers, in which a router picks a few of many gated MLPs for each token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from shoal import ops
from shoal.ir import Value
from shoal.ir.sizes import product
from shoal.nn.layers import Layer
from shoal.ops.experts import grouped_matmul
from shoal.ops.sorting import top_k

GLU: TypeAlias = Callable[[Value, Value], Value]
"""A gated linear unit, which combines the results of an MLP's gate and up projections."""


def swiglu(gate: Value, up: Value) -> Value:
    return ops.silu(gate) * up


class Routing(NamedTuple):
    """The experts that each token goes to, and the weights of their results. Both are [tokens, active]."""

    expert_ids: Value
    weights: Value


@dataclass(frozen=True, eq=False)
class Router:
    """Routes each of [tokens, hidden_size] to the `active` experts with the highest logits."""

    logits: Layer
    active: int
    normalize: bool = True
    """Whether the weights are a softmax over the chosen experts alone. Otherwise it is over all experts."""

    def __call__(self, x: Value) -> Routing:
        logits = self.logits(x)
        top, ids = top_k(logits if self.normalize else ops.softmax(logits), self.active)
        return Routing(ids, ops.softmax(top) if self.normalize else top)


@dataclass(frozen=True, eq=False)
class GroupedLinear:
    """A linear projection for each expert, with weights [experts, outputs, inputs]."""

    weight: Value
    bias: Value | None = None

    def __call__(self, x: Value, expert_ids: Value) -> Value:
        """Project [tokens, 1 or active, inputs] to [tokens, active, outputs]."""
        y = grouped_matmul(x, self.weight, expert_ids)
        return y if self.bias is None else y + ops.take(self.bias, expert_ids, 0)


@dataclass(frozen=True, eq=False)
class Experts:
    """The routed experts: the weighted sum of the gated MLPs that each of [tokens, hidden_size] goes to."""

    gate: GroupedLinear
    up: GroupedLinear
    down: GroupedLinear
    glu: GLU = swiglu

    def __call__(self, x: Value, routing: Routing) -> Value:
        rows, ids = x[:, None], routing.expert_ids
        y = self.down(self.glu(self.gate(rows, ids), self.up(rows, ids)), ids)
        return ops.sum(y * routing.weights[:, :, None], 1)


@dataclass(frozen=True, eq=False)
class MoE:
    """A mixture of experts on [..., hidden_size], which takes the place of a transformer layer's MLP."""

    router: Callable[[Value], Routing]
    experts: Experts
    shared: Layer | None = None
    """The shared expert, which every token goes through. Its result is added to the routed experts'."""
    shared_gate: Layer | None = None
    """A projection of the input whose sigmoid multiplies the shared expert's result."""

    def __call__(self, x: Value) -> Value:
        tokens = x.reshape(product(x.shape[:-1]), x.shape[-1])
        y = self.experts(tokens, self.router(tokens)).reshape(x.shape)
        if self.shared is None:
            return y
        shared = self.shared(x)
        return y + (shared if self.shared_gate is None else shared * ops.sigmoid(self.shared_gate(x)))
