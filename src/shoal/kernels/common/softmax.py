"""The parts of an online softmax that every attention schedule shares."""

from __future__ import annotations

import math

from shoal.ir import DType
from shoal.kernels.common.builder import LayoutBuilder
from shoal.kernels.lang import maths
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import Expr, Index, as_expr, imin, select
from shoal.kernels.specs.attention import AttentionSpec


def apply_mask(op: AttentionSpec, scores: Expr, mask: Expr) -> Expr:
    """Apply an attention mask to scores. A bool mask sets hidden scores to -inf, and a float mask
    is added."""
    assert op.mask is not None
    is_boolean = op.buffers[op.mask.buffer] is DType.bool
    return select(mask.to(DType.bool), scores, -math.inf) if is_boolean else scores + mask


def zero_nans(op: AttentionSpec, x: Expr) -> Expr:
    """Replace NaN softmax weights by 0 if the attention op turns undefined rows into zeros. The NaN then
    reaches only the softmax denominator, which marks the row, and not the output accumulators."""
    return select(x.eq(x), x, 0) if op.zero_rows == "undefined" else x


def normaliser(op: AttentionSpec, k: LayoutBuilder, total: Expr) -> Expr:
    """The factor that normalises a row of attention output: 1 over the softmax denominator `total`, or 0 if
    there are no keys or the op's `zero_rows` setting makes the row zero."""
    empty = as_expr(k.size(op.values.shape[1])).eq(0)
    if op.zero_rows != "none":
        empty = total.eq(0) if op.zero_rows == "masked" else ~(total > 0)
    return select(empty, 0, 1 / total)


def visible_keys(k: LayoutBuilder, op: AttentionSpec, query: Index) -> Index:
    """How many keys a query attends to: all of them, or as many as the causal mask allows."""
    keys = k.size(op.keys.shape[1])
    return keys if op.diagonal is None else imin(keys, query + k.size(op.diagonal) + 1)


def safe_max(row_max: Expr) -> Expr:
    """The value that softmax subtracts from scores before exp: their running maximum, or 0 while that is
    -inf, since -inf minus -inf would be NaN."""
    return select(row_max.eq(-math.inf), 0, row_max)


def exp(x: Expr) -> Expr:
    """The exponential of attention scores that have had their maximum subtracted, and so are
    never positive."""
    return maths.softmax_weight(x) if x.dtype is DType.float32 else PRIMITIVES["exp"](x)
