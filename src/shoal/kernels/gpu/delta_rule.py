"""The GPU kernel of the gated delta rule. Each thread keeps one column of a head's state in registers through
all of a sequence's tokens. The columns are independent, so threads never synchronise."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import Size
from shoal.ir.sizes import ceil_divide
from shoal.kernels.common.builder import Point
from shoal.kernels.common.delta_rule import gates, token_range
from shoal.kernels.gpu.builder import THREADS, Kernel, WorkgroupBuilder
from shoal.kernels.lang.expr import fma, literal, select
from shoal.kernels.specs.delta_rule import DeltaRuleSpec


@dataclass(frozen=True)
class DeltaRule(Kernel):
    op: DeltaRuleSpec

    name = "delta_rule"

    @property
    def columns(self) -> Size:
        heads, _, value_dim = self.op.state_shape
        return self.op.starts.shape[0] * heads * value_dim

    @property
    def groups(self) -> Size:
        return ceil_divide(self.columns, THREADS)

    def write(self, k: WorkgroupBuilder) -> None:
        op, (heads, key_dim, value_dim), item = self.op, self.op.state_shape, k.group * THREADS + k.thread
        with k.when(item < k.size(self.columns)):
            sequence, head, column = k.unravel(item, [heads, value_dim])
            start, end, checked = token_range(k, op, sequence)
            k.checked_index(0, checked, op.values.shape[0])
            slot, is_bad = k.checked_index(0, k.read(op.slots, Point((sequence,))), op.states.shape[0])
            source, _ = k.checked_index(
                0, given := k.read(op.sources, Point((sequence,))), op.states.shape[0]
            )
            firsts, places = (
                [Point((n, head, row, column)) for row in range(key_dim)] for n in (source, slot)
            )
            state = [k.variable(select(given >= 0, k.read(op.states, place), 0)) for place in firsts]
            with k.loop(start, end) as token:
                (decay, beta), point = gates(k, op, token, head), Point((token, head, column))
                recalled = output = literal(0, op.dtype)
                for row, cell in enumerate(state):
                    recalled = k.let(fma(k.read(op.keys, Point((token, head, row))), cell.get(), recalled))
                delta = k.let(beta * fma(-decay, recalled, k.read(op.values, point)))
                for row, cell in enumerate(state):
                    query, key = (k.read(x, Point((token, head, row))) for x in (op.queries, op.keys))
                    cell.set(fma(key, delta, decay * cell.get()))
                    output = k.let(fma(query, cell.get(), output))
                k.write(op.outputs, point, output)
            with k.when(~is_bad):
                for place, cell in zip(places, state):
                    k.write(op.states, place, cell.get())
