"""Converters for tensor factories such as `zeros`, `full` and `arange`, and for copies and dtype casts."""

from __future__ import annotations

from typing import Any

from shoal import ops
from shoal.ir import DType, Value
from shoal.pytorch.converters.registry import FxContext, converts


@converts("empty empty_strided new_empty_strided empty_permuted zeros", 0)
@converts("ones", 1)
def _constant(fill: int, ctx: FxContext, *_: object) -> Value:
    return ctx.full(fill, ctx.types[0])


@converts("full full_like fill scalar_tensor")
def _full(ctx: FxContext, *args: Any) -> Value:
    return ctx.full(args[-1], ctx.types[0])


@converts("arange")
def _arange(ctx: FxContext, *bounds: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return _iota(ctx, ctx.shape[0], start=start, step=step)


@converts("prims.iota")
def _iota(ctx: FxContext, length: object, *, start: Any, step: Any, requires_grad: bool = False) -> Value:
    indices, dtype = (
        ops.arange(ctx.graph, ctx.shape[0]),
        DType.float64 if ctx.dtype.kind == "f" else DType.int64,
    )
    if isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1):
        return indices
    return ctx.value(indices, dtype) * ctx.value(step, dtype) + ctx.value(start, dtype)


@converts("clone alias detach lift_fresh_copy _to_copy prims.convert_element_type prims.copy_strided")
def _identity(ctx: FxContext, x: Value, *_: object) -> Value:
    return ctx.value(x, ctx.dtype)


@converts("copy")
def _copy(ctx: FxContext, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return ctx.full(source, ctx.types[0])
