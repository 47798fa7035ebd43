"""Attention with an online softmax: in tiles for many queries, and a workgroup to a query for a few.

Where a few queries meet many keys, several workgroups share the keys, and a second kernel merges their sums.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from shoal.ir import Size
from shoal.ir.sizes import ceil_divide, evaluate
from shoal.kernels.common import softmax
from shoal.kernels.common.builder import Point, power_of_two_from, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder, lanes_for
from shoal.kernels.gpu.tiles import LANES, SIDE, SQUARE, Strip, Sums, Tile
from shoal.kernels.lang.builder import Variable
from shoal.kernels.lang.expr import Expr, Index, fma, fold_lanes, larger, least, literal, select, vector
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.attention import AttentionSpec
from shoal.kernels.specs.template import Access

MAX_HEAD_DIM = THREADS
"""The values' features stay in registers, so they must be few, and known."""


@dataclass(frozen=True)
class TiledAttention(Kernel):
    """A tile of queries meets a tile of keys at a time. A row of the threads' square shares four queries."""

    op: AttentionSpec

    name = "attention"

    @property
    def groups(self) -> Size:
        batch, queries, _ = self.op.queries.layout.shape
        return batch * ceil_divide(queries, SQUARE)

    def write(self, k: WorkgroupBuilder) -> None:
        op, tile = self.op, Tile(k, self.op.dtype, SQUARE)
        queries, features = op.queries.layout.shape[1], evaluate(op.values.layout.shape[2], {})
        batch, band = map(k.pin, unravel(k.group, [k.size(ceil_divide(queries, SQUARE))]))
        top, state = band * SQUARE, _Softmax(k, op, batch, LANES)
        sums = {first: tile.zeros() for first in range(0, features, SQUARE)}
        with k.loop(0, softmax.visible_keys(k, op, top + (SQUARE - 1)), SQUARE) as start:
            products = tile.product(Strip(op.queries, batch, top), Strip(op.keys, batch, start))
            # Each vector has the thread's four queries, against one of its keys.
            dots = [cell.get() for (cell,) in products]
            rows = [k.pin(least(top + tile.row + n, k.size(queries) - 1)) for n in range(LANES)]
            scores = [
                vector([state.score(x.lane(n), row, start + tile.column + n) for x, row in zip(dots, rows)])
                for n in range(LANES)
            ]
            weights, rescale = state.weigh(scores, SIDE)
            for part in sums.values():
                _scale(part, rescale)
            self._add_values(tile, batch, start, weights, sums)
        factors = softmax.normaliser(op, k, state.total_across(SIDE))
        for first, part in sums.items():
            _scale(part, factors)
            corner = Point((batch, top, first), 2, lanes_for(features))
            tile.finish(part, op.body, corner, k.size(queries), features)

    def _add_values(
        self, tile: Tile, batch: Index, start: Index, weights: list[Expr], sums: dict[int, Sums]
    ) -> None:
        """Each slab has one key from every thread, so that all of them share the work of storing it."""
        k = tile.k
        with k.loop(0, LANES) as turn:
            assert isinstance(turn, Expr)
            chosen = weights[0]
            for number in range(1, LANES):
                chosen = select(turn.eq(number), weights[number], chosen)
            for first, part in sums.items():
                put = tile.fetch(
                    Strip(self.op.values.swapped(), batch, first), start + turn, tile.right, LANES
                )
                k.barrier()
                if first == 0:
                    k.store(tile.left, tile.column // LANES * tile.pitch + tile.row, chosen)
                put()
                k.barrier()
                tile.multiply(part)


class SplitKV(NamedTuple):
    """What each of a query's workgroups finds in its share of the keys. The first axis counts the queries."""

    sums: Access
    """[queries, shares, features]: the weighted values, not yet normalised."""
    statistics: Access
    """[queries, shares, 2]: the highest score, and the total of the weights."""

    @classmethod
    def of(cls, op: AttentionSpec, count: int) -> SplitKV:
        """In the two buffers that follow the template's own."""
        batch, queries, _ = op.queries.layout.shape
        widths = enumerate((op.values.layout.shape[2], 2), len(op.buffers))
        return cls(*(Access(buffer, Layout.dense((batch * queries, count, n))) for buffer, n in widths))

    @property
    def per_query(self) -> int:
        return evaluate(self.sums.layout.shape[1], {})


@dataclass(frozen=True)
class QueryAttention(Kernel):
    """Each thread scores a key of a block. Then each takes some features of some of its values."""

    op: AttentionSpec
    shares: SplitKV | None = None
    """With these, a query's workgroups take its blocks in turn, so their number does not follow the keys'."""

    name = "query_attention"

    @property
    def _per_query(self) -> int:
        return self.shares.per_query if self.shares else 1

    @property
    def groups(self) -> Size:
        batch, queries, _ = self.op.queries.layout.shape
        return batch * queries * self._per_query

    def write(self, k: WorkgroupBuilder) -> None:
        op, features = self.op, evaluate(self.op.values.layout.shape[2], {})
        row, share = map(k.pin, unravel(k.group, [self._per_query]))
        batch, query = map(k.pin, unravel(row, [k.size(op.queries.layout.shape[1])]))
        state, lanes = _Softmax(k, op, batch, 1), lanes_for(features)
        team = THREADS // power_of_two_from(features // lanes)
        number, member, stride = k.teams(team, neighbours=False)
        piece, valid = k.within(number, features // lanes)
        shared, sums = k.shared_array(op.dtype, THREADS), k.variable(literal(0, op.dtype, lanes))
        keys = k.pin(softmax.visible_keys(k, op, query))
        with k.loop(share * THREADS, keys, self._per_query * THREADS) as start:
            dot = self._dot(k, batch, query, start + k.thread, keys)
            (weight,), rescale = state.weigh([state.score(dot, query, start + k.thread)], THREADS)
            k.barrier()
            k.store(shared, k.thread, weight)
            k.barrier()
            sums.set(sums.get() * rescale)
            with k.loop(member, least(keys - start, THREADS), team) as key:
                values = k.read(op.values, Point((batch, start + key, piece * lanes), 2, lanes))
                sums.set(fma(k.load(shared, key), values, sums.get()))
        result, total = k.across(sums.get(), operator.add, team, stride), state.total_across(THREADS)
        with k.when(valid & member.eq(0)):
            if self.shares:
                k.write(self.shares.sums, Point((row, share, piece * lanes), 2, lanes), result)
            else:
                point = Point((batch, query, piece * lanes), 2, lanes)
                epilogue(k, op.body, point, result * softmax.normaliser(op, k, total))
        if self.shares:
            with k.when(k.thread.eq(0)):
                statistics = vector([state.highest.get(), total])
                k.write(self.shares.statistics, Point((row, share, 0), 2, 2), statistics)

    def _dot(self, k: WorkgroupBuilder, batch: Index, query: Index, key: Expr, keys: Index) -> Expr:
        op, depth = self.op, self.op.keys.layout.shape[2]
        lanes = lanes_for(depth)
        sums = k.variable(literal(0, op.dtype, lanes))
        with k.when(key < keys), k.loop(0, k.size(depth), lanes) as level:
            q = k.read(op.queries, Point((batch, query, level), 2, lanes))
            sums.set(fma(q, k.read(op.keys, Point((batch, key, level), 2, lanes)), sums.get()))
        return fold_lanes(sums.get())


@dataclass(frozen=True)
class MergeSplitKV(Kernel):
    """A thread to a few features of a query. It weighs each share as if that were one key."""

    op: AttentionSpec
    shares: SplitKV

    name = "merge_attention"

    @property
    def _items(self) -> Size:
        rows, _, features = self.shares.sums.layout.shape
        return rows * (features // lanes_for(features))

    @property
    def groups(self) -> Size:
        return ceil_divide(self._items, THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        op, features = self.op, evaluate(self.op.values.layout.shape[2], {})
        item, lanes = k.group * THREADS + k.thread, lanes_for(features)
        with k.when(item < k.size(self._items)):
            row, piece = map(k.pin, unravel(item, [features // lanes]))
            batch, query = unravel(row, [k.size(op.queries.layout.shape[1])])
            state, sums = _Softmax(k, op, batch, 1), k.variable(literal(0, op.dtype, lanes))
            with k.loop(0, self.shares.per_query) as share:
                statistics = k.let(k.read(self.shares.statistics, Point((row, share, 0), 2, 2)))
                (weight,), rescale = state.weigh([statistics.lane(0)], 1, counting=statistics.lane(1))
                found = k.read(self.shares.sums, Point((row, share, piece * lanes), 2, lanes))
                sums.set(fma(weight, found, sums.get() * rescale))
            point = Point((batch, query, piece * lanes), 2, lanes)
            epilogue(k, op.body, point, sums.get() * softmax.normaliser(op, k, state.total.get()))


class _Softmax:
    """The running maximum and total of a thread's queries, one to a lane."""

    def __init__(self, k: WorkgroupBuilder, op: AttentionSpec, batch: Index, lanes: int) -> None:
        self.k, self.op, self.batch = k, op, batch
        self.keys = k.size(op.keys.layout.shape[1])
        self.highest: Variable = k.variable(literal(-math.inf, op.dtype, lanes))
        self.total = k.variable(literal(0, op.dtype, lanes))

    def score(self, dot: Expr, query: Index, key: Expr) -> Expr:
        score, mask = dot * self.op.scale, self.op.mask
        if mask is not None:
            score = softmax.masked(
                self.op, score, self.k.read(mask, Point((self.batch, query, least(key, self.keys - 1))))
            )
        return select(key < softmax.visible_keys(self.k, self.op, query), score, -math.inf)

    def weigh(self, scores: list[Expr], team: int, counting: Expr | None = None) -> tuple[list[Expr], Expr]:
        """A block's weights, and the factor that rescales what earlier blocks summed.

        In the total, each weight counts once, or `counting` times.
        """
        k, before = self.k, self.highest.get()
        own = before
        for score in scores:
            own = larger(own, k.let(score))
        self.highest.set(highest := k.across(own, larger, team))
        shift = k.let(softmax.shift_for(highest))
        rescale, *weights = (k.let(softmax.exp(x - shift)) for x in (before, *scores))
        counted = weights if counting is None else [x * counting for x in weights]
        self.total.set(sum(counted, self.total.get() * rescale))
        return [k.let(softmax.guarded(self.op, x)) for x in weights], k.let(softmax.guarded(self.op, rescale))

    def total_across(self, team: int) -> Expr:
        return self.k.across(self.total.get(), operator.add, team)


def _scale(sums: Sums, factors: Expr) -> None:
    for row, (cell,) in enumerate(sums):
        cell.set(cell.get() * factors.lane(row))
