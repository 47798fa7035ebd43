"""Convolution with one filter for each channel. Channels lie across the lanes.

A task copies a patch of some channels into its scratch memory, with the padding. A tile is then a run of
results along a row, and each input that it loads serves every result whose window covers it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, exact_quotient
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.epilogue import epilogue
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.loops import share_out, vectors
from shoal.kernels.lang.expr import Expr, Index, as_expr, fma, least, literal, pieces
from shoal.kernels.specs.convolution import DepthwiseSpec

F32 = DType.float32
_CHANNELS = 64
_MOST_ROWS, _MOST_TILES = 16, 4
_LEAST_TASK_PRODUCTS = 1 << 16


class DepthwiseSchedule(Schedule[DepthwiseSpec]):
    def patch(self) -> tuple[int, int, int]:
        """Its rows of results, the tiles along each, and the results in a tile."""
        tile = _evenly(self.op.along.results, self.target.registers // 2)
        return (
            _evenly(self.op.down.results, _MOST_ROWS),
            _evenly(ceil_divide(self.op.along.results, tile), _MOST_TILES),
            tile,
        )

    def scratch(self) -> list[tuple[DType, Size]]:
        rows, tiles, tile = self.patch()
        inputs = self.op.down.inputs(rows) * self.op.along.inputs(tiles * tile)
        assert isinstance(inputs, int)
        return [(F32, count * _CHANNELS) for count in (inputs, self.op.down.taps * self.op.along.taps, tile)]

    def write(self, k: KernelBuilder) -> None:
        (batch, _, _, channels), (rows, tiles, tile) = (
            map(k.size, self.op.image.layout.shape),
            self.patch(),
        )
        sizes = [(k.size(self.op.down.results), rows), (k.size(self.op.along.results), tiles * tile)]
        counts = [pieces(*pair) for pair in (*sizes, (channels, _CHANNELS))]
        cost = rows * tiles * tile * _CHANNELS * self.op.down.taps * self.op.along.taps
        items = batch * counts[0] * counts[1] * counts[2]
        with k.loop(*share_out(k, items, cost, _LEAST_TASK_PRODUCTS)) as item:
            image, down, along, block = unravel(item, counts)
            _Patch(k, self, image, down * rows, along * tiles * tile, block * _CHANNELS).write()


class _Patch:
    """Writes the work for the results from one row, column and channel on."""

    def __init__(self, k: KernelBuilder, schedule: DepthwiseSchedule, *corner: Index) -> None:
        op = schedule.op
        self.k, self.op, self.lanes = k, op, k.target.lanes()
        self.image, self.top, self.left, self.first_channel = map(k.pin, corner)
        rows, tiles, self.tile = schedule.patch()
        self.rows = k.pin(least(k.size(op.down.results) - self.top, rows))
        self.columns = k.pin(least(k.size(op.along.results) - self.left, tiles * self.tile))
        self.channels = k.pin(least(k.size(op.image.layout.shape[3]) - self.first_channel, _CHANNELS))
        self.pitch = op.along.inputs(tiles * self.tile)
        self.inputs, self.filters, self.results = k.scratch

    def write(self) -> None:
        k = self.k
        self._copy_operands()
        with k.loop(0, self.rows) as row, k.loop(0, self.columns, self.tile) as column:
            with k.loop(0, self.channels, self.lanes) as channel:
                self._multiply(row, column, channel)
            self._finish(row, column)

    def _each_vector(self) -> Iterator[tuple[Index, Expr | None]]:
        whole = exact_quotient(self.op.image.layout.shape[3], self.lanes) is not None
        return vectors(self.k, 0, self.channels, self.lanes, whole)

    def _copy_operands(self) -> None:
        k, op, lanes = self.k, self.op, self.lanes
        with k.loop(0, op.down.taps * op.along.taps) as tap:
            for channel, mask in self._each_vector():
                filters = k.read(op.filters, Point((tap, self.first_channel + channel), 1, lanes, mask))
                k.store(self.filters, tap * _CHANNELS + channel, filters.spread(lanes))
        _, height, width, _ = map(k.size, op.image.layout.shape)
        with k.loop(0, op.down.inputs(self.rows)) as row, k.loop(0, self.pitch) as column:
            y = as_expr(self.top * op.down.stride + row - k.size(op.down.before))
            x = as_expr(self.left * op.along.stride + column - k.size(op.along.before))
            into = self.inputs + (row * self.pitch + column) * _CHANNELS
            with k.when((y >= 0) & (y < height) & (x >= 0) & (x < width)):
                for channel, mask in self._each_vector():
                    point = Point((self.image, y, x, self.first_channel + channel), 3, lanes, mask)
                    k.store(into, channel, k.read(op.image, point).spread(lanes))
            with k.otherwise():
                k.store(into, 0, literal(0, F32, _CHANNELS))

    def _multiply(self, row: Index, column: Index, channel: Index) -> None:
        k, down, along, lanes = self.k, self.op.down, self.op.along, self.lanes
        sums = [k.variable(literal(0, F32, lanes)) for _ in range(self.tile)]
        users = defaultdict(list)
        for result, tap in itertools.product(range(self.tile), range(along.taps)):
            users[result * along.stride + tap * along.dilation].append((sums[result], tap))
        with k.loop(0, down.taps) as line:
            first = (row * down.stride + line * down.dilation) * self.pitch + column * along.stride
            inputs = self.inputs + k.pin(first * _CHANNELS + channel)
            filters = self.filters + k.pin(line * along.taps * _CHANNELS + channel)
            weights = [k.load(filters, tap * _CHANNELS, lanes) for tap in range(along.taps)]
            for place in sorted(users):
                x = k.load(inputs, place * _CHANNELS, lanes)
                for cell, tap in users[place]:
                    cell.set(fma(x, weights[tap], cell.get()))
        for result, cell in enumerate(sums):
            k.store(self.results, result * _CHANNELS + channel, cell.get())

    def _finish(self, row: Index, column: Index) -> None:
        k, op = self.k, self.op
        line = self.image * k.size(op.down.results) + self.top + row
        with k.loop(0, least(self.columns - column, self.tile)) as result:
            pixel = line * k.size(op.along.results) + self.left + column + result
            for channel, mask in self._each_vector():
                point = Point((0, pixel, self.first_channel + channel), 2, self.lanes, mask)
                epilogue(k, op.body, point, k.load(self.results, result * _CHANNELS + channel, self.lanes))


def _evenly(count: Size, most: int) -> int:
    """The size of the fewest equal pieces, each of at most `most`, that cover `count`."""
    return math.ceil(count / math.ceil(count / most)) if isinstance(count, int) else most
