"""The gather and scatter families."""

from __future__ import annotations

from collections.abc import Sequence

from shoal import ops
from shoal.formats.onnx.registry import choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Shape, Size, Value
from shoal.ir.sizes import product
from shoal.ops.creation import scalar_of
from shoal.ops.indexing import ScatterMode
from shoal.ops.operands import one_axis
from shoal.ops.views import narrow

_REDUCTIONS: dict[str, ScatterMode] = {
    "none": "set",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "add",
}


@converts("Gather")
def gather(call: NodeContext, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = one_axis("Gather", axis, x.ndim)
    if indices.ndim == 0 and type(index := scalar_of(indices)) is int:
        return x[(*[slice(None)] * axis, index)]  # a view, where `take` would copy
    return ops.take(x, indices, axis)


@converts("GatherElements")
def gather_elements(call: NodeContext, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = one_axis("GatherElements", axis, x.ndim)
    require(indices.ndim == x.ndim, f"the indices need as many axes as {x.type}, and are {indices.type}")
    for other, size in enumerate(indices.shape):
        if other != axis:
            x = narrow(x, other, 0, size)
    return ops.take_along_axis(x, indices, axis)


@converts("GatherND")
def gather_slices(call: NodeContext, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    require(0 <= batch_dims < indices.ndim, f"batch_dims={batch_dims} does not fit {indices.type}")
    coordinates = _coordinates(indices, x.ndim - batch_dims)
    split = batch_dims + len(coordinates)
    batch, indexed, inner = x.shape[:batch_dims], x.shape[batch_dims:split], x.shape[split:]
    rows = _flat_index(coordinates, indexed).reshape(*batch, product(indices.shape[batch_dims:-1]), 1)
    table = x.reshape(*batch, product(indexed), product(inner))
    return ops.take_along_axis(table, rows, batch_dims).reshape(indices.shape[:-1] + inner)


@converts("Scatter", "ScatterElements")
def scatter_elements(
    call: NodeContext, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = one_axis(call.op_type, axis, x.ndim)
    require(indices.ndim == x.ndim, f"the indices need as many axes as {x.type}, and are {indices.type}")
    if all(other == axis or size == x.shape[other] for other, size in enumerate(indices.shape)):
        return _scatter(x, indices, updates, axis, reduction)
    coordinates = [
        indices if other == axis else ops.arange(call.graph, size).reshape(size, *[1] * (x.ndim - 1 - other))
        for other, size in enumerate(indices.shape)
    ]
    places = _flat_index(coordinates, x.shape).reshape(indices.size)
    return _scatter(x.reshape(x.size), places, updates.reshape(indices.size), 0, reduction).reshape(x.shape)


@converts("ScatterND")
def scatter_slices(
    call: NodeContext, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    coordinates = _coordinates(indices, x.ndim)
    indexed, width = x.shape[: len(coordinates)], product(x.shape[len(coordinates) :])
    rows = _flat_index(coordinates, indexed)
    table, updates = x.reshape(product(indexed), width), updates.reshape(rows.size, width)
    return _scatter(table, rows.reshape(rows.size), updates, 0, reduction).reshape(x.shape)


@converts("TensorScatter")
def write_cache(
    call: NodeContext,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = one_axis("TensorScatter", axis, cache.ndim)
    require(axis and update.ndim == cache.ndim, f"{update.type} does not fit {cache.type} along axis {axis}")
    places = arange_along(call, axis, update.shape[axis], cache.ndim)
    places = places if starts is None else places + starts.reshape(along(0, starts.size, cache.ndim))
    wraps = choose("mode", mode, {"linear": False, "circular": True})
    return ops.scatter(cache, places % cache.shape[axis] if wraps else places, update, axis)


@converts("ReverseSequence")
def reverse_sequences(
    call: NodeContext, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    require({batch_axis, time_axis} == {0, 1} and x.ndim >= 2, "the batch and the time must be axes 0 and 1")
    time = arange_along(call, time_axis, x.shape[time_axis], x.ndim)
    lengths = lengths.astype(time.dtype).reshape(along(batch_axis, lengths.size, x.ndim))
    return ops.take_along_axis(x, ops.where(time < lengths, lengths - 1 - time, time), time_axis)


def along(axis: int, size: Size, ndim: int) -> list[Size]:
    """The shape in which a vector broadcasts along one axis."""
    return [size if other == axis else 1 for other in range(ndim)]


def arange_along(call: NodeContext, axis: int, size: Size, ndim: int) -> Value:
    """The indices of one axis, shaped to broadcast along it."""
    return ops.arange(call.graph, size).reshape(along(axis, size, ndim))


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    mode = choose("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, axis, mode)
    wide = x.astype(x.dtype.widened if x.dtype.kind == "f" else "int64")
    total = ops.scatter(wide, indices, updates, axis, mode)
    count = ops.scatter(ops.ones_like(wide), indices, 1, axis, mode)
    return (total / count if x.dtype.kind == "f" else total // count).astype(x.dtype)


def _coordinates(indices: Value, most: int) -> list[Value]:
    count = indices.shape[-1] if indices.ndim else 0
    fits = isinstance(count, int) and 1 <= count <= most
    require(fits, f"the last axis of the indices must have a fixed size from 1 to {most}: {indices.type}")
    return list(ops.moveaxis(indices, -1, 0))


def _flat_index(coordinates: Sequence[Value], shape: Shape) -> Value:
    """Row-major positions. Looking each coordinate up in a range wraps it if negative, and checks it."""
    result, *rest = (ops.take(ops.arange(x.graph, size), x, 0) for x, size in zip(coordinates, shape))
    for coordinate, size in zip(rest, shape[1:]):
        result = result * size + coordinate
    return result
