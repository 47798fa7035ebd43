"""Reductions, and running sums."""

from __future__ import annotations

from collections.abc import Callable

from shoal import ops
from shoal.formats.onnx import dynamic_axes
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Setting, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Value
from shoal.ops.cumulative import cumprod, cumsum, logcumsumexp, logsumexp
from shoal.ops.operands import Axes, many_axes


def _real(x: Value) -> Value:
    return widened(x) if x.dtype.kind == "f" else x.astype(DType.float64)


def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    return ops.mean(x if x.dtype.kind == "f" else _real(x), axes, keepdims)


_REDUCTIONS: dict[str, Callable[[Value, Axes, bool], Value]] = {
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.sum(ops.square(_real(x)), *how)),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(_real(x), *how)),
    "ReduceLogSumExp": lambda x, *how: logsumexp(_real(x), *how),
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *how: ops.sum(ops.square(widened(x)), *how),
}


@converts(*_REDUCTIONS)
def reduce(
    call: NodeContext,
    x: Value,
    axes: Setting | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    function = _REDUCTIONS[call.op_type]
    if axes is None or call.is_known(axes) or axes.size == x.ndim:
        given = [] if axes is None else call.known(axes) if call.is_known(axes) else list(range(x.ndim))
        chosen = many_axes(call.op_type, given if given or noop_with_empty_axes else None, x.ndim)
        return function(x, chosen, bool(keepdims)).astype(x.dtype)
    # Each axis becomes two: one that stays and one that is reduced, of which one has the size 1.
    shape, reduced = call.vector(x.shape), dynamic_axes.marked(axes, x.ndim)
    pairs = ops.stack([ops.where(reduced, 1, shape), ops.where(reduced, shape, 1)], 1).reshape(-1)
    left = dynamic_axes.compacted(shape, ~reduced, 0 if keepdims else x.ndim - dynamic_axes.count(axes))
    measured = call.sizes(ops.concatenate([pairs, left]))
    result = function(x.reshape(measured[: 2 * x.ndim]), range(1, 2 * x.ndim, 2), False).astype(x.dtype)
    return result if keepdims else result.reshape(measured[2 * x.ndim :])


@converts("ArgMax", "ArgMin")
def locate(
    call: NodeContext, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    function = ops.argmax if call.op_type == "ArgMax" else ops.argmin
    if not select_last_index:
        return function(x, axis, bool(keepdims))
    from_the_end = function(ops.flip(x, axis), axis, bool(keepdims))
    return ops.subtract(x.shape[axis] - 1, from_the_end)


@converts("CumSum", "CumProd")
def running(call: NodeContext, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    require(axis.size == 1, f"the axis must be one number, and it is {axis.type}")
    (known,), rows = call.known(axis), x
    if known is None and x.ndim > 1:
        rows, known = x.reshape(dynamic_axes.around(call, x.shape, axis, x.ndim)), 1
    function, known = cumsum if call.op_type == "CumSum" else cumprod, known or 0
    result = function(ops.flip(rows, known) if reverse else rows, known, exclusive=bool(exclusive))
    return (ops.flip(result, known) if reverse else result).reshape(x.shape)


@converts("LogCumSumExp")
def running_log_sum(call: NodeContext, x: Value, *, axis: int = 0) -> Value:
    return logcumsumexp(x, axis)
