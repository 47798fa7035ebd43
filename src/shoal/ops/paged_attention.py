"""Causal attention of a ragged batch of tokens over a paged KV cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array, Checks, DType, Factor, Node, Op, Sample, Size, TensorType, Value, apply
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.dtypes import FLOATS, INTEGERS
from shoal.ir.sizes import ceil_divide, evaluate, minimum
from shoal.ops import reductions
from shoal.ops.concat import concatenate
from shoal.ops.creation import arange
from shoal.ops.dot_product_attention import attention
from shoal.ops.indexing import index_error, take
from shoal.ops.logic import where
from shoal.ops.maths import tanh
from shoal.ops.normalization import Softmax, softmax
from shoal.ops.views import broadcast_to

T = TypeVar("T")
SCALE_GROUP = BLOCK_FORMATS["Q8_0"].size
"""How many features of an int8 key or value share one scale."""
_WIDE_FLOATS = (DType.float32, DType.float64)


class PagedOperands(NamedTuple, Generic[T]):
    """The operands of `PagedAttention` by name. A node lists them in this order, without the absent ones."""

    queries: T
    """[tokens, heads, head_dim]"""
    keys: T
    """[kv_heads, slots, head_dim], where page p is the `page_size` slots from `p * page_size` on."""
    values: T
    """[kv_heads, slots, value head_dim]"""
    block_table: T
    """[sequences, pages]: for each sequence, the page that holds each `page_size` positions of it."""
    sequence_ids: T
    """[tokens]: each token's row of the block table."""
    positions: T
    """[tokens]: each token's position in its sequence."""
    key_scales: T | None = None
    """For int8 keys, [kv_heads, slots, groups]: the scale of each 32 features, as in GGML's Q8_0."""
    value_scales: T | None = None
    sinks: T | None = None
    """[heads]: for each head, one more score in the softmax, which has no value."""

    def present(self) -> list[T]:
        return [x for x in self if x is not None]


def named_operands(operands: Sequence[T]) -> PagedOperands[T]:
    """Name a node's operands. Their count tells which are there, since the scales come as a pair."""
    q, k, v, table, sequence_ids, positions, *rest = operands
    scales = rest[:2] if len(rest) >= 2 else [None, None]
    sinks = rest[-1] if len(rest) % 2 else None
    return PagedOperands(q, k, v, table, sequence_ids, positions, scales[0], scales[1], sinks)


def _sample(
    q: Value, k: Value, v: Value, *rest: Value, window: int | None = None, soft_cap: float | None = None
) -> Value:
    """Attention for a chunk of five tokens beside one decode, on pages of four slots."""
    indices = [[3, 0, 2], [1, 4, -1]], [0, 0, 0, 0, 0, 1], [5, 6, 7, 8, 9, 4]
    tables = [q.graph.constant(np.array(x, np.int32)) for x in indices]
    return apply(PagedAttention(0.3, 4, window, soft_cap), q, k, v, *tables, *rest)


def _quantized_sample(q: Value, k: Value, scales: Value) -> Value:
    return _sample(q, k.astype("int8"), (k * 2).astype("int8"), scales / 4, scales)


@dataclass(frozen=True)
class PagedAttention(Op, stored_as="paged_attention"):
    """Attention in which each token sees the positions of its own sequence, up to and including its own.

    The operands are those of `PagedOperands`, and the result is [tokens, heads, value head_dim]. The pages
    must already hold the tokens' own keys and values. A slot that no token sees may hold anything, and so may
    the block table's entry for a page that no token sees. Any other index that is out of range is an error,
    even a negative one.
    """

    scale: float
    page_size: int
    window: int | None = None
    """How many positions a token sees, itself included, in sliding-window attention."""
    soft_cap: float | None = None
    """If set, each scaled score s becomes `soft_cap * tanh(s / soft_cap)`."""

    samples = (
        Sample(_sample, [(6, 4, 8), (2, 20, 8), (2, 20, 6)], _WIDE_FLOATS),
        Sample(
            lambda *xs: _sample(*xs, window=3, soft_cap=2.0),
            [(6, 2, 4), (2, 20, 4), (2, 20, 4), (2,)],
            _WIDE_FLOATS,
        ),
        Sample(_quantized_sample, [(6, 2, 40), (1, 20, 40), (1, 20, 2)], (DType.float32,)),
    )

    def infer(self, check: Checks, *operands: TensorType) -> TensorType:
        check.that(6 <= len(operands) <= 9, "it takes 6 to 9 operands")
        x = named_operands(operands)
        check.that(self.page_size > 0 and self.page_size.bit_count() == 1, "page_size must be a power of two")
        check.that(self.window is None or self.window > 0, "the window must be positive")
        check.that(self.soft_cap is None or self.soft_cap > 0, "the soft cap must be positive")
        check.that(x.queries.ndim == x.keys.ndim == x.values.ndim == 3, "queries and pages must have 3 axes")
        fixed = (*x.queries.shape[1:], *x.keys.shape, *x.values.shape)
        check.that(all(isinstance(n, int) and n > 0 for n in fixed), "heads and pages must have fixed sizes")
        (tokens, heads, head_dim), (kv_heads, slots, _) = x.queries.shape, x.keys.shape
        check.that(heads % kv_heads == 0, "the heads cannot share the KV heads evenly")
        check.that(slots % self.page_size == 0, "the slots must be a whole number of pages")
        check.that(x.keys.shape[2] == head_dim, "queries and keys have different features")
        check.that(x.values.shape[:2] == (kv_heads, slots), "keys and values have different heads or slots")
        dtype = check.dtype(_WIDE_FLOATS, x.queries, *([x.sinks] if x.sinks else []))
        check.that(not x.sinks or x.sinks.shape == (heads,), "there must be one sink per head")
        check.dtype([DType.int8] if x.key_scales else FLOATS, x.keys, x.values)
        for pages, scales in ((x.keys, x.key_scales), (x.values, x.value_scales)):
            if scales:
                check.dtype(FLOATS, scales)
                groups = ceil_divide(pages.shape[2], SCALE_GROUP)
                check.that(
                    scales.shape == (kv_heads, slots, groups), "there must be one scale per 32 features"
                )
        for indices, ndim in ((x.block_table, 2), (x.sequence_ids, 1), (x.positions, 1)):
            check.dtype(INTEGERS, indices)
            check.that(indices.ndim == ndim, "the block table must have 2 axes, and ids and positions 1")
        for size in x.block_table.shape:
            check.at_least(size, 1, "the block table is empty")
        for per_token in (x.sequence_ids, x.positions):
            check.equal(per_token.shape[0], tokens, "each token needs one sequence id and one position")
        return TensorType(dtype, (tokens, heads, x.values.shape[2]))

    def reference(self, *operands: Array) -> Array:
        x = named_operands(operands)
        (tokens, heads, head_dim), (kv_heads, slots, value_dim) = x.queries.shape, x.values.shape
        _require_below(x.sequence_ids, len(x.block_table))
        _require_below(x.positions, x.block_table.shape[1] * self.page_size)
        result = np.empty((tokens, heads, value_dim))
        for token, (row, position) in enumerate(zip(x.sequence_ids.tolist(), x.positions.tolist())):
            seen = np.arange(position + 1)[-(self.window or 0) :]
            pages = _require_below(x.block_table[row, seen // self.page_size], slots // self.page_size)
            at = pages.astype(np.int64) * self.page_size + seen % self.page_size
            k, v = x.keys[:, at], x.values[:, at]
            if x.key_scales is not None and x.value_scales is not None:
                k = k * x.key_scales[:, at].repeat(SCALE_GROUP, -1)[..., :head_dim]
                v = v * x.value_scales[:, at].repeat(SCALE_GROUP, -1)[..., :value_dim]
            scores = x.queries[token].reshape(kv_heads, -1, head_dim) @ k.swapaxes(1, 2) * self.scale
            if self.soft_cap:
                scores = np.tanh(scores / self.soft_cap) * self.soft_cap
            if x.sinks is not None:
                scores = np.concatenate([scores, x.sinks.reshape(kv_heads, -1, 1)], -1)
            result[token] = (Softmax((2,)).reference(scores)[..., : len(seen)] @ v).reshape(heads, value_dim)
        return result

    def decompose(self, *operands: Value) -> Value:
        """Gather each sequence's context once, lay the contexts end to end, and mask each token to its
        own."""
        x = named_operands(operands)
        (tokens, heads, head_dim), (kv_heads, slots, _) = x.queries.shape, x.keys.shape
        graph, (sequences, pages), size = x.queries.graph, x.block_table.shape, self.page_size
        rows, offsets = arange(graph, sequences), arange(graph, pages * size)
        row = take(rows, _never_wrapped(x.sequence_ids, sequences), 0)[:, None, None]
        position = take(offsets, _never_wrapped(x.positions, pages * size), 0)[:, None, None]
        visible = (rows[:, None] == row) & (offsets <= position)
        if self.window:
            visible = visible & (offsets > position - self.window)
        used = reductions.any(visible, 0).reshape(sequences * pages, size)
        page_ids = _never_wrapped(x.block_table.reshape(sequences * pages), slots // size)
        page_ids = where(reductions.any(used, 1), page_ids, 0)

        def gathered(pool: Value) -> Value:
            taken = take(pool.reshape(kv_heads, slots // size, size, pool.shape[2]), page_ids, 1)
            return where(used[:, :, None], taken.astype(x.queries.dtype), 0)

        def context(pool: Value, scales: Value | None) -> Value:
            elements = gathered(pool)
            if scales is not None:
                groups = np.arange(evaluate(pool.shape[2], {})) // SCALE_GROUP
                elements = elements * take(gathered(scales), groups, 3)
            return elements.reshape(kv_heads, 1, used.size, pool.shape[2])

        q = x.queries.swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, tokens, head_dim)
        k, v = context(x.keys, x.key_scales), context(x.values, x.value_scales)
        y = self._masked_attention(q, k, v, visible.reshape(tokens, used.size), x.sinks)
        return y.reshape(heads, tokens, x.values.shape[2]).swapaxes(0, 1)

    def _masked_attention(self, q: Value, k: Value, v: Value, mask: Value, sinks: Value | None) -> Value:
        if sinks is None and not self.soft_cap:
            return attention(q, k, v, mask, scale=self.scale)
        scores = q @ k.swapaxes(-1, -2) * self.scale
        if self.soft_cap:
            scores = tanh(scores / self.soft_cap) * self.soft_cap
        scores = where(mask, scores, -math.inf)
        if sinks is None:
            return softmax(scores) @ v
        sink_scores = broadcast_to(sinks.reshape(*q.shape[:2], 1, 1), (*q.shape[:3], 1))
        return softmax(concatenate([sink_scores, scores], -1))[..., 1:] @ v

    def max_keys(self, pages: Size) -> Size:
        """The most keys that a token can see through a block table that is `pages` wide."""
        return minimum(pages * self.page_size, self.window) if self.window else pages * self.page_size

    def sharding(self, node: Node) -> list[Factor]:
        axes = [1, 0, 0, None, None, None, 0, 0, 0]
        return [Factor(1, axes[: len(node.inputs)], node.inputs[1].shape[0])]


def _require_below(indices: Array, size: int) -> Array:
    if (bad := indices[(indices < 0) | (indices >= size)]).size:
        raise ShoalError(index_error(int(bad[0]), size))
    return indices


def _never_wrapped(indices: Value, size: Size) -> Value:
    """Indices with the negative ones moved out of range, so that a gather does not count them from the
    end."""
    wide = indices.astype("int64")
    return where(wide < 0, wide - size, wide)
