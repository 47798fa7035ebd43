"""Tensors made from numbers, and copies."""

from __future__ import annotations

from typing import Any

from shoal import ops
from shoal.ir import DType, Value
from shoal.pytorch.converters.registry import FxNodeContext, converts


@converts("empty empty_strided new_empty_strided empty_permuted zeros")
def _zeros(at: FxNodeContext, *_: object) -> Value:
    return at.filled(0, at.types[0])


@converts("ones")
def _ones(at: FxNodeContext, *_: object) -> Value:
    return at.filled(1, at.types[0])


@converts("full full_like fill scalar_tensor")
def _full(at: FxNodeContext, *arguments: Any) -> Value:
    return at.filled(arguments[-1], at.types[0])


@converts("arange")
def _arange(at: FxNodeContext, *bounds: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return _iota(at, at.shape[0], start=start, step=step)


@converts("prims.iota")
def _iota(at: FxNodeContext, length: object, *, start: Any, step: Any, requires_grad: bool = False) -> Value:
    counted, dtype = ops.arange(at.graph, at.shape[0]), DType.float64 if at.dtype.kind == "f" else DType.int64
    if isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1):
        return counted
    return at.value(counted, dtype) * at.value(step, dtype) + at.value(start, dtype)


@converts("clone alias detach lift_fresh_copy _to_copy prims.convert_element_type prims.copy_strided")
def _same(at: FxNodeContext, x: Value, *_: object) -> Value:
    return at.value(x, at.dtype)


@converts("copy")
def _copy(at: FxNodeContext, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return at.filled(source, at.types[0])
