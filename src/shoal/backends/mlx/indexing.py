"""Gather and scatter. MLX checks no index and leaves equal ones to a race, so both are seen to here."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from shoal.backends.mlx import memory
from shoal.backends.mlx.primitives import dtype_of, lowers
from shoal.compiler.capabilities import Capabilities
from shoal.errors import ShoalError
from shoal.ir import Checks, DType, Graph, Node, Op, Size, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite
from shoal.kernels.specs.scatter import LONGEST_PLAIN_SUM
from shoal.ops.indexing import Gather, Scatter, index_error


@dataclass(frozen=True)
class InRange(Op):
    """Indices as int32 that are safe on an axis of `size`, and the lowest and highest as they were given."""

    size: Size
    elements: Size
    """How many are read or written at these indices. With none, no index is an error."""
    user: str

    def infer(self, check: Checks, indices: TensorType) -> tuple[TensorType, ...]:
        return TensorType(DType.int32, indices.shape), indices.with_shape((2,))

    def require(self, extremes: Sequence[int], origin: str) -> None:
        assert isinstance(self.size, int)
        for index in extremes if self.elements else ():
            if not -self.size <= index < self.size:
                raise ShoalError(f"{self.user}: {index_error(index, self.size)} ({origin})")


@dataclass(frozen=True)
class LastWriters(Op):
    """For each index, the place along `axis` of the last one that equals it."""

    axis: int
    size: Size

    def infer(self, check: Checks, indices: TensorType) -> TensorType:
        return indices


def check_indices(graph: Graph, capabilities: Capabilities) -> Graph:
    """Put every index through `InRange`, and give equal indices the same update. Layers share that work."""
    shared = functools.cache(apply)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value:
        op = node.op
        assert isinstance(op, Gather | Scatter)
        x, indices, *updates = (translation[value] for value in node.inputs)
        size, touched = x.shape[op.axis], updates[0] if updates else node.outputs[0]
        indices = shared(InRange(size, touched.size, op.name), indices)
        if isinstance(op, Scatter) and op.mode == "set" and indices.shape[op.axis] != 1:
            updates = [apply(Gather(op.axis), updates[0], shared(LastWriters(op.axis, size), indices))]
        return apply(op, x, indices, *updates)

    return rewrite(graph, rule, Gather | Scatter)


def needs_host(node: Node) -> bool:
    """Metal scatters with atomic operations, which stop at 32 bits."""
    return isinstance(node.op, Scatter) and node.outputs[0].dtype.itemsize == 8


@lowers(InRange.name)
def _in_range(op: Any, indices: mx.array) -> tuple[mx.array, mx.array]:
    extremes = mx.stack([indices.min(), indices.max()])
    return mx.clip(indices.astype(mx.int32), -op.size, op.size - 1), extremes


@lowers(LastWriters.name)
def _last_writers(op: Any, indices: mx.array) -> mx.array:
    count = indices.shape[op.axis]
    if count == 1 or not op.size:
        return mx.zeros_like(indices)
    turns = mx.broadcast_to(_along(indices.ndim, op.axis, count), indices.shape)
    board = mx.zeros([op.size if axis == op.axis else n for axis, n in enumerate(indices.shape)], mx.int32)
    return mx.take_along_axis(board.at[_places(indices, op.axis, turns)].maximum(turns), indices, op.axis)


@lowers("gather")
def _gather(op: Any, x: mx.array, indices: mx.array) -> mx.array:
    if not x.size:  # every index is out of range, and the run is about to fail
        return mx.zeros_like(x.sum(op.axis, keepdims=True) * indices).astype(x.dtype)
    if indices.size == indices.shape[op.axis]:
        return mx.take(x, indices.reshape(-1), op.axis)
    return mx.take_along_axis(x, indices, op.axis)


@lowers("scatter")
def _scatter(op: Any, x: mx.array, indices: mx.array, updates: mx.array) -> mx.array:
    if not updates.size:
        return x
    if op.mode == "set":
        return mx.put_along_axis(x, indices, updates, op.axis)
    if op.mode == "add" and dtype_of(x).kind == "f" and indices.shape[op.axis] > LONGEST_PLAIN_SUM:
        indices, updates = _partial_sums(indices, updates, op.axis)
    places = _places(indices, op.axis, updates)
    result: mx.array = getattr(x.at[places], op.mode)(updates)
    if op.mode in ("maximum", "minimum") and dtype_of(x).kind == "f":
        # These compare, and so may pass over a NaN. Adding one does not.
        nans = mx.where(mx.isnan(x), x, 0).at[places].add(mx.where(mx.isnan(updates), updates, 0))
        return mx.where(mx.isnan(nans), nans, result)
    return result


def _partial_sums(indices: mx.array, updates: mx.array, axis: int) -> tuple[mx.array, mx.array]:
    """The same scatter-add as a sum of sums, since one long running float32 total drifts.

    Sorted indices are cut into short runs of equal ones. A run's first update holds its sum, and the rest 0.
    """
    count = indices.shape[axis]
    order, position = mx.argsort(indices, axis), _along(indices.ndim, axis, count)
    ordered = mx.take_along_axis(indices, order, axis)
    starts = mx.not_equal(ordered, mx.roll(ordered, 1, axis)) | (position % math.isqrt(count) == 0)
    firsts = mx.cummax(mx.where(starts, position, 0), axis)
    slots = mx.put_along_axis(mx.zeros_like(firsts), order, firsts, axis)
    return ordered, mx.zeros_like(updates).at[_places(slots, axis, updates)].add(updates)


def scatter_on_host(*arguments: Any) -> Any:
    with memory.on_host():
        return _scatter(*arguments)


def _places(indices: mx.array, axis: int, updates: mx.array) -> tuple[Any, ...]:
    """Where the updates go, as an index in NumPy's manner."""
    if indices.size == indices.shape[axis]:
        return (*[slice(None)] * axis, indices.reshape(-1))
    return tuple(
        indices if n == axis else _along(updates.ndim, n, size) for n, size in enumerate(updates.shape)
    )


def _along(ndim: int, axis: int, count: int) -> mx.array:
    return mx.arange(count, dtype=mx.int32).reshape([count if n == axis else 1 for n in range(ndim)])
