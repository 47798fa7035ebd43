"""Attention over a paged KV cache on the CPU, for prefill chunks and decodes in one launch.

Both GEMMs take queries as their rows and read pages in place as their panels, converting them as they load.
So SIMD lanes run over keys for the scores, which needs each key page transposed, and over head_dim for the
output. A prefill and a decode differ only in the shape of the register tile.

Every block of `KEY_BLOCK` positions gets a softmax of its own, and the blocks are merged in order. A hidden
key adds an exact zero. A row therefore has the same bits whatever its neighbours, wherever its prompt was cut
into chunks, and whether or not threads shared its blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.ir import DType, Size
from shoal.kernels.common import softmax
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.cpu import microkernel
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import task_range, vector_loop
from shoal.kernels.cpu.microkernel import multiply_tile
from shoal.kernels.lang import maths
from shoal.kernels.lang.builder import Memory, address_of, memory_at
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import (
    INDEX,
    Expr,
    Index,
    as_expr,
    cdiv,
    concat,
    fma,
    imax,
    imin,
    literal,
    prefix_mask,
    reduce_lanes,
    select,
    vector,
    vmax,
)
from shoal.kernels.lang.target import CACHE_LINE, Target
from shoal.kernels.specs.base import Access
from shoal.kernels.specs.paged_attention import (
    KEY_BLOCK,
    MAX_SPLIT_TOKENS,
    ROW_PADDING,
    SCALE_GROUP,
    PagedAttentionSpec,
    Pages,
    partial_pitch,
)

F32 = DType.float32
_MIN_TASK_FMAS = 1 << 17
_MIN_SPAN_ROWS = 48
"""About how many rows of queries go through a block of keys while it is in the core's cache."""
_MIN_ITEMS_PER_THREAD = 4
"""With fewer tokens times KV heads than this for each thread, threads share a token's key blocks."""
_WIDE_VECTORS = 4
"""The width of a decode's register tile, which has too few rows to hide the latency of an FMA otherwise."""
_SCORE_PITCH = KEY_BLOCK + ROW_PADDING


class _Tile(NamedTuple):
    """The shape of a register tile: its rows, and its width in floats."""

    height: int
    width: int
    prefetches: bool


def _prefill_tile(target: Target) -> _Tile:
    return _Tile(target.tile_height, target.tile_width(F32), prefetches=False)


def _decode_tile(target: Target, group: int) -> _Tile:
    """The register tile for the `group` query heads that one token has for a KV head."""
    if group <= target.tile_height_for(_WIDE_VECTORS):
        return _Tile(group, _WIDE_VECTORS * target.lanes(), prefetches=True)
    height = math.ceil(group / math.ceil(group / target.tile_height))
    return _Tile(height, target.tile_width(F32), prefetches=True)


def _span_tokens(target: Target, group: int) -> int:
    """The most tokens in a span. Their rows fill a whole number of prefill tiles."""
    step = target.tile_height // math.gcd(target.tile_height, group)
    return step * math.ceil(_MIN_SPAN_ROWS / (step * group))


class PagedAttentionSchedule(Schedule[PagedAttentionSpec]):
    """Divides the work into spans: a few consecutive tokens of one sequence, with one KV head.

    Only the data tells where sequences begin, so there is an item for every token, and the item of a span's
    first token does the whole span. In a small step, there is instead an item for each key block of a token.
    """

    def scratch(self) -> list[tuple[DType, Size]]:
        op, height = self.op, self.target.tile_height
        rows, pitch = (
            _span_tokens(self.target, op.group) * op.group + height,
            partial_pitch(op.values.head_dim),
        )
        return [
            (F32, n) for n in (rows * op.keys.head_dim, height * _SCORE_PITCH, rows * pitch, rows * pitch)
        ]

    def write(self, k: KernelBuilder) -> None:
        op, limit = self.op, _span_tokens(k.target, self.op.group)
        assert op.split
        tokens, kv_heads = as_expr(k.size(op.queries.shape[0])), k.size(op.keys.elements.shape[0])
        few_items = (tokens <= MAX_SPLIT_TOKENS) & (tokens * kv_heads < k.threads * _MIN_ITEMS_PER_THREAD)
        splits = k.let(vmax(select(few_items & (k.threads > 1), k.size(op.split.partials.shape[1]), 1), 1))
        cost = k.size(op.max_keys) * (op.keys.head_dim + op.values.head_dim) * (op.group + 4) // splits
        with k.loop(*task_range(k, kv_heads * tokens * splits, cost, _MIN_TASK_FMAS)) as item:
            kv_head, token, part = map(k.pin, unravel(item, [tokens, splits]))

            def continues(token: Index) -> Expr:
                """Whether a token belongs to the same span as the one before it."""
                pairs = [
                    [_read_index(k, x, imax(token - back, 0)) for back in (0, 1)]
                    for x in (op.sequence_ids, op.positions)
                ]
                follows = pairs[0][0].eq(pairs[0][1]) & pairs[1][0].eq(pairs[1][1] + 1)
                return follows & as_expr(token % limit).ne(0) & splits.eq(1)

            with k.when(~continues(token)):
                end = k.variable(token + 1)
                with k.loop(token + 1, tokens) as following:
                    with k.when(~continues(following)):
                        k.break_()
                    end.set(following + 1)
                _Span(k, op, kv_head, token, end.get() - token).emit(splits > 1, part)


def _read_index(k: KernelBuilder, access: Access, *indices: Index) -> Expr:
    return k.read(access, Point(indices)).to(INDEX)


def _require_below(k: KernelBuilder, index: Expr, size: Size) -> Expr:
    """Report a fault and leave the kernel unless an index from the user's data is in range."""
    with k.when((index < 0) | (index >= k.size(size))):
        k.report(0, index, k.size(size))
        k.ret()
    return index


class _Span:
    """Emits attention for `count` consecutive tokens of one sequence, for the heads that share one KV head.

    Row r is token `r // group` and head `r % group` of those. Each row has two results of `partial_pitch`
    floats: one for the current key block, and one for all the blocks so far.
    """

    def __init__(
        self, k: KernelBuilder, op: PagedAttentionSpec, kv_head: Index, token: Index, count: Index
    ) -> None:
        self.k, self.op, self.kv_head, self.token = k, op, kv_head, token
        self.queries, self.scores, self.block_results, self.results = k.scratch
        self.lanes, self.pitch = k.target.lanes(), partial_pitch(op.values.head_dim)
        self.max_at = self.pitch - ROW_PADDING
        """Where a row's result holds its maximum score, which its sum of weights follows."""
        self.rows = k.pin(count * op.group)
        self.sequence = _require_below(k, _read_index(k, op.sequence_ids, token), op.block_table.shape[0])
        self.position = _require_below(k, _read_index(k, op.positions, token), op.max_positions)
        self.start = k.pin(self._visible(0)[0])
        self.stop = k.pin(_require_below(k, self.position + (count - 1), op.max_positions) + 1)

    def emit(self, is_split: Expr, part: Index) -> None:
        """Emit the whole span, or if it `is_split`, its key block number `part`."""
        k, first = self.k, self.k.pin(self.start // KEY_BLOCK)
        blocks = k.pin(cdiv(self.stop, KEY_BLOCK) - first)
        is_shared, done = k.let(is_split & (blocks > 1)), k.variable(literal(True, DType.bool))
        with k.when(part < blocks):
            self._begin()
            with k.loop(part, select(is_shared, part + 1, blocks)) as block:
                self._attend_block(k.pin((first + block) * KEY_BLOCK))
                with k.when(~is_shared):
                    self._merge(self.block_results)
            with k.when(is_shared):
                done.set(self._share_block(part, blocks))
            with k.when(done.get()):
                self._store_output()

    def _visible(self, row: Index) -> tuple[Index, Index]:
        """The range of positions that a row sees. A row that only pads a tile sees what the last one does."""
        stop = self.position + imin(row, self.rows - 1) // self.op.group + 1
        return imax(stop - self.op.window, 0) if self.op.window else 0, stop

    def _token_and_head(self, row: Index) -> tuple[Index, Index]:
        return self.token + row // self.op.group, self.kv_head * self.op.group + row % self.op.group

    def _vectors(self, size: int) -> Iterator[tuple[Index, Expr | None]]:
        return vector_loop(self.k, 0, size, self.lanes)

    def _begin(self) -> None:
        """Pack the scaled queries, and start each row's result from nothing, or from its head's sink."""
        k, op = self.k, self.op
        with k.loop(0, self.rows) as row:
            token, head = map(k.pin, self._token_and_head(row))
            for dim, mask in self._vectors(op.keys.head_dim):
                query = k.read(op.queries, Point((token, head, dim), 2, self.lanes, mask)) * op.scale
                k.store(self.queries, row * op.keys.head_dim + dim, query.splat(self.lanes), mask)
            result = self.results + row * self.pitch
            with k.loop(0, self.pitch, self.lanes) as dim:
                k.store(result, dim, literal(0, F32, self.lanes))
            k.store(result, self.max_at, k.read(op.sinks, Point((head,))) if op.sinks else -math.inf)
            k.store(result, self.max_at + 1, 1 if op.sinks else 0)

    def _attend_block(self, block: Index) -> None:
        """Compute every row's result for the key block that starts at position `block`."""
        k, decode = self.k, _decode_tile(self.k.target, self.op.group)
        is_short = as_expr(self.rows) <= max(self.op.group, k.target.tile_height // 3)
        for tile, chosen in ((decode, is_short), (_prefill_tile(k.target), ~is_short)):
            with k.when(chosen), k.loop(0, self.rows, tile.height) as first:
                start = k.pin(imax(self._visible(first)[0], block))
                stop = k.pin(imin(self._visible(first + tile.height - 1)[1], block + KEY_BLOCK))
                # Scores are computed for whole tiles of keys, which are aligned within the block.
                keys = k.pin(start - start % tile.width), k.pin(cdiv(stop, tile.width) * tile.width)
                scores = [self.scores + (row * _SCORE_PITCH - block) for row in range(tile.height)]
                results = [self.block_results + (first + row) * self.pitch for row in range(tile.height)]
                self._compute_scores(tile, first, keys, scores)
                self._mask_scores(tile, first, keys, scores[0])
                self._softmax(keys, scores, results)
                self._accumulate_values(tile, (start, stop), scores, results)

    def _page(self, position: Index) -> Expr:
        """The block table's entry for a position, or for the nearest position that the span sees."""
        seen = imin(imax(position, self.start), self.stop - 1)
        return _read_index(self.k, self.op.block_table, self.sequence, seen // self.op.page_size)

    def _page_slot(self, position: Index) -> Index:
        """The first slot of the page that `_page` finds, after a bounds check."""
        return self.k.pin(
            _require_below(self.k, self._page(position), self.op.pool_pages) * self.op.page_size
        )

    def _load(self, memory: Memory, index: Index, lanes: int = 1, mask: Expr | None = None) -> Expr:
        return convert(self.k.load(memory, index, lanes, mask), memory.dtype, F32, self.k.target)

    def _prefetch(self, pages: Pages, kv_head: Index, slot: Index, first: Index, count: int) -> None:
        """Prefetch `count` elements of the page that starts at `slot`, from element `first` in memory
        order."""
        page = self.k.pointer(pages.elements, kv_head, slot, 0)
        for offset in range(0, count, CACHE_LINE // page.dtype.itemsize):
            self.k.prefetch(page, first + offset, level=2)

    def _compute_scores(
        self, tile: _Tile, first: Index, keys: tuple[Index, Index], scores: Sequence[Memory]
    ) -> None:
        """Store the scores of a tile's rows for a range of keys. A decode prefetches the same keys'
        values."""
        k, op, size, (elements, scales) = self.k, self.op, self.op.page_size, self.op.keys
        head_dim, part = op.keys.head_dim, min(tile.width, size)
        rows = [self.queries + k.pin(imin(first + n, self.rows - 1) * head_dim) for n in range(tile.height)]
        with k.loop(*keys, tile.width) as key:
            places = [(self._page_slot(key + n), (key + n) % size) for n in range(0, tile.width, part)]

            def features(source: Access, dim: Index) -> Expr:
                pages = (k.pointer(source, self.kv_head, slot, dim) + offset for slot, offset in places)
                return concat([self._load(page, 0, part) for page in pages])

            dots = list(map(k.variable, microkernel.zeros(F32, tile.width, tile.height)))
            for start, length in _segments(k, head_dim, SCALE_GROUP if scales else head_dim):
                factors = k.let(features(scales, start // SCALE_GROUP)) if scales else None

                def panel(step: Index, start: Index = start, factors: Expr | None = factors) -> Expr:
                    for slot, offset in places if tile.prefetches else ():
                        at = offset * head_dim + (start + step) * part
                        self._prefetch(op.values, self.kv_head, slot, at, part)
                    loaded = features(elements, start + step)
                    return loaded if factors is None else loaded * factors

                sums = multiply_tile(
                    k, [x + start for x in rows], [(length, 1)], panel, [x.get() for x in dots]
                )
                for dot, total in zip(dots, sums):
                    dot.set(total)
            for row, dot in zip(scores, dots):
                k.store(row, key, dot.get())

    def _mask_scores(self, tile: _Tile, first: Index, keys: tuple[Index, Index], scores: Memory) -> None:
        """Apply the soft cap to a tile's scores, and set those that a row does not see to -inf."""
        k, lanes, cap = self.k, self.lanes, self.op.soft_cap
        with k.loop(0, tile.height) as n:
            row, (start, stop) = scores + n * _SCORE_PITCH, map(k.pin, self._visible(first + n))
            if cap:
                with k.loop(*keys, lanes) as key:
                    k.store(row, key, maths.tanh(k.load(row, key, lanes) * (1 / cap)) * cap)
            if self.op.window:
                with k.loop(keys[0], imin(start, keys[1]), lanes) as key:
                    k.store(
                        row, key, select(prefix_mask(start - key, lanes), -math.inf, k.load(row, key, lanes))
                    )
            with k.loop(imax(stop - stop % lanes, keys[0]), keys[1], lanes) as key:
                k.store(row, key, select(prefix_mask(stop - key, lanes), k.load(row, key, lanes), -math.inf))

    def _softmax(
        self, keys: tuple[Index, Index], scores: Sequence[Memory], results: Sequence[Memory]
    ) -> None:
        """Turn each row of scores into unnormalised weights, and store its maximum and sum in its result."""
        k, lanes = self.k, self.lanes
        maxima = [k.variable(literal(-math.inf, F32, lanes)) for _ in scores]
        with k.loop(*keys, lanes) as key:
            for row, highest in zip(scores, maxima):
                highest.set(vmax(highest.get(), k.load(row, key, lanes)))
        shifts, sums = [], [k.accumulator(F32, lanes) for _ in scores]
        for result, highest in zip(results, maxima):
            k.store(result, self.max_at, row_max := reduce_lanes(highest.get(), vmax))
            shifts.append(k.let(softmax.safe_max(row_max)))
        with k.loop(*keys, lanes) as key:
            for row, shift, total in zip(scores, shifts, sums):
                k.store(row, key, weights := softmax.exp(k.load(row, key, lanes) - shift))
                total.set(total.get() + weights)
        for result, total in zip(results, sums):
            k.store(result, self.max_at + 1, reduce_lanes(total.get()))

    def _accumulate_values(
        self, tile: _Tile, keys: tuple[Index, Index], weights: Sequence[Memory], results: Sequence[Memory]
    ) -> None:
        """Store the weighted sums of a range of values. A decode prefetches the keys that it will need next:
        those of the next block, or after its last block, those of the next KV head."""
        k, op, size, (start, stop) = self.k, self.op, self.op.page_size, keys
        is_last = as_expr(stop) >= self.stop
        next_head = k.pin(self.kv_head + is_last.to(INDEX))
        ahead = k.pin(select(is_last, self.start - start, KEY_BLOCK))
        for dim, width, mask in _column_tiles(k, op.values.head_dim, tile.width):
            sums = list(map(k.variable, microkernel.zeros(F32, width, tile.height)))
            with k.loop(start - start % size, select(as_expr(start) < stop, stop, 0), size) as page:
                first = k.pin(imax(page, start))
                slot, next_slot = (
                    k.pin(self._page_slot(page) + (first - page)),
                    self._page(page + ahead) * size,
                )

                origin = Point((slot, dim), 1, width, mask)
                panel = functools.partial(
                    self._value_row, origin, (next_head, next_slot) if tile.prefetches else None
                )
                k_axis = [(k.pin(imin(page + size, stop) - first), 1)]
                totals = multiply_tile(
                    k, [x + first for x in weights], k_axis, panel, [x.get() for x in sums]
                )
                for acc, total in zip(sums, totals):
                    acc.set(total)
            for result, acc in zip(results, sums):
                k.store(result, dim, acc.get())

    def _value_row(self, origin: Point, next_keys: tuple[Index, Index] | None, step: Index) -> Expr:
        """Load some features of the value `step` slots after `origin`, a point in [slots, head_dim].
        As much is prefetched from the key page whose KV head and first slot are `next_keys`."""
        (first, dim), _, width, mask = origin
        k, (elements, scales), part, slot = self.k, self.op.values, min(width, SCALE_GROUP), first + step
        if next_keys:
            self._prefetch(self.op.keys, *next_keys, dim * self.op.page_size + step * width, width)
        loaded = self._load(k.pointer(elements, self.kv_head, slot, 0), dim, width, mask)
        if scales is None:
            return loaded
        groups = (
            k.pointer(scales, self.kv_head, slot, (dim + n) // SCALE_GROUP) for n in range(0, width, part)
        )
        return loaded * concat([self._load(group, 0).splat(part) for group in groups])

    def _merge(self, block_results: Memory) -> None:
        """Fold one key block's results into the running results, as an online softmax does."""
        k, at, lanes = self.k, self.max_at, self.lanes
        with k.loop(0, self.rows) as row:
            old, new = self.results + row * self.pitch, block_results + row * self.pitch
            maxima = vector([k.load(old, at), k.load(new, at)])
            k.store(old, at, highest := reduce_lanes(maxima, vmax))
            factors = k.let(select(maxima.eq(highest), 1, softmax.exp(maxima - highest)))

            def merge(index: Index, lanes: int) -> None:
                kept = k.load(old, index, lanes) * factors.lane(0)
                k.store(old, index, fma(k.load(new, index, lanes), factors.lane(1), kept))

            merge(at + 1, 1)
            with k.loop(0, self.op.values.head_dim, lanes) as dim:
                merge(dim, lanes)

    def _share_block(self, part: Index, blocks: Index) -> Expr:
        """Publish one key block's results. The last thread to do so merges them all, and gets true."""
        k, split = self.k, self.op.split
        assert split

        def partials(block: Index) -> Memory:
            # Going through an address hides the pointer's `noalias`, so LLVM keeps it ordered with the
            # atomic.
            pointer = k.pointer(split.partials, self.token, block, self.kv_head * self.op.group, 0)
            return memory_at(address_of(pointer), F32)

        with k.loop(0, self.rows * self.pitch, self.lanes) as index:
            k.store(partials(part), index, k.load(self.block_results, index, self.lanes))
        arrivals = k.pointer(split.arrivals, self.token, self.kv_head)
        is_last = k.let(k.atomic("add", arrivals, 0, 1).eq(blocks - 1))
        with k.when(is_last):
            k.atomic("exchange", arrivals, 0, 0)
            with k.loop(0, blocks) as block:
                self._merge(partials(block))
        return is_last

    def _store_output(self) -> None:
        k = self.k
        with k.loop(0, self.rows) as row:
            result, (token, head) = self.results + row * self.pitch, map(k.pin, self._token_and_head(row))
            factor = k.let(1 / k.load(result, self.max_at + 1))
            for dim, mask in self._vectors(self.op.values.head_dim):
                point = Point((token, head, dim), 2, self.lanes, mask)
                epilogue(k, self.op.body, point, k.load(result, dim, self.lanes) * factor)


def _segments(k: KernelBuilder, size: int, length: int) -> Iterator[tuple[Index, int]]:
    """Emit a loop over `size` elements, `length` at a time, and yield each segment's start and length."""
    with k.loop(0, size - size % length, length) as start:
        yield start, length
    if rest := size % length:
        yield size - rest, rest


def _column_tiles(k: KernelBuilder, size: int, width: int) -> Iterator[tuple[Index, int, Expr | None]]:
    """Emit loops that cover `size` columns with tiles of `width`, then with ever narrower ones. Yields
    each tile's first column, its width, and the lane mask that a last partial vector needs."""
    done, lanes = 0, k.target.lanes()
    while width >= lanes:
        if (end := size - size % width) > done:
            with k.loop(done, end, width) as column:
                yield column, width, None
        done, width = end, width // 2
    if done < size:
        yield done, lanes, prefix_mask(size - done, lanes)
