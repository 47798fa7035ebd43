"""Lists of axes that are known only at run time. Their lengths are fixed, so every number of axes is too."""

from __future__ import annotations

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx.registry import require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Shape, Size, Value
from shoal.ops.cumulative import cumsum


def count(axes: Value) -> int:
    if axes.dtype.kind not in "iu" or axes.ndim > 1 or not isinstance(axes.size, int):
        raise ShoalError(f"it takes a vector of integers of a fixed length, and got {axes.type}")
    return axes.size


def from_the_front(axes: Value, ndim: int) -> Value:
    """Looking the axes up in a range wraps those that are negative, and checks them."""
    return ops.take(ops.arange(axes.graph, ndim), axes.reshape(count(axes)), 0)


def marked(axes: Value, ndim: int) -> Value:
    """For each of `ndim` axes, whether it is listed."""
    return ops.any(ops.arange(axes.graph, ndim)[:, None] == from_the_front(axes, ndim), 1)


def compacted(numbers: Value, kept: Value, length: int) -> Value:
    """The first `length` of the numbers that are kept."""
    place = cumsum(kept.astype(DType.int64), 0, exclusive=True)
    return ops.where(kept & (place == ops.arange(numbers.graph, length)[:, None]), numbers, 0).sum(1)


def spread(numbers: Value, axes: Value, ndim: int, others: int) -> Value:
    """A number for each of `ndim` axes, given those of the listed ones."""
    return ops.scatter(
        ops.full_like(numbers, others, DType.int64, (ndim,)), axes, numbers.astype(DType.int64)
    )


def around(call: NodeContext, shape: Shape, axis: Value, ndim: int) -> list[Size]:
    """Three sizes for a shape: of all that lies before one of `ndim` axes, of that axis, and of the rest."""
    require(axis.size == 1, f"the axis must be one number, and it is {axis.type}")
    side = ops.sign(ops.arange(call.graph, len(shape)) - from_the_front(axis, ndim))
    return call.sizes(ops.prod(ops.where(side == [[-1], [0], [1]], call.vector(shape), 1), 1))
