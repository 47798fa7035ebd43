"""Tensors that come from attributes and from shapes."""

from __future__ import annotations

import numpy as np

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx import schema
from shoal.formats.onnx import values as items
from shoal.formats.onnx.registry import Integers, Reals, Sizes, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_of
from shoal.formats.onnx.values import Item
from shoal.ir import Array, Dim, DType, Size, Value, sizes
from shoal.ops.dynamic_shape import measure_range, range_length
from shoal.ops.operands import one_axis


@converts("Constant")
def constant(
    call: NodeContext,
    *,
    value: schema.Tensor | None = None,
    value_float: float | None = None,
    value_floats: Reals | None = None,
    value_int: int | None = None,
    value_ints: Integers | None = None,
) -> Item:
    importer = call.scope.importer
    arrays: list[Array] = [importer.tensors.read(value)] if value else []
    arrays += [np.array(given, np.float32) for given in (value_float, value_floats) if given is not None]
    arrays += [np.array(given, np.int64) for given in (value_int, value_ints) if given is not None]
    require(len(arrays) == 1, "it must have exactly one value")
    return importer.typed(importer.constant(arrays[0], call.graph), value.data_type if value else 0)


@converts("ConstantOfShape")
def constant_of_shape(call: NodeContext, shape: Sizes, *, value: schema.Tensor | None = None) -> Value:
    fill = constant(call, value=value) if value else constant(call, value_float=0.0)
    return ops.broadcast_to(items.tensor(fill, "the value").reshape(()), shape)


@converts("Shape")
def shape_of(call: NodeContext, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return call.scope.importer.folder.from_sizes(call.graph, x.shape[start:end])


@converts("Size")
def size_of(call: NodeContext, x: Value) -> Value:
    return call.scope.importer.folder.from_sizes(call.graph, x.size)


@converts("Range")
def arange(call: NodeContext, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require(start.size == limit.size == delta.size == 1, "the operands must be scalars")
    first, stop, step = (call.known(x)[0] for x in (start, limit, delta))
    require(step != 0, "'delta' must not be 0")
    count: Size | None
    if all(isinstance(number, int | float) for number in (first, stop, step)):
        if (count := range_length(first, stop, step)) is None:
            raise ShoalError(f"the range from {first} to {stop} in steps of {step} is too large")
    elif _is_whole(step) and all(isinstance(x, Dim) or _is_whole(x) for x in (first, stop)):
        first, stop = (x if isinstance(x, Dim) else int(x) for x in (first, stop))
        count = sizes.maximum(
            sizes.ceil_divide(stop - first if step > 0 else first - stop, abs(int(step))), 0
        )
    else:
        count = measure_range(
            start, limit.astype(start.dtype), delta.astype(start.dtype), call.new_dimension()
        )
    result = ops.arange(call.graph, count).astype(start.dtype.widened)
    result = result if step == 1 else result * delta.reshape(())
    return (result if first == 0 else result + start.reshape(())).astype(start.dtype)


def _is_whole(number: object) -> bool:
    return isinstance(number, int | float) and number % 1 == 0


@converts("EyeLike")
def eye_like(call: NodeContext, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.ndim == 2, f"it takes a matrix, and got {x.type}")
    return ops.equal(_diagonals(call, x), k).astype(x.dtype if dtype is None else dtype_of(dtype))


@converts("Trilu")
def triangle(call: NodeContext, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.ndim >= 2, f"it takes matrices, and got {x.type}")
    compare = ops.greater_equal if upper else ops.less_equal
    kept = compare(_diagonals(call, x), 0 if k is None else k.reshape(()))
    return ops.where(kept, x, call.graph.constant(0, x.dtype))


@converts("OneHot")
def one_hot(call: NodeContext, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    require(depth.size == 1, f"the depth must be one number, and it is {depth.type}")
    (count,) = call.sizes(depth)
    axis = one_axis("OneHot", axis, indices.ndim + 1)
    chosen = ops.expand_dims(indices.astype(DType.int64), axis)
    classes = ops.arange(call.graph, count).reshape(count, *[1] * (indices.ndim - axis))
    chosen = chosen if call.opset < 11 else ops.where(chosen < 0, chosen + count, chosen)
    return ops.where(ops.equal(chosen, classes), values[1], values[0])


def _diagonals(call: NodeContext, x: Value) -> Value:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return ops.arange(call.graph, x.shape[-1]) - ops.arange(call.graph, x.shape[-2])[:, None]
