"""ONNX's random ops. A key is made of the node's seed and position, and the run and iteration counts.

They use `Draw`, not the generator of `train.Random`, so that a model keeps giving the same numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from shoal import ops
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.registry import Integers, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.tensors import dtype_of
from shoal.ir import DType, Size, Value, apply
from shoal.ops.cumulative import cumsum
from shoal.ops.random import Draw


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    call: NodeContext,
    x: Value | None = None,
    *,
    shape: Integers | None = None,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0.0,
) -> Value:
    return _like(_drawn(call, "uniform", _shape(call, x, shape), seed) * (high - low) + low, x, dtype)


@converts("RandomNormal", "RandomNormalLike")
def normal(
    call: NodeContext,
    x: Value | None = None,
    *,
    shape: Integers | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Value:
    return _like(_drawn(call, "normal", _shape(call, x, shape), seed) * scale + mean, x, dtype)


@converts("Bernoulli")
def bernoulli(call: NodeContext, x: Value, *, dtype: int | None = None, seed: float = 0.0) -> Value:
    return _like(_drawn(call, "uniform", x.shape, seed) < x, x, dtype)


@converts("Multinomial")
def multinomial(
    call: NodeContext, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0
) -> Value:
    require(x.ndim == 2, f"it takes [batch, classes], and got {x.type}")
    totals = cumsum(ops.softmax(widened(x)), 1)[:, None]
    draws = _drawn(call, "uniform", (x.shape[0], sample_size, 1), seed) * totals.max(-1, keepdims=True)
    return ops.minimum((totals <= draws).sum(-1), x.shape[1] - 1).astype(dtype_of(dtype))


@converts("Dropout")
def dropout(
    call: NodeContext,
    x: Value,
    rate: Value | None = None,
    training_mode: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Value]:
    if training_mode is None or call.known(training_mode) == [False]:
        return [x, ops.ones_like(x, DType.bool if call.opset >= 10 else x.dtype)]
    share = ops.where(training_mode.reshape(()), ratio if rate is None else widened(rate).reshape(()), 0)
    kept = _drawn(call, "uniform", x.shape, seed) >= share
    return [ops.where(kept, x / (1 - share), 0).astype(x.dtype), kept]


def _drawn(
    call: NodeContext, distribution: Literal["uniform", "normal"], shape: Sequence[Size], seed: float
) -> Value:
    importer = call.scope.importer
    own = call.graph.constant([hash(seed) if seed == seed else 0, importer.nodes_converted])
    counters = [call.graph.adopt(count).reshape(1) for count in (importer.runs(), *call.scope.turns)]
    return apply(Draw(distribution, tuple(shape)), ops.concatenate([own, *counters]))


def _shape(call: NodeContext, x: Value | None, shape: Integers | None) -> Sequence[Size]:
    like = call.op_type.endswith("Like")
    wanted = "an operand, and no attribute 'shape'" if like else "the attribute 'shape', and no operand"
    require((x is not None, shape is None) == (like, like), f"it takes {wanted}")
    return (shape or ()) if x is None else x.shape


def _like(result: Value, x: Value | None, dtype: int | None) -> Value:
    default = DType.float32 if x is None else x.dtype
    return result.astype(default if dtype is None else dtype_of(dtype))
