"""What the derivative and batching rules of many ops share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias

from shoal.ir import Op, RuleContext, Value, apply

Partial: TypeAlias = Callable[[Value], Value]
"""Multiplies a tangent or a cotangent by a partial derivative. As a function it can select, too."""


class Linear(Op):
    """An op that is linear in its first operand and has no other float operand, so it is its own `jvp`."""

    def jvp(self, at: RuleContext, dx: Value, *_: None) -> Value:
        return apply(self, dx, *at.operands[1:])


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


def aligned(at: RuleContext, *operands: Value) -> list[Value]:
    """Operands that broadcast as their examples do, with the batch axis ahead of all others."""
    ndim = max(example.ndim for example in at.operands)
    return [
        x.reshape(x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:]) if batched else x
        for x, batched in zip(operands, at.varying)
    ]


def shifted(axes: Iterable[int]) -> tuple[int, ...]:
    """An example's axes, as they are numbered in a batch."""
    return tuple(axis + 1 for axis in axes)
