"""Broadcasting along axes whose dynamic size may turn out to be 1.

ONNX broadcasts any axis whose size is 1 at run time, but a Shoal graph broadcasts only a static size of 1.
"""

from __future__ import annotations

import functools

from shoal import ops
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Dim, Size, Value, sizes
from shoal.ops.views import narrow


def broadcast_dynamic(ctx: NodeContext, *values: Value) -> tuple[Value, ...]:
    """Prepare the operands of an elementwise op so that they broadcast as in ONNX.

    This handles dynamic sizes that are data-dependent or can be at most 1.
    """
    for axis in range(-max(x.ndim for x in values), 0):
        distinct = dict.fromkeys(x.shape[axis] for x in values if x.ndim >= -axis and x.shape[axis] != 1)
        if len(distinct) > 1:
            candidates = [size for size in distinct if not _is_at_most_one(size)] or [*distinct]
            reliable = [size for size in candidates if not _is_data_dependent(ctx, size)]
            target = reliable[0] if reliable else functools.reduce(sizes.maximum, candidates)
            values = tuple(broadcast_axis(ctx, x, axis, target) if x.ndim >= -axis else x for x in values)
    return values


def broadcast_axis(ctx: NodeContext, x: Value, axis: int, target: Size) -> Value:
    """Make one axis of `x` compatible with the size `target`, if its dynamic size may be 1."""
    if (size := x.shape[axis]) == target:
        return x
    if _is_at_most_one(size) and not _is_at_most_one(target):
        return narrow(x, axis % x.ndim, 0, 1)
    if not _is_data_dependent(ctx, size):
        return x
    ctx.require_zero((size - 1) * (size - target), f"{x.type} does not broadcast to a size of {target}")
    return ops.take(x, ops.minimum(ctx.arange(target), size - 1), axis)


def _is_at_most_one(size: Size) -> bool:
    """Return whether a dynamic size is always 0 or 1, as for the slice 2:3 of a dynamic axis."""
    return isinstance(size, Dim) and sizes.surely_at_least(1, size)


def _is_data_dependent(ctx: NodeContext, size: Size) -> bool:
    return isinstance(size, Dim) and size.name in ctx.importer.data_dependent_dims
