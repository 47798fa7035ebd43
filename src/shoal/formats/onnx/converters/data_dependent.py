"""Ops that choose some of a tensor's elements by their values."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx.registry import choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, apply
from shoal.ir.sizes import product
from shoal.ops.data_dependent import NonMaxSuppression, nonzero, unique_rows
from shoal.ops.operands import one_axis
from shoal.ops.sorting import top_k


@converts("TopK")
def top(
    call: NodeContext, x: Value, k: Size, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    """Without `sorted` any order will do."""
    return top_k(x, k, axis, bool(largest))


@converts("NonZero")
def places(call: NodeContext, x: Value) -> Value:
    return nonzero(x, call.new_dimension())


@converts("Compress")
def compress(call: NodeContext, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.ndim == 1, f"the condition must be a vector, and it is {condition.type}")
    return ops.take(x, nonzero(condition, call.new_dimension())[0], axis)


@converts("Unique")
def unique(call: NodeContext, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, one_axis("Unique", axis, x.ndim))
    rows = ops.moveaxis(x, axis, 0)
    width = product(rows.shape[1:])
    first, inverse, counts = unique_rows(
        rows.reshape(rows.shape[0], width), call.new_dimension(), bool(sorted)
    )
    return [ops.take(x, first, axis), first, inverse, counts]


@converts("NonMaxSuppression")
def suppress(
    call: NodeContext,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if choose("center_point_box", center_point_box, {0: False, 1: True}):
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concatenate([centres - halves, centres + halves], -1)
    settings = [
        call.graph.constant(usual) if given is None or given.size == 0 else given.reshape(())
        for given, usual in ((most, 0), (overlap, 0.0), (least, -math.inf))
    ]
    boxes, scores = boxes.astype(DType.float32), scores.astype(DType.float32)
    return apply(NonMaxSuppression((call.new_dimension(),)), boxes, scores, *settings)
