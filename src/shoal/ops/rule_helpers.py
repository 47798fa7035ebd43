"""What the derivative and batching rules of many ops share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from shoal import ops  # rules use ops that are defined after their own, so they look them up when they run
from shoal.ir import Op, RuleContext, Shape, Value, apply

Partial: TypeAlias = Callable[[Value], Value]
"""Multiplies a tangent or a cotangent by a partial derivative. As a function it can select, too."""


class Linear(Op):
    """An op that is linear in its float operands together, so that its `vjp` is all that it needs."""

    def jvp(self, at: RuleContext, *tangents: Any) -> Value:
        def change(x: Value, tangent: Value | None) -> Value:
            return x if x.dtype.kind != "f" else ops.zeros_like(x) if tangent is None else tangent

        return apply(self, *map(change, at.operands, tangents))


class Bilinear(Op):
    """An op that is linear in each of its two operands."""

    def jvp(self, at: RuleContext, dx: Value | None, dy: Value | None) -> Value:
        x, y = at.operands
        return sum_of(apply(self, a, b) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None)


def sum_of(parts: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, parts)


def wanted(at: RuleContext, *gradients: Callable[[], Value] | None) -> list[Value | None]:
    """Build the gradients of only those operands that vary."""
    return [build() if build and varies else None for build, varies in zip(gradients, at.varying)]


def fit_to_shape(x: Value, shape: Shape) -> Value:
    """`x` summed along the axes that `shape` broadcasts on, and stretched along those that it does itself."""
    extra = max(x.ndim - len(shape), 0)
    target = ((1,) * extra + shape)[::-1]
    if axes := [-1 - back for back, size in enumerate(x.shape[::-1]) if target[back] == 1 and size != 1]:
        x = x.sum(axes, keepdims=True)
    return ops.broadcast_to(x.reshape(x.shape[extra:]), shape)


def aligned(at: RuleContext, *operands: Value) -> list[Value]:
    """Operands that broadcast as their examples do, with the batch axis ahead of all others."""
    ndim = max(example.ndim for example in at.operands)
    return [
        x.reshape(x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:]) if batched else x
        for x, batched in zip(operands, at.varying)
    ]


def stacked(at: RuleContext, *operands: Value) -> list[Value]:
    """The operands, all with the batch axis."""
    size = operands[at.varying.index(True)].shape[0]
    return [
        x if batched else ops.broadcast_to(x, (size, *x.shape)) for x, batched in zip(operands, at.varying)
    ]


def shifted(axes: Iterable[int]) -> tuple[int, ...]:
    """An example's axes, as they are numbered in a batch."""
    return tuple(axis + 1 for axis in axes)
