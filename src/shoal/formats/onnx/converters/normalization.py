"""Softmax and the norms. Shoal's own ops take their statistics in at least float32."""

from __future__ import annotations

from shoal import ops
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Integers, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_of
from shoal.ir import DType, Value
from shoal.ir.sizes import product
from shoal.ops.operands import one_axis


@converts("Softmax", "LogSoftmax")
def softmax(call: NodeContext, x: Value, *, axis: int | None = None) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    function = ops.softmax if call.op_type == "Softmax" else ops.log_softmax
    if call.opset < 13:
        return function(x, _axes_from(call, x, 1 if axis is None else axis))
    return function(x, -1 if axis is None else axis)


@converts("Hardmax")
def hardmax(call: NodeContext, x: Value, *, axis: int | None = None) -> Value:
    first = one_axis("Hardmax", (1 if call.opset < 13 else -1) if axis is None else axis, x.ndim)
    rows = x.reshape((*x.shape[:first], product(x.shape[first:]))) if call.opset < 13 else x
    position = ops.arange(call.graph, rows.shape[first]).reshape(-1, *[1] * (rows.ndim - 1 - first))
    return ops.equal(position, ops.argmax(rows, first, keepdims=True)).astype(x.dtype).reshape(x.shape)


@converts("LayerNormalization")
def layer_norm(
    call: NodeContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = _axes_from(call, x, axis)
    result = ops.layer_norm(_stashed(x, stash_type), axis=axes, eps=epsilon).astype(x.dtype) * scale
    results = [result if bias is None else result + bias]
    if call.output_count > 1:
        statistics = ops.mean(widened(x), axes, True), ops.rsqrt(ops.var(widened(x), axes, True) + epsilon)
        results += [each.astype(dtype_of(stash_type)) for each in statistics]
    return results


@converts("RMSNormalization")
def rms_norm(
    call: NodeContext, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    result = ops.rms_norm(_stashed(x, stash_type), axis=_axes_from(call, x, axis), eps=epsilon)
    return result.astype(scale.dtype) * scale


@converts("BatchNormalization")
def batch_norm(
    call: NodeContext,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    choose("spatial", spatial, {1: None})
    running = []
    if training_mode:
        axes = [0, *range(2, x.ndim)]
        batch = ops.mean(widened(x), axes), ops.var(widened(x), axes)
        for old, new in zip((mean, variance), batch):
            running.append((old * momentum + new * (1 - momentum)).astype(old.dtype))
        mean, variance = batch
    factor = scale / ops.sqrt(widened(variance) + epsilon)
    result = (widened(x) - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x)
    return [result.astype(x.dtype), *running]


@converts("InstanceNormalization")
def instance_norm(call: NodeContext, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    axes = _axes_from(call, x, 2)
    return ops.layer_norm(x, _per_channel(scale, x), _per_channel(bias, x), axis=axes, eps=epsilon)


@converts("GroupNormalization")
def group_norm(
    call: NodeContext,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21, the scale and the bias are per group rather than per channel."""
    require(x.ndim >= 2 and num_groups > 0, f"{x.type} does not divide into {num_groups} groups")
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * product(x.shape[2:]))
    result = ops.layer_norm(_stashed(groups, stash_type), eps=epsilon).astype(x.dtype)
    result = result if call.opset < 21 else result.reshape(x.shape)
    return (result * _per_channel(scale, result) + _per_channel(bias, result)).reshape(x.shape)


@converts("LpNormalization")
def unit_norm(call: NodeContext, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = ops.sum(choose("p", p, {1: ops.abs, 2: ops.square})(widened(x)), axis, keepdims=True)
    return ops.where(norm == 0, 0, x / (norm if p == 1 else ops.sqrt(norm))).astype(x.dtype)


@converts("MeanVarianceNormalization")
def standardize(call: NodeContext, x: Value, *, axes: Integers = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide = widened(x)
    return ((wide - ops.mean(wide, axes, True)) / (ops.sqrt(ops.var(wide, axes, True)) + epsilon)).astype(
        x.dtype
    )


@converts("LRN")
def local_response_norm(
    call: NodeContext, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(x.ndim >= 2, f"the input must be [batch, channels, ...], and it is {x.type}")
    squares = ops.square(widened(x)).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    means = ops.avg_pool(squares, (size, 1), stride=1, padding=[((size - 1) // 2, size // 2), (0, 0)])
    return (x / (bias + alpha * means.reshape(x.shape)) ** beta).astype(x.dtype)


def _axes_from(call: NodeContext, x: Value, axis: int) -> range:
    return range(one_axis(call.op_type, axis, x.ndim), x.ndim)


def _stashed(x: Value, stash_type: int) -> Value:
    return x.astype(DType.float64) if dtype_of(stash_type) is DType.float64 else x


def _per_channel(vector: Value, x: Value) -> Value:
    return vector.reshape((vector.size, *[1] * (x.ndim - 2)))
