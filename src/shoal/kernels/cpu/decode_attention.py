"""Attention for one query at a time, as in decoding, where queries would leave the lanes empty.

Features lie across the lanes instead. A vector of keys is scored together, and their sums transposed into one
vector of scores, so that the softmax has full lanes too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from shoal.ir import DType
from shoal.ir.sizes import evaluate
from shoal.kernels.common import softmax
from shoal.kernels.common.builder import Point
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.cpu.builder import KernelBuilder
from shoal.kernels.lang.expr import (
    Expr,
    Index,
    first_lanes,
    fma,
    fold_lanes,
    lane_numbers,
    lane_sums,
    larger,
    least,
    literal,
    select,
)
from shoal.kernels.lang.layout import SubAxis
from shoal.kernels.lang.target import CACHE_LINE, Target
from shoal.kernels.specs.attention import AttentionSpec
from shoal.kernels.specs.template import Access

MOST_QUERIES = 3
KEY_BLOCK = 64
_MOST_FEATURES = 512
_MOST_SUMS = 8
_MOST_SHARING = 16
F32 = DType.float32


def suits(op: AttentionSpec, target: Target) -> bool:
    lanes = target.lanes()
    sizes = [access.layout.shape[2] for access in (op.keys, op.values)]
    whole = all(isinstance(size, int) and size % lanes == 0 and size <= _MOST_FEATURES for size in sizes)
    rows = all(x.layout.varies(2) and x.layout.is_contiguous(2, lanes) for x in (op.keys, op.values))
    return op.dtype is F32 and whole and rows


def sharing(op: AttentionSpec) -> int:
    """How many consecutive heads have the same keys and values."""
    last = {access.layout.axes[0][-1:] for access in (op.keys, op.values)}
    match list(last):
        case [(SubAxis(int(heads), 0),)] if heads <= _MOST_SHARING:
            return heads
    return 1


class DecodeAttention:
    """Writes the work for one query in a run of heads. They take each block of keys in turn while it is in
    cache, and fetch the next block between them."""

    def __init__(
        self, k: KernelBuilder, op: AttentionSpec, first_head: Index, heads: Index, query: Index
    ) -> None:
        self.k, self.op, self.first_head, self.heads, self.query = k, op, first_head, heads, query
        self.lanes, most = k.target.lanes(), sharing(op)
        self.depth, self.features = (evaluate(x.layout.shape[2], {}) for x in (op.keys, op.values))
        self.weights, self.all_sums = k.local_array(F32, KEY_BLOCK), k.local_array(F32, most * self.features)
        self.highests, self.totals = k.local_array(F32, most), k.local_array(F32, most)

    def write(self) -> None:
        k, op, lanes = self.k, self.op, self.lanes
        keys = softmax.visible_keys(k, op, self.query)
        with self._each_head():
            k.store(self.highests, self.head, -math.inf)
            k.store(self.totals, self.head, 0)
            with k.loop(0, self.features, lanes) as feature:
                k.store(self.sums, feature, literal(0, F32, lanes))
        with k.loop(0, keys, KEY_BLOCK) as start, self._each_head():
            count = k.pin(least(keys - start, KEY_BLOCK))
            self._weigh_values(start, count, self._soften(count, self._score(start, count)))
        with self._each_head():
            factor = k.let(softmax.normaliser(op, k, k.load(self.totals, self.head)))
            with k.loop(0, self.features, lanes) as feature:
                point = Point((self.batch, self.query, feature), 2, lanes)
                epilogue(k, op.body, point, k.load(self.sums, feature, lanes) * factor)

    @contextlib.contextmanager
    def _each_head(self) -> Iterator[None]:
        with self.k.loop(0, self.heads) as self.head:
            self.batch = self.first_head + self.head
            self.sums = self.all_sums + self.head * self.features
            yield

    def _score(self, start: Index, count: Index) -> Expr:
        """Store a block's scores, and return the highest."""
        k, op, lanes = self.k, self.op, self.lanes
        highest = k.variable(literal(-math.inf, F32, lanes))
        with k.loop(0, count, lanes) as first:
            keys = [k.pin(start + least(first + lane, count - 1)) for lane in range(lanes)]
            dots = [literal(0, F32, lanes)] * lanes
            for feature in range(0, self.depth, lanes):
                q = k.read(op.queries, Point((self.batch, self.query, feature), 2, lanes))
                rows = (k.read(op.keys, Point((self.batch, key, feature), 2, lanes)) for key in keys)
                dots = [k.let(fma(q, row, dot)) for row, dot in zip(rows, dots)]
            self._fetch(op.keys, start, first, lanes)
            present = first_lanes(least(count - first, lanes), lanes)
            scores = lane_sums(dots) * op.scale
            if op.mask is not None:
                places = k.address(
                    op.mask.layout, [self.batch, self.query, lane_numbers(lanes) + (start + first)]
                )
                scores = softmax.masked(
                    op, scores, k.load(k.buffers[op.mask.buffer], places, mask=_if_vector(places, present))
                )
            scores = select(present, scores, -math.inf)
            k.store(self.weights, first, scores)
            highest.set(larger(highest.get(), scores))
        return fold_lanes(highest.get(), larger)

    def _soften(self, count: Index, block_highest: Expr) -> Expr:
        """Turn the scores into weights. Returns the factor that rescales what earlier blocks summed."""
        k, before = self.k, self.k.load(self.highests, self.head)
        k.store(self.highests, self.head, highest := larger(before, block_highest))
        shift = k.let(softmax.shift_for(highest))
        total = k.variable(literal(0, F32, self.lanes))
        with k.loop(0, count, self.lanes) as first:
            weights = softmax.exp(k.load(self.weights, first, self.lanes) - shift)
            total.set(total.get() + weights)
            k.store(self.weights, first, softmax.guarded(self.op, weights))
        rescale = softmax.exp(before - shift)
        k.store(self.totals, self.head, k.load(self.totals, self.head) * rescale + fold_lanes(total.get()))
        return k.let(softmax.guarded(self.op, rescale))

    def _weigh_values(self, start: Index, count: Index, rescale: Expr) -> None:
        k, lanes = self.k, self.lanes
        for first in range(0, self.features, _MOST_SUMS * lanes):
            features = range(first, min(first + _MOST_SUMS * lanes, self.features), lanes)
            cells = [k.variable(k.load(self.sums, feature, lanes) * rescale) for feature in features]
            with k.loop(0, count) as key:
                weight = k.load(self.weights, key)
                if first == 0:
                    self._fetch(self.op.values, start, key, 1)
                for feature, cell in zip(features, cells):
                    row = k.read(self.op.values, Point((self.batch, start + key, feature), 2, lanes))
                    cell.set(fma(weight, row, cell.get()))
            for feature, cell in zip(features, cells):
                k.store(self.sums, feature, cell.get())

    def _fetch(self, source: Access, start: Index, row: Index, rows: int) -> None:
        """While using some rows of this block, fetch this head's share of as many of the next."""
        k, size, shares = self.k, evaluate(source.layout.shape[2], {}), sharing(self.op)
        block = k.buffers[source.buffer] + k.address(source.layout, [self.batch, start + KEY_BLOCK, 0])
        first = (self.head * KEY_BLOCK + row) * size // shares
        for offset in range(0, math.ceil(rows * size / shares), CACHE_LINE // F32.itemsize):
            k.prefetch(block, first + offset, level=2)


def _if_vector(places: Index, mask: Expr) -> Expr | None:
    return mask if isinstance(places, Expr) and places.lanes > 1 else None
