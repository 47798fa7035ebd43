"""Converters for ops that select elements by their values, such as TopK, NonZero and NonMaxSuppression."""

from __future__ import annotations

import math

from shoal import ops
from shoal.formats.onnx.registry import converts, one_of, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value, apply
from shoal.ir.sizes import product
from shoal.ops.data_dependent import NonMaxSuppression, nonzero, unique_rows
from shoal.ops.promotion import one_axis
from shoal.ops.sorting import top_k


@converts("TopK")
def topk(
    x: Value, k: Size, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, ...]:
    """Convert TopK. The result is always sorted, which `sorted=0` allows."""
    return top_k(x, k, axis, largest)


@converts("NonZero")
def non_zero(ctx: NodeContext, x: Value) -> Value:
    return nonzero(x, ctx.new_dim())


@converts("Compress")
def compress(ctx: NodeContext, x: Value, condition: Value, *, axis: int | None) -> Value:
    require(condition.ndim == 1, f"the condition must be a vector, and it is {condition.type}")
    return ops.take(x, nonzero(condition, ctx.new_dim())[0], axis)


@converts("Unique")
def unique(ctx: NodeContext, x: Value, *, axis: int | None, sorted: bool = True) -> list[Value]:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, one_axis("Unique", axis, x.ndim))
    rows = ops.moveaxis(x, axis, 0)
    width = product(rows.shape[1:])
    first, inverse, counts = unique_rows(rows.reshape(rows.shape[0], width), ctx.new_dim(), sorted)
    return [ops.take(x, first, axis), first, inverse, counts]


@converts("NonMaxSuppression")
def non_max_suppression(
    ctx: NodeContext,
    boxes: Value,
    scores: Value,
    max_boxes: Value | None,
    iou_threshold: Value | None,
    score_threshold: Value | None,
    *,
    center_point_box: int = 0,
) -> Value:
    if one_of("center_point_box", center_point_box, 0, 1):
        centres, half_sizes = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concatenate([centres - half_sizes, centres + half_sizes], -1)
    limits = [
        ctx.graph.constant(default) if operand is None or operand.size == 0 else operand.reshape(())
        for operand, default in ((max_boxes, 0), (iou_threshold, 0.0), (score_threshold, -math.inf))
    ]
    boxes, scores = boxes.astype(DType.float32), scores.astype(DType.float32)
    return apply(NonMaxSuppression((ctx.new_dim(),)), boxes, scores, *limits)
