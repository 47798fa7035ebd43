"""The losses of classification."""

from __future__ import annotations

from shoal import ops
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Attributes, bind, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Value


@converts("NegativeLogLikelihoodLoss")
def likelihood_loss(
    call: NodeContext,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    require(x.ndim == labels.ndim + 1 > 1, f"the labels {labels.type} do not fit {x.type}")
    counted = (
        ops.ones_like(labels, "bool") if ignore_index is None else labels.astype("int64") != ignore_index
    )
    labels = ops.where(counted, labels, 0)
    chosen = ops.take_along_axis(widened(x), labels[:, None], 1)[:, 0]
    shares = ops.where(counted, ops.ones_like(chosen) if weights is None else ops.take(weights, labels, 0), 0)
    losses = ops.where(counted, -chosen * shares, 0)
    results = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / widened(shares).sum()}
    return choose("reduction", reduction, results).astype(x.dtype)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(
    call: NodeContext, x: Value, labels: Value, weights: Value | None = None, *, others: Attributes
) -> list[Value]:
    logs = ops.log_softmax(widened(x), 1)
    loss = bind(call, likelihood_loss, others, logs, labels, weights)
    return [loss.astype(x.dtype), logs.astype(x.dtype)]
