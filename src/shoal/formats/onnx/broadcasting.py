"""In ONNX any size of 1 broadcasts, and in a graph only a literal 1. These are the sizes in between."""

from __future__ import annotations

import functools

from shoal import ops
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Dim, Size, Value, sizes
from shoal.ops.views import narrow


def stretched(call: NodeContext, *values: Value) -> tuple[Value, ...]:
    """The operands, where a computed size that may be 1, or can be no more, broadcasts when it is 1."""
    for axis in range(-max(x.ndim for x in values), 0):
        found = dict.fromkeys(x.shape[axis] for x in values if x.ndim >= -axis and x.shape[axis] != 1)
        if len(found) > 1:
            longer = [size for size in found if not _is_at_most_one(size)] or [*found]
            firm = [size for size in longer if not _is_decided(call, size)]
            target = firm[0] if firm else functools.reduce(sizes.maximum, longer)
            values = tuple(stretched_along(call, x, axis, target) if x.ndim >= -axis else x for x in values)
    return values


def stretched_along(call: NodeContext, x: Value, axis: int, target: Size) -> Value:
    if (size := x.shape[axis]) == target:
        return x
    if _is_at_most_one(size) and not _is_at_most_one(target):
        return narrow(x, axis % x.ndim, 0, 1)
    if not _is_decided(call, size):
        return x
    call.require_zero((size - 1) * (size - target), f"{x.type} does not broadcast to a size of {target}")
    return ops.take(x, ops.minimum(ops.arange(call.graph, target), size - 1), axis)


def _is_at_most_one(size: Size) -> bool:
    """Such as that of the slice 2:3 of a dynamic axis."""
    return isinstance(size, Dim) and sizes.surely_at_least(1, size)


def _is_decided(call: NodeContext, size: Size) -> bool:
    return isinstance(size, Dim) and size.name in call.scope.importer.decided
