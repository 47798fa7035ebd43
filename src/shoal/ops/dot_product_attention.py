"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal.ir import Array, Checks, DType, RuleContext, Sample, Size, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS
from shoal.ops.creation import arange
from shoal.ops.logic import isnan, where
from shoal.ops.maths import exp
from shoal.ops.normalization import Softmax, softmax
from shoal.ops.promotion import Operand, argument_error, cast, promoted, real, unpromoted
from shoal.ops.transform_rules import Broadcasting, align_batched, needed_gradients
from shoal.ops.views import broadcast_to


@dataclass(frozen=True)
class Attention(Broadcasting, stored_as="attention"):
    """softmax(scale * q @ k.T + mask) @ v, on [..., length, features] with leading axes that broadcast.

    A bool mask keeps the scores where it is true. With a `diagonal`, query i sees keys up to i + diagonal.
    `zero_rows` says which softmax rows become zeros instead of NaN: fully `masked` rows, every `undefined`
    row, or `none`. The last two match the formulas that exported models write out.
    """

    scale: float
    diagonal: Size | None = None
    zero_rows: Literal["masked", "undefined", "none"] = "masked"

    core_ndim = 2
    samples = (
        Sample(lambda q, k, v: attention(q, k, v), [(2, 3, 19, 8), (2, 3, 13, 8), (2, 3, 13, 5)]),
        Sample(lambda q, k, v: attention(q, k, v, causal=True), [(1, 4, 5, 6), (1, 2, 9, 6), (1, 2, 9, 6)]),
        Sample(lambda q, k, m: attention(q, k, k, m, scale=0.2), [(2, 7, 4), (2, 9, 4), (2, 1, 9)]),
        Sample(lambda q, k, m: attention(q, k, k, m > 1), [(2, 18, 4), (2, 3, 4), (18, 3)]),
    )

    def infer(
        self, check: Checks, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType
    ) -> TensorType:
        dtype = check.dtype(FLOATS, q, k, v)
        check.that(
            min(q.ndim, k.ndim, v.ndim) >= 2, "queries, keys and values must be [..., length, features]"
        )
        check.that(
            len(mask) <= 1 and all(m.dtype in (dtype, DType.bool) for m in mask), "the mask's dtype differs"
        )
        check.equal(q.shape[-1], k.shape[-1], "queries and keys have different features")
        keys = check.equal(k.shape[-2], v.shape[-2], "keys and values have different lengths")
        batch = check.broadcast(*(x.shape[:-2] for x in (q, k, v)))
        for each in mask:
            check.broadcasts_to(
                each.shape, (*batch, q.shape[-2], keys), "the mask does not broadcast to the scores"
            )
        return TensorType(dtype, (*batch, q.shape[-2], v.shape[-1]))

    def reference(self, q: Array, k: Array, v: Array, *mask: Array) -> Array:
        scores = q @ k.swapaxes(-1, -2) * self.scale
        for each in mask:
            scores = np.where(each, scores, -np.inf) if each.dtype == bool else scores + each
        if isinstance(self.diagonal, int):
            scores = np.where(np.tri(q.shape[-2], k.shape[-2], self.diagonal, dtype=bool), scores, -np.inf)
        weights = Softmax((scores.ndim - 1,)).reference(scores)
        if self.zero_rows != "none":
            empty = (scores == -np.inf).all(-1, keepdims=True)
            weights = np.where(empty if self.zero_rows == "masked" else np.isnan(weights), 0, weights)
        return np.asarray(weights @ v)

    def decompose(self, q: Value, k: Value, v: Value, *mask: Value) -> Value:
        return self.weights(q, k, *mask) @ v

    def weights(self, q: Value, k: Value, *mask: Value) -> Value:
        scores = q @ k.swapaxes(-1, -2) * self.scale
        for each in mask:
            scores = where(each, scores, -math.inf) if each.dtype is DType.bool else scores + each
        if self.diagonal is not None:
            query, key = arange(q.graph, q.shape[-2])[:, None], arange(q.graph, k.shape[-2])
            scores = where(key <= query + self.diagonal, scores, -math.inf)
        if self.zero_rows == "none":
            return softmax(scores)
        # A fully masked row becomes zeros without passing through NaN, so its derivatives are zeros too.
        row_max = scores.max(-1, keepdims=True)
        empty = row_max == -math.inf
        weights = exp(scores - where(empty, 0, row_max))
        weights = weights * (1 / where(empty, 1, weights.sum(-1, keepdims=True)))
        return weights if self.zero_rows == "masked" else where(isnan(weights), 0, weights)

    def vjp(self, at: RuleContext, d: Value) -> list[Value | None]:
        q, k, v, *mask = at.operands
        # Recompute the attention probabilities: saving them would keep a whole score matrix alive per layer.
        weights = self.weights(q, k, *mask)
        d_scores = Softmax((d.ndim - 1,)).derivative(weights, d @ v.swapaxes(-1, -2))
        return needed_gradients(
            at,
            lambda: d_scores @ k * self.scale,
            lambda: d_scores.swapaxes(-1, -2) @ q * self.scale,
            lambda: weights.swapaxes(-1, -2) @ d,
            lambda: d_scores,
        )

    def batch(self, at: RuleContext, *operands: Value) -> Value:
        q, k, v, *mask = align_batched(at, *operands)
        if not any(at.varying[:3]):
            q = broadcast_to(q, (mask[0].shape[0], *at.result.shape[:-2], *q.shape[-2:]))
        return apply(self, q, k, v, *mask)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Operand | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Value:
    """Attention on [..., heads, length, features]. A query with every key masked gives zeros.

    A float mask is added to the scores, and a bool mask keeps those where it is true. `scale` defaults to 1 /
    sqrt(features). With `causal`, the queries are aligned with the end of the keys. Keys and values may have
    fewer heads than the queries (grouped-query attention).
    """
    q, k, v = promoted(q, k, v, floating=True)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise argument_error(
            "attention", f"it takes [..., length, features], and got {q.type}, {k.type} and {v.type}"
        )
    if scale is None:
        if not isinstance(features := q.shape[-1], int):
            raise argument_error("attention", f"the features of {q.type} are dynamic, so it needs a scale")
        scale = 1 / math.sqrt(max(features, 1))
    op = Attention(real("attention", "scale", scale), k.shape[-2] - q.shape[-2] if causal else None)
    masks = [] if mask is None else [unpromoted(q, mask)]
    masks = [each if each.dtype.kind != "f" else cast(each, q.dtype) for each in masks]
    heads, shared = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k))
    if not (
        isinstance(heads, int) and isinstance(shared, int) and 1 < shared < heads and heads % shared == 0
    ):
        return apply(op, q, k, v, *masks)

    def grouped(x: Value) -> Value:
        if x.ndim < 3:
            return x
        return x.reshape(*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else (shared, -1)), *x.shape[-2:])

    result = apply(op, *map(grouped, (q, k, v, *masks)))
    return result.reshape(*result.shape[:-4], heads, *result.shape[-2:])
