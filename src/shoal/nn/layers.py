"""The basic layers: linear projections, RMS norm and MLPs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from shoal import ops
from shoal.ir import Value

Layer: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True, eq=False)
class Linear:
    """`x @ weight.T + bias`, where the weight is [outputs, inputs] as in PyTorch."""

    weight: Value
    bias: Value | None = None

    def __call__(self, x: Value) -> Value:
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """RMS normalisation over the last axis, times `weight` if there is one."""

    weight: Value | None = None
    eps: float = 1e-6

    def __call__(self, x: Value) -> Value:
        return ops.rms_norm(x, self.weight, eps=self.eps)


@dataclass(frozen=True, eq=False)
class MLP:
    """`down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))` as in SwiGLU."""

    up: Layer
    down: Layer
    activation: Layer
    gate: Layer | None = None

    def __call__(self, x: Value) -> Value:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        gate, up = self.gate(x), self.up(x)
        return self.down(self.activation(gate) * up)


def soft_cap(x: Value, cap: float | None) -> Value:
    """Squash `x` smoothly into the range from -cap to cap, as Gemma does to its logits."""
    return x if cap is None else ops.tanh(x * (1 / cap)) * cap
