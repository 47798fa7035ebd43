"""The parts of an online softmax that every attention schedule shares."""

from __future__ import annotations

import math

from shoal.ir import DType
from shoal.kernels.common.builder import LayoutBuilder
from shoal.kernels.lang import maths
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import Expr, Index, as_expr, least, select
from shoal.kernels.specs.attention import AttentionSpec


def masked(op: AttentionSpec, scores: Expr, mask: Expr) -> Expr:
    assert op.mask is not None
    keeps = op.buffers[op.mask.buffer] is DType.bool
    return select(mask.to(DType.bool), scores, -math.inf) if keeps else scores + mask


def guarded(op: AttentionSpec, x: Expr) -> Expr:
    """Where undefined rows become zeros, NaN is kept to the total, and away from the values."""
    return select(x.eq(x), x, 0) if op.zero_rows == "undefined" else x


def normaliser(op: AttentionSpec, k: LayoutBuilder, total: Expr) -> Expr:
    """What a row's weighted sum is multiplied by, given the total of its weights."""
    empty = as_expr(k.size(op.values.layout.shape[1])).eq(0)
    if op.zero_rows != "none":
        empty = total.eq(0) if op.zero_rows == "masked" else ~(total > 0)
    return select(empty, 0, 1 / total)


def visible_keys(k: LayoutBuilder, op: AttentionSpec, query: Index) -> Index:
    """How many keys the causal mask, if there is one, lets a query attend to."""
    keys = k.size(op.keys.layout.shape[1])
    return keys if op.diagonal is None else least(keys, query + k.size(op.diagonal) + 1)


def shift_for(highest: Expr) -> Expr:
    """What to subtract from scores before exp: their running maximum, or 0 while all of them are -inf."""
    return select(highest.eq(-math.inf), 0, highest)


def exp(x: Expr) -> Expr:
    """The exponential of shifted scores, which are never positive."""
    return maths.softmax_weight(x) if x.dtype is DType.float32 else PRIMITIVES["exp"](x)
