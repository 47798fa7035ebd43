"""Converters for the classification losses."""

from __future__ import annotations

from shoal import ops
from shoal.formats.onnx.registry import Attributes, bind, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import widened
from shoal.ir import Value


@converts("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Value, labels: Value, weights: Value | None, *, ignore_index: int | None, reduction: str = "mean"
) -> Value:
    require(x.ndim == labels.ndim + 1 > 1, f"the labels {labels.type} do not fit {x.type}")
    valid = ops.ones_like(labels, "bool") if ignore_index is None else labels.astype("int64") != ignore_index
    labels = ops.where(valid, labels, 0)
    picked = ops.take_along_axis(widened(x), labels[:, None], 1)[:, 0]
    scales = ops.where(valid, ops.ones_like(picked) if weights is None else ops.take(weights, labels, 0), 0)
    losses = ops.where(valid, -picked * scales, 0)
    results = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / widened(scales).sum()}
    return choose("reduction", reduction, results).astype(x.dtype)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    ctx: NodeContext, x: Value, labels: Value, weights: Value | None, *, attrs: Attributes
) -> list[Value]:
    log_probs = ops.log_softmax(widened(x), 1)
    loss = bind(ctx, nll_loss, attrs, log_probs, labels, weights)
    return [loss.astype(x.dtype), log_probs.astype(x.dtype)]
