"""The CPU kernel of the gated delta rule.

The columns of a head's state are independent, so a task takes a panel of them through all of a sequence's
tokens while it stays in the L1 cache. That costs four operations per element and token, which is about what
the chunked form costs, and gives the same bits wherever a prompt is cut into steps.
"""

from __future__ import annotations

from shoal.ir import DType, Size
from shoal.kernels.common.builder import Point, unravel
from shoal.kernels.common.delta_rule import gates, token_range
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.lang.expr import Index, fma, prefix_mask, select
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.delta_rule import DeltaRuleSpec


class DeltaRuleSchedule(Schedule[DeltaRuleSpec]):
    def scratch(self) -> list[tuple[DType, Size]]:
        """A contiguous copy of the panel. In place, its rows would compete for a few sets of the cache."""
        return [(self.op.dtype, self.op.state_shape[1] * self.target.tile_width(self.op.dtype))]

    def write(self, k: KernelBuilder) -> None:
        op, (heads, key_dim, value_dim), (panel,) = self.op, self.op.state_shape, k.scratch
        lanes, width = self.target.lanes(op.dtype), self.target.tile_width(op.dtype)
        panels, offsets = -(-value_dim // width), range(0, min(width, value_dim), lanes)
        task = k.task(k.size(op.starts.shape[0]) * heads * panels)
        sequence, head, number = map(k.pin, unravel(task, [heads, panels]))
        start, end, checked = token_range(k, op, sequence)
        k.checked_index(0, checked, op.values.shape[0], None)
        rows = [k.read(each, Point((sequence,))) for each in (op.slots, op.sources)]
        slot, source = (k.let(k.checked_index(0, row, op.states.shape[0], None)) for row in rows)
        resumes = rows[1] >= 0

        def columns(offset: int, *row: Index) -> Point:
            """One vector of the panel's columns, in an operand whose last axis is the values' features."""
            first = number * width + offset
            mask = prefix_mask(value_dim - first, lanes) if value_dim % width else None
            return Point((*row, first), len(row), lanes, mask)

        def prefetch(half: int, row: Index) -> None:
            """A head's tasks fetch the next head's state in order, over their first and last passes."""
            first = (number * key_dim * 2 + half * key_dim + row) * (width // 2)
            for offset in range(0, width // 2, CACHE_LINE // op.dtype.itemsize):
                k.prefetch(next_head, first + offset, level=2)

        def update(token: Index, *, is_last: bool) -> None:
            """Emit one sweep over the delta rule's state matrix S. It adds a token's rank-1 update to S, and
            accumulates both the token's output, `query @ S`, and the next token's `key @ S`."""
            decay, beta = gates(k, op, token, head)
            values = [k.read(op.values, columns(offset, token, head)) for offset in offsets]
            deltas = [k.let(beta * fma(-decay, total.get(), v)) for total, v in zip(recalled, values)]
            outputs = [k.accumulator(op.dtype, lanes) for _ in offsets]
            for total in recalled:
                total.set(0)
            with k.loop(0, key_dim) as row:
                query, key = (k.read(x, Point((token, head, row))) for x in (op.queries, op.keys))
                next_key = None if is_last else k.read(op.keys, Point((token + 1, head, row)))
                for offset, delta, output, total in zip(offsets, deltas, outputs, recalled):
                    state = k.let(fma(key, delta, decay * k.load(panel, row * width + offset, lanes)))
                    output.fma(query, state)
                    if next_key is None:
                        k.write(op.states, columns(offset, slot, head, row), state)
                    else:
                        k.store(panel, row * width + offset, state)
                        total.fma(next_key, state)
                if is_last:
                    prefetch(1, row)
            for offset, output in zip(offsets, outputs):
                k.write(op.outputs, columns(offset, token, head), output.get())

        recalled = [k.accumulator(op.dtype, lanes) for _ in offsets]
        next_head = k.pointer(op.states, source, head, 0, 0, pin=True) + key_dim * value_dim
        with k.when(start < end):
            with k.loop(0, key_dim) as row:
                key = k.read(op.keys, Point((start, head, row)))
                for offset, total in zip(offsets, recalled):
                    state = k.let(select(resumes, k.read(op.states, columns(offset, source, head, row)), 0))
                    k.store(panel, row * width + offset, state)
                    total.fma(key, state)
                prefetch(0, row)
            with k.loop(start, end - 1) as token:
                update(token, is_last=False)
            update(end - 1, is_last=True)
