"""Matrix products: in tiles for many rows, and with a team of threads to each result for a few."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, evaluate
from shoal.kernels.common.builder import Point, power_of_two_from, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.common.quantized_blocks import StoredGroup
from shoal.kernels.gpu.builder import TARGET, THREADS, WIDEST, Kernel, WorkgroupBuilder, lanes_for
from shoal.kernels.gpu.tiles import Strip, Tile
from shoal.kernels.lang.builder import Memory
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, Index, fma, fold_lanes, least, literal
from shoal.kernels.lang.layout import Layout, axis_of
from shoal.kernels.specs.matmul import MatmulSpec, QuantizedMatmulSpec
from shoal.kernels.specs.template import Access

F32, I32 = DType.float32, DType.int32
BLOCK_PANEL = TARGET.tile_width(F32)
"""How many columns of quantised weights are interleaved."""


def right_matrix(product: MatmulSpec) -> Access:
    """The right operand as [batch, depth, columns], whether or not it is in panels."""
    if not product.packed:
        return product.right
    (batch, panels, depth, width), offset = product.right.layout
    return Access(product.right.buffer, Layout((batch, depth, axis_of([*panels, *width])), offset))


@dataclass(frozen=True)
class Gemm(Kernel):
    product: MatmulSpec
    width: int

    name = "matmul"

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        batch, rows, _ = self.product.left.layout.shape
        return batch, ceil_divide(rows, self.width), ceil_divide(self.product.columns, self.width)

    @property
    def groups(self) -> Size:
        return self.grid[0] * self.grid[1] * self.grid[2]

    def write(self, k: WorkgroupBuilder) -> None:
        product, tile = self.product, Tile(k, self.product.dtype, self.width)
        batch, down, along = map(k.pin, unravel(k.group, [k.size(size) for size in self.grid[1:]]))
        top, side = down * self.width, along * self.width
        right = right_matrix(product).swapped()
        sums = tile.product(Strip(product.left, batch, top), Strip(right, batch, side))
        corner = Point((batch, top, side), 2, lanes_for(product.columns))
        tile.finish(sums, product.body, corner, k.size(product.left.layout.shape[1]), k.size(product.columns))


@dataclass(frozen=True)
class Gemv(Kernel):
    """Its speed is that of reading the right operand, so neighbouring threads read neighbours in it."""

    product: MatmulSpec
    team: int

    name = "matvec"

    @property
    def along_depth(self) -> bool:
        return right_matrix(self.product).layout.is_contiguous(1, 1)

    @property
    def lanes(self) -> int:
        if not self.along_depth:
            return lanes_for(self.product.columns)
        widest = min(WIDEST // self.buffers[self.product.right.buffer].itemsize, 8)
        return lanes_for(self.product.left.layout.shape[2], widest)

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        batch, rows, _ = self.product.left.layout.shape
        return batch, rows, self.product.columns // (1 if self.along_depth else self.lanes)

    @property
    def groups(self) -> Size:
        return ceil_divide(self.grid[0] * self.grid[1] * self.grid[2], THREADS // self.team)

    def write(self, k: WorkgroupBuilder) -> None:
        product, right, teams = self.product, right_matrix(self.product), THREADS // self.team
        reach, width = (self.lanes, 1) if self.along_depth else (1, self.lanes)
        number, member, stride = k.teams(self.team, neighbours=self.along_depth)
        item, valid = k.within(k.group * teams + number, k.size(self.grid[0] * self.grid[1] * self.grid[2]))
        batch, row, column = map(k.pin, unravel(item, [k.size(size) for size in self.grid[1:]]))
        sums = k.variable(literal(0, product.dtype, self.lanes))
        with k.shared_loop(member * reach, product.left.layout.shape[2], self.team * reach) as level:
            x = k.read(product.left, Point((batch, row, level), 2, reach))
            w = k.read(right, Point((batch, level, column * width), 1 if self.along_depth else 2, self.lanes))
            sums.set(fma(x, convert(w, self.buffers[right.buffer], product.dtype, k.target), sums.get()))
        own = fold_lanes(sums.get()) if self.along_depth else sums.get()
        total = k.across(own, operator.add, self.team, stride)
        with k.when(valid & member.eq(0)):
            epilogue(k, product.body, Point((batch, row, column * width), 2, width), total)


@dataclass(frozen=True)
class QuantizedGemv(Kernel):
    """Quantised weights. A team shares the blocks of four columns of a panel, for `height` rows."""

    product: QuantizedMatmulSpec
    height: int

    name = "quantised_matmul"

    @property
    def blocks(self) -> int:
        return evaluate(self.product.left.layout.shape[2], {}) // self.product.block.size

    @property
    def team(self) -> int:
        return min(power_of_two_from(self.blocks), 64 if self.height == 1 else 4)

    @property
    def panels(self) -> Size:
        return ceil_divide(self.product.columns, BLOCK_PANEL)

    @property
    def items(self) -> Size:
        return ceil_divide(self.product.left.layout.shape[1], self.height) * self.panels

    @property
    def groups(self) -> Size:
        return ceil_divide(self.items, THREADS // (self.team * TARGET.tile_vectors))

    def write(self, k: WorkgroupBuilder) -> None:
        product, lanes, vectors = self.product, TARGET.lanes(), TARGET.tile_vectors
        first, member = k.thread % vectors * lanes, k.thread // vectors % self.team
        per_panel, count = self.team * vectors, k.size(product.left.layout.shape[1])
        item, valid = k.within(k.group * (THREADS // per_panel) + k.thread // per_panel, k.size(self.items))
        band, panel = map(k.pin, unravel(item, [k.size(self.panels)]))
        sums = k.local_array(F32, self.height * lanes)
        with k.loop(0, self.height) as row:
            k.store(sums, row * lanes, literal(0, F32, lanes))
        stored = k.buffers[product.right.buffer] + k.pin(k.address(product.right.layout, [0, panel]))
        with k.loop(member, self.blocks, self.team) as number:
            block = stored + number * (product.block.nbytes * BLOCK_PANEL)
            self._add_block(k, block, number, first, band * self.height, sums)
        with k.loop(0, self.height) as row:
            own = k.load(sums, row * lanes, lanes)
            k.store(sums, row * lanes, k.across(own, operator.add, self.team, vectors))
        width = lanes_for(product.columns)
        with k.when(valid & member.eq(0)), k.loop(0, self.height) as i, k.loop(0, lanes, width) as j:
            place = (0, band * self.height + i, panel * BLOCK_PANEL + first + j)
            with k.when((place[2] < k.size(product.columns)) & (place[1] < count)):
                epilogue(k, product.body, Point(place, 2, width), k.load(sums, i * lanes + j, width))

    def _add_block(
        self,
        k: WorkgroupBuilder,
        stored: Memory,
        number: Index,
        first: Index,
        top: Index,
        sums: Memory,
    ) -> None:
        product, block = self.product, self.product.block
        groups, last = block.size // block.group, k.size(product.left.layout.shape[1]) - 1
        for within in range(groups):
            part, group = StoredGroup(k, block, stored, within, first), number * groups + within
            weights = [k.let(part.quants(word)) for word in range(block.group // 4)]
            factor, offset = map(k.let, part.factors())
            with k.loop(0, self.height) as down:
                row = k.pin(least(top + down, last))
                start = k.address(product.left.layout, [0, row, group * block.group])
                quants, dot = (k.buffers[product.left.buffer] + start).as_dtype(I32), literal(0, I32, 4)
                for word in range(0, len(weights), 4):
                    four = k.load(quants, word, 4)
                    for lane, w in enumerate(weights[word : word + 4]):
                        dot = Expr("dot_bytes", I32, w.lanes, [dot, w, four.lane(lane).spread(w.lanes)])
                scale, total = (k.read(x, Point((0, row, group))) for x in (product.scales, product.totals))
                term = fma(dot.to(F32), factor * scale, k.load(sums, down * dot.lanes, dot.lanes))
                k.store(sums, down * dot.lanes, fma(offset, total, term) if block.has_offset else term)
