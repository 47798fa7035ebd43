"""Reductions, softmax and other ops along an axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from shoal import ops
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import as_list, product
from shoal.ops import cumulative, sorting
from shoal.ops.normalization import Softmax
from shoal.pytorch.converters.registry import FxNodeContext, converts, wide

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> tuple[int, ...]:
    """No axes mean all of them, and a 0-d tensor may be asked for its first."""
    listed = [] if dim is None else as_list(dim)
    return tuple(sorted(axis % x.ndim for axis in listed)) if listed and x.ndim else tuple(range(x.ndim))


def _reduce(
    function: Callable[..., Value], at: FxNodeContext, x: Value, dim: Dims = None, keepdim: bool = False
) -> Value:
    return function(at.value(x), _axes(x, dim))


for _names, _function in {
    "sum prims.sum": ops.sum,
    "mean": ops.mean,
    "amax max.default": ops.max,
    "amin min.default": ops.min,
}.items():
    converts(_names)(functools.partial(_reduce, _function))


@converts("any")
def _any(at: FxNodeContext, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return ops.any(x, () if dim is not None and not as_list(dim) else _axes(x, dim))


def _locate(
    function: Callable[..., Value], at: FxNodeContext, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    return function(x, dim if x.ndim else None)


converts("argmax")(functools.partial(_locate, ops.argmax))
converts("argmin")(functools.partial(_locate, ops.argmin))


@converts("max.dim")
def _max_and_place(at: FxNodeContext, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [ops.max(x, _axes(x, dim)), _locate(ops.argmax, at, x, dim)]


@converts("min.dim")
def _min_and_place(at: FxNodeContext, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [ops.min(x, _axes(x, dim)), _locate(ops.argmin, at, x, dim)]


def _accumulated(at: FxNodeContext, x: Value) -> Value:
    """`x` as float64, in which eager mode keeps variances and running totals, if the result is a float."""
    x = at.value(x)
    return ops.cast(x, DType.float64) if x.dtype.kind == "f" else x


@converts("prod")
def _product(at: FxNodeContext, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """The factors meet in another order than in eager mode, so a partial product needs more range."""
    return ops.prod(_accumulated(at, x), _axes(x, dim))


@converts("var_mean.correction")
def _var_mean(
    at: FxNodeContext, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    x, axes = _accumulated(at, x), _axes(x, dim)
    count = at.value(product(x.shape[axis] for axis in axes), x.dtype)
    mean = ops.mean(x, axes, keepdims=True)
    if at.dtype is DType.float64:  # eager mode's running mean stays finite where this sum does not
        rough = ops.sum(x / count, axes, keepdims=True)
        mean = ops.where(abs(mean) < math.inf, mean, rough + ops.mean(x - rough, axes, keepdims=True))
    freedom = ops.maximum(count - at.value(1 if correction is None else correction, x.dtype), 0)
    return [ops.sum(ops.square(x - mean), axes) / freedom, mean]


@converts("std_mean.correction")
def _std_mean(at: FxNodeContext, *arguments: Any, **options: Any) -> list[Value]:
    """The root comes before the rounding, since the variance may be out of the result's range."""
    variance, mean = _var_mean(at, *arguments, **options)
    return [ops.sqrt(variance), mean]


@converts("var.correction prims.var")
def _var(at: FxNodeContext, *arguments: Any, **options: Any) -> Value:
    return _var_mean(at, *arguments, **options)[0]


@converts("std.correction")
def _std(at: FxNodeContext, *arguments: Any, **options: Any) -> Value:
    return _std_mean(at, *arguments, **options)[0]


@converts("linalg_vector_norm")
def _vector_norm(
    at: FxNodeContext, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False
) -> Value:
    x, axes = abs(at.value(x)), _axes(x, dim)
    if order in (math.inf, -math.inf):
        return x.max(axes) if order > 0 else x.min(axes)
    if order in (0, 1) or all(x.shape[axis] == 1 for axis in axes):
        return (x if order else x != 0).sum(axes)
    return ops.sqrt((x * x).sum(axes)) if order == 2 else (x**order).sum(axes) ** (1 / order)


@converts("_cdist_forward")
def _distances(at: FxNodeContext, x: Value, y: Value, order: float, mode: object) -> Value:
    return _vector_norm(at, ops.expand_dims(wide(x), -2) - ops.expand_dims(wide(y), -3), order, -1)


def _accumulate(function: Callable[..., Value], at: FxNodeContext, x: Value, dim: int) -> Value:
    return function(_accumulated(at, x), dim) if x.ndim else x


converts("cumsum")(functools.partial(_accumulate, cumulative.cumsum))
converts("cumprod")(functools.partial(_accumulate, cumulative.cumprod))


@converts("logcumsumexp")
def _logcumsumexp(at: FxNodeContext, x: Value, dim: int) -> Value:
    return cumulative.logcumsumexp(at.value(x), dim) if x.ndim else x


@converts("topk")
def _top_k(
    at: FxNodeContext, x: Value, k: Size, dim: int = -1, largest: bool = True, _: bool = True
) -> Sequence[Value]:
    return sorting.top_k(x if x.ndim else x[None], k, dim, largest)


@converts("sort.default sort.stable")
def _sort(
    at: FxNodeContext, x: Value, dim: int = -1, descending: bool = False, stable: bool = True
) -> Sequence[Value]:
    return _top_k(at, x, x.shape[dim] if x.ndim else 1, dim, descending)


@converts("_softmax")
def _softmax(at: FxNodeContext, x: Value, dim: int, half_to_float: bool) -> Value:
    return ops.softmax(at.value(x), _axes(x, dim))


@converts("_safe_softmax")
def _safe_softmax(at: FxNodeContext, x: Value, dim: int, dtype: object = None) -> Value:
    x, axes = at.value(x), _axes(x, dim)
    return ops.where(x.max(axes, keepdims=True) == -math.inf, 0, ops.softmax(x, axes))


@converts("_log_softmax")
def _log_softmax(at: FxNodeContext, x: Value, dim: int, half_to_float: bool) -> Value:
    return ops.log_softmax(at.value(x), _axes(x, dim))


@converts("_softmax_backward_data")
def _softmax_backward(at: FxNodeContext, d: Value, weights: Value, dim: int, dtype: object) -> Value:
    return Softmax(_axes(d, dim)).derivative(wide(weights), wide(d))


@converts("_log_softmax_backward_data")
def _log_softmax_backward(at: FxNodeContext, d: Value, result: Value, dim: int, dtype: object) -> Value:
    return wide(d) - ops.exp(wide(result)) * wide(d).sum(_axes(d, dim), keepdims=True)
