"""Converters for ONNX's random ops.

Each node's random key combines its seed, its position in the model, the run counter and the iteration
counters of the loops around it. The nodes use the `Draw` op, not the generator of `train.Random`, so that
a model's random numbers stay the same from release to release.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from shoal import ops
from shoal.formats.onnx.registry import Attributes, Ints, bind, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import widened
from shoal.ir import DType, Size, Value, apply
from shoal.ops.cumulative import cumsum
from shoal.ops.random import Draw


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    ctx: NodeContext, x: Value | None, *, high: float = 1.0, low: float = 0.0, attrs: Attributes
) -> Value:
    return bind(ctx, _random_tensor, attrs, x, scale=high - low, offset=low)


@converts("RandomNormal", "RandomNormalLike")
def normal(
    ctx: NodeContext, x: Value | None, *, mean: float = 0.0, scale: float = 1.0, attrs: Attributes
) -> Value:
    return bind(ctx, _random_tensor, attrs, x, scale=scale, offset=mean)


def _random_tensor(
    ctx: NodeContext,
    x: Value | None,
    *,
    scale: float,
    offset: float,
    shape: Ints | None,
    dtype: DType | None,
    seed: float = 0.0,
) -> Value:
    """Draw scaled and shifted random numbers. The `Like` ops take their shape and default dtype from `x`."""
    is_like = ctx.op_type.endswith("Like")
    expected = "an operand, and no attribute 'shape'" if is_like else "the attribute 'shape', and no operand"
    require((x is not None, shape is None) == (is_like, is_like), f"it takes {expected}")
    size, default_dtype = (shape or (), DType.float32) if x is None else (x.shape, x.dtype)
    result = _draw(ctx, "uniform" if "Uniform" in ctx.op_type else "normal", size, seed)
    return (result * scale + offset).astype(dtype or default_dtype)


@converts("Bernoulli")
def bernoulli(ctx: NodeContext, x: Value, *, dtype: DType | None, seed: float = 0.0) -> Value:
    return (_draw(ctx, "uniform", x.shape, seed) < x).astype(dtype or x.dtype)


@converts("Multinomial")
def multinomial(
    ctx: NodeContext, x: Value, *, dtype: DType = DType.int32, sample_size: int = 1, seed: float = 0.0
) -> Value:
    require(x.ndim == 2, f"it takes [batch, classes], and got {x.type}")
    cdf = cumsum(ops.softmax(widened(x)), 1)[:, None]
    draws = _draw(ctx, "uniform", (x.shape[0], sample_size, 1), seed) * cdf.max(-1, keepdims=True)
    return ops.minimum((cdf <= draws).sum(-1), x.shape[1] - 1).astype(dtype)


@converts("Dropout")
def dropout(
    ctx: NodeContext,
    x: Value,
    rate: Value | None,
    training_mode: Value | None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Value]:
    if training_mode is None or ctx.folded(training_mode) == [False]:
        return [x, ops.ones_like(x, DType.bool if ctx.opset >= 10 else x.dtype)]
    drop_rate = ops.where(training_mode.reshape(()), ratio if rate is None else widened(rate).reshape(()), 0)
    mask = _draw(ctx, "uniform", x.shape, seed) >= drop_rate
    return [ops.where(mask, x / (1 - drop_rate), 0).astype(x.dtype), mask]


def _draw(
    ctx: NodeContext, distribution: Literal["uniform", "normal"], shape: Sequence[Size], seed: float
) -> Value:
    """Draw from U(0, 1) or N(0, 1). A NaN seed counts as 0, because its hash differs between processes."""
    node_key = ctx.graph.constant([hash(seed) if seed == seed else 0, ctx.importer.nodes_converted])
    counters = [ctx.graph.adopt(x).reshape(1) for x in (ctx.importer.run_counter(), *ctx.scope.loop_counters)]
    return apply(Draw(distribution, tuple(shape)), ops.concatenate([node_key, *counters]))
