"""Attention that never holds more than one block of scores.

Queries lie across the lanes, and everything is computed transposed: scores as keys x queries, and the result
as features x queries. So softmax needs no reduction across lanes, and keys and values are read in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from shoal.ir import DType, Size
from shoal.ir.sizes import round_up
from shoal.kernels.common import softmax
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.cpu import decode_attention
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out
from shoal.kernels.cpu.microkernel import (
    by_height,
    multiply_tile,
    pack_panel,
    row_vectors,
    runs_of,
    tile_heights,
    tile_rows,
    zeros,
)
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.expr import (
    Expr,
    Index,
    as_expr,
    first_lanes,
    larger,
    least,
    literal,
    most,
    pieces,
    select,
    shuffle,
    transposed,
)
from shoal.kernels.specs.attention import AttentionSpec

KEY_BLOCK = 256
_LEAST_TASK_PRODUCTS = 1 << 17


class AttentionSchedule(Schedule[AttentionSpec]):
    def scratch(self) -> list[tuple[DType, Size]]:
        depth, features = self.op.queries.layout.shape[2], self.op.values.layout.shape[2]
        rows = (depth, KEY_BLOCK + 1, KEY_BLOCK, round_up(features, self.target.lanes(self.op.dtype)))
        return [(self.op.dtype, count * self.target.tile_width(self.op.dtype)) for count in rows]

    def write(self, k: KernelBuilder) -> None:
        batches, queries, depth = map(k.size, self.op.queries.layout.shape)
        _, keys, features = map(k.size, self.op.values.layout.shape)
        width = k.target.tile_width(self.op.dtype)
        lone = decode_attention.suits(self.op, k.target) and queries <= decode_attention.MOST_QUERIES
        cost = keys * (depth + features + 16)
        if lone is not False:
            with k.when(lone):
                # Heads that share their keys stay together, unless that would leave threads idle.
                shared = decode_attention.sharing(self.op)
                heads = select(batches * queries >= k.threads * shared, shared, 1) if shared > 1 else 1
                with k.loop(
                    *share_out(k, batches // heads * queries, 4 * heads * cost, _LEAST_TASK_PRODUCTS)
                ) as item:
                    run, query = unravel(item, [queries])
                    decode_attention.DecodeAttention(k, self.op, run * heads, heads, query).write()
                k.finish()
        if lone is not True:
            blocks = pieces(queries, width)
            with k.loop(*share_out(k, batches * blocks, width * cost, _LEAST_TASK_PRODUCTS)) as item:
                batch, block = unravel(item, [blocks])
                _QueryBlock(k, self.op, batch, block * width).write()


class _QueryBlock:
    """Writes the work for one vector of queries."""

    def __init__(self, k: KernelBuilder, op: AttentionSpec, batch: Index, first: Index) -> None:
        self.k, self.op, self.batch, self.first = k, op, batch, first
        self.width = k.target.tile_width(op.dtype)
        self.packed_queries, self.scores, self.packed_mask, self.sums = k.scratch
        self.highest = k.variable(literal(-math.inf, op.dtype, self.width))
        self.total = k.variable(literal(0, op.dtype, self.width))

    def write(self) -> None:
        k, op = self.k, self.op
        _, keys, features = map(k.size, op.values.layout.shape)
        depth = k.size(op.queries.layout.shape[2])
        pack_panel(k, op.queries.swapped(), self.batch, (0, depth), self.first, self.packed_queries)
        with k.loop(0, features) as feature:
            k.store(self.sums, feature * self.width, literal(0, op.dtype, self.width))
        if op.diagonal is not None:
            keys = least(keys, self.first + self.width + k.size(op.diagonal))
        with k.loop(0, keys, KEY_BLOCK) as start:
            count = k.pin(least(keys - start, KEY_BLOCK))
            self._score(start, count)
            self._weigh_values(start, count, self._soften(start, count))
        self._finish()

    def _tiles(
        self,
        rows: Size | Expr,
        row: Callable[[Index], Index],
        multiply: Callable[[list[Index], list[Index]], list[Expr]],
        into: Memory,
    ) -> None:
        """For each tile of rows, store what `multiply` makes of their numbers and their addresses."""
        k = self.k
        heights = tile_heights(k.target.tile_height, rows if isinstance(rows, int) else None)
        count = rows if isinstance(rows, Expr) else k.size(rows)
        tiles = pieces(count, k.target.tile_height)
        with k.loop(0, tiles) as tile:
            first, needed = map(k.pin, tile_rows(count, most(tiles, 1), tile))
            for numbers in by_height(k, heights, first, needed):
                for number, sums in zip(numbers, multiply(numbers, [k.pin(row(n)) for n in numbers])):
                    k.store(into, number * self.width, sums)

    def _score(self, start: Index, count: Index) -> None:
        k, keys = self.k, self.op.keys

        def multiply(numbers: list[Index], addresses: list[Index]) -> list[Expr]:
            rows = [k.buffers[keys.buffer] + address for address in addresses]
            nothing = zeros(self.op.dtype, self.width, len(rows))
            return multiply_tile(k, rows, runs_of(k, keys.layout.axes[2]), self.packed_queries, nothing)

        self._tiles(
            count, lambda key: k.address(keys.layout, [self.batch, start + key, 0]), multiply, self.scores
        )

    def _soften(self, start: Index, count: Index) -> Expr:
        """Turn the scores into weights. Returns the factor that rescales what earlier blocks summed."""
        k, op, width = self.k, self.op, self.width
        if op.mask is not None and op.mask.layout.varies(1):
            pack_panel(k, op.mask.swapped(), self.batch, (start, start + count), self.first, self.packed_mask)
        before = self.highest.get()
        with k.loop(0, count) as key:
            scores = self._masked(k.load(self.scores, key * width, width) * op.scale, start, key)
            k.store(self.scores, key * width, scores)
            self.highest.set(larger(self.highest.get(), scores))
        highest = self.highest.get()
        shift = k.let(softmax.shift_for(highest))
        rescale = k.let(softmax.exp(before - shift))
        # Two keys at a time keep the processor busy while each waits for its polynomial.
        k.store(self.scores, count * width, literal(-math.inf, op.dtype, width))
        total = k.variable(literal(0, op.dtype, width))
        with k.loop(0, count, 2) as key:
            weights = softmax.exp(
                k.load(self.scores, key * width, 2 * width) - shuffle(shift, shift, range(2 * width))
            )
            first, second = (shuffle(weights, weights, range(half, half + width)) for half in (0, width))
            total.set(total.get() + (first + second))
            k.store(self.scores, key * width, softmax.guarded(op, weights))
        self.total.set(self.total.get() * rescale + total.get())
        return k.let(softmax.guarded(op, rescale))

    def _masked(self, scores: Expr, start: Index, key: Index) -> Expr:
        k, op = self.k, self.op
        if op.mask is not None:
            if op.mask.layout.varies(1):
                mask = k.load(self.packed_mask, key * self.width, self.width)
            else:
                mask = k.read(op.mask, Point((self.batch, 0, start + key)))
            scores = softmax.masked(op, scores, mask)
        if op.diagonal is not None:
            too_early = least(most(start + key - self.first - k.size(op.diagonal), 0), self.width)
            scores = select(first_lanes(too_early, self.width), -math.inf, scores)
        return scores

    def _weigh_values(self, start: Index, count: Index, rescale: Expr) -> None:
        k, values = self.k, self.op.values
        depth = [(count, k.offset(values.layout.axes[1], 1))]

        def multiply(numbers: list[Index], addresses: list[Index]) -> list[Expr]:
            earlier = [k.load(self.sums, number * self.width, self.width) * rescale for number in numbers]
            rows = [k.buffers[values.buffer] + address for address in addresses]
            return multiply_tile(k, rows, depth, self.scores, earlier)

        features = values.layout.shape[2]
        self._tiles(features, lambda n: k.address(values.layout, [self.batch, start, n]), multiply, self.sums)

    def _finish(self) -> None:
        """Normalise the sums, turn them back into rows, and pass those through the fused steps."""
        k, op, width = self.k, self.op, self.width
        lanes, features = k.target.lanes(op.dtype), op.values.layout.shape[2]
        factors, rows = k.local_array(op.dtype, width), k.local_array(op.dtype, width * lanes)
        k.store(factors, 0, softmax.normaliser(op, k, self.total.get()))
        count = least(as_expr(k.size(op.queries.layout.shape[1])) - self.first, width)
        with k.loop(0, k.size(features), lanes) as feature:
            with k.loop(0, width, lanes) as group:
                scale = k.load(factors, group, lanes)
                square = [
                    k.load(self.sums, (feature + i) * width + group, lanes) * scale for i in range(lanes)
                ]
                for query, values in enumerate(transposed(square)):
                    k.store(rows, (group + query) * lanes, values)
            for mask in row_vectors(k, features, feature, lanes):
                with k.loop(0, count) as row:
                    point = Point((self.batch, self.first + row, feature), 2, lanes, mask)
                    epilogue(k, op.body, point, k.load(rows, row * lanes, lanes))
