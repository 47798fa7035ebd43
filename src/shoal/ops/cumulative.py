"""Running sums and their like, in linear time: within short blocks, and then over the blocks' totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from shoal.ir import Scalar, Value
from shoal.ir.sizes import ceil_divide, product
from shoal.ops.arithmetic import add, maximum, multiply
from shoal.ops.concat import pad
from shoal.ops.creation import arange
from shoal.ops.logic import isfinite, where
from shoal.ops.maths import exp, log, log1p
from shoal.ops.operands import Axes, as_value, one_axis, promoted
from shoal.ops.reductions import prod
from shoal.ops.views import expand_dims, narrow, squeeze

_BLOCK = 16
_DYNAMIC_LEVELS = 3
"""What is left after these is quadratic, which shows only beyond 16**7 elements."""


class _Monoid(NamedTuple):
    identity: Scalar
    join: Callable[[Value, Value], Value]
    reduce: Callable[[Value, int], Value]
    """Joins all that lies along an axis."""


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    peak = x.max(axis, keepdims=True)
    shift = where(isfinite(peak), peak, 0)
    result = log(exp(x - shift).sum(axis, keepdims=True)) + shift
    return result if keepdims else squeeze(result, axis)


def logaddexp(x: Value, y: Value) -> Value:
    return where(x == y, (x + y) * 0.5 + math.log(2), maximum(x, y) + log1p(exp(-abs(x - y))))


_SUM = _Monoid(0, add, lambda x, axis: x.sum(axis).astype(x.dtype))
_PRODUCT = _Monoid(1, multiply, lambda x, axis: prod(x, axis).astype(x.dtype))
_LOG_SUM = _Monoid(-math.inf, logaddexp, logsumexp)


def cumsum(x: Value, axis: int, *, exclusive: bool = False) -> Value:
    """The result has the dtype of `x`. With `exclusive`, each element is left out of its own total."""
    return _along("cumsum", as_value(x), axis, _SUM, exclusive)


def cumprod(x: Value, axis: int, *, exclusive: bool = False) -> Value:
    return _along("cumprod", as_value(x), axis, _PRODUCT, exclusive)


def logcumsumexp(x: Value, axis: int, *, exclusive: bool = False) -> Value:
    return _along("logcumsumexp", promoted(x, floating=True)[0], axis, _LOG_SUM, exclusive)


def _along(name: str, x: Value, axis: int, monoid: _Monoid, exclusive: bool) -> Value:
    axis = one_axis(name, axis, x.ndim)
    return _running(x.astype(x.dtype.widened), axis, monoid, exclusive, _DYNAMIC_LEVELS).astype(x.dtype)


def _running(x: Value, axis: int, monoid: _Monoid, exclusive: bool, levels: int) -> Value:
    ahead, length, behind = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length <= 2 * _BLOCK if isinstance(length, int) else not levels:
        return _directly(x, axis, monoid, exclusive)
    count = ceil_divide(length, _BLOCK)
    widths = [(0, count * _BLOCK - length if each == axis else 0) for each in range(x.ndim)]
    blocks = pad(x, widths, "constant", monoid.identity).reshape(*ahead, count, _BLOCK, *behind)
    before = _running(monoid.reduce(blocks, axis + 1), axis, monoid, True, levels - 1)
    whole = monoid.join(expand_dims(before, axis + 1), _directly(blocks, axis + 1, monoid, exclusive))
    return narrow(whole.reshape(*ahead, count * _BLOCK, *behind), axis, 0, length)


def _directly(x: Value, axis: int, monoid: _Monoid, exclusive: bool) -> Value:
    """Vectors run along the last axis, so that is never the one to reduce."""
    terms, totals = (axis, axis + 1) if product(x.shape[axis + 1 :]) == 1 else (axis + 1, axis)
    position = arange(x.graph, x.shape[axis])
    term, total = (position.reshape(x.shape[axis], *[1] * (x.ndim - at)) for at in (terms, totals))
    counted = term < total if exclusive else term <= total
    return monoid.reduce(where(counted, expand_dims(x, totals), monoid.identity), terms)
