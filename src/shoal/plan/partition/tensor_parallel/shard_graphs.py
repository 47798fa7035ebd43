"""Building each rank's graph from a division."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from shoal import ops
from shoal.errors import ShoalError
from shoal.ir import Array, DType, Graph, Node, Shape, ShardSpec, Size, Value, apply
from shoal.ir.graph import unused_name
from shoal.ir.op import OperandSpecs
from shoal.ir.rewrite import ValueMap, copy_node, live_nodes
from shoal.ir.sizes import evaluate, replace_axis
from shoal.ops.all_reduce import AllReduce
from shoal.ops.creation import Constant, constant
from shoal.ops.indexing import Gather
from shoal.ops.views import narrow
from shoal.plan.partition.tensor_parallel.propagation import Deal, Joining, ShardingPropagation

_WIDEST_STEP = 32
"""Many units are dealt this many at a time, so that a rank's columns fill whole panels and vectors."""
_STEPS_PER_RANK = 8
_NOTHING = -0.0
"""What a rank adds where it has nothing. Unlike 0.0, it leaves every number as it is."""


def deal(units: int, shares: Sequence[float]) -> list[int]:
    """How many units each rank gets, so that the last finishes soonest if `shares` are their speeds."""
    if not (all(0 <= share < math.inf for share in shares) and 0 < sum(shares) < math.inf):
        raise ShoalError(f"shares must be finite, at least 0 and not all 0, and they are {list(shares)}")
    step = _WIDEST_STEP
    while step > 1 and units < step * _STEPS_PER_RANK * len(shares):
        step //= 2
    counts = [step * int(share / sum(shares) * (units // step)) for share in shares]
    able = [rank for rank, share in enumerate(shares) if share]
    while left := units - sum(counts):
        soonest = min(able, key=lambda rank: (counts[rank] + step) / shares[rank])
        counts[soonest if left >= step else max(able)] += min(left, step)
    return counts


def shards(graph: Graph, shares: Sequence[float]) -> list[Graph]:
    """A graph for each share. All have the same inputs and joins, and the first has the outputs.

    A shard's params are views of its own slices of the graph's, and it has only its own part of a state.
    """
    division = ShardingPropagation(graph)
    return [_Shard(division, shares, rank).build() for rank in range(len(shares))]


class _Stretch(NamedTuple):
    """What a rank has of every run."""

    start: Fraction
    length: Fraction

    def within(self, size: Size, cut: ShardSpec) -> tuple[int, int, int]:
        """On an axis of this size: a run's length, and the first and the count of the rank's elements."""
        run = evaluate(size // cut.runs, {})
        return run, int(run * self.start), int(run * self.length)

    def shape_of(self, value: Value, cut: ShardSpec) -> Shape:
        return replace_axis(value.shape, cut.axis, cut.runs * self.within(value.shape[cut.axis], cut)[2])

    def of_array(self, array: Array, cut: ShardSpec) -> Array:
        """A view, which has an axis for the runs if there are several."""
        run, first, count = self.within(array.shape[cut.axis], cut)
        if cut.runs != 1:
            array = array.reshape(replace_axis(array.shape, cut.axis, -1, run))
        return array[(slice(None),) * (cut.axis + (cut.runs != 1)) + (slice(first, first + count),)]

    def of_value(self, value: Value, cut: ShardSpec) -> Value:
        run, first, count = self.within(value.shape[cut.axis], cut)
        runs = value.reshape(replace_axis(value.shape, cut.axis, cut.runs, run))
        return narrow(runs, cut.axis + 1, first, count).reshape(self.shape_of(value, cut))


class _Shard:
    def __init__(self, division: ShardingPropagation, shares: Sequence[float], rank: int) -> None:
        self._division, self._source, self._rank = division, division.graph, rank
        self._graph = Graph(f"{division.graph.name}, shard {rank}")
        self._counts = functools.cache(lambda units: deal(units, shares))
        self._numbers = itertools.count()
        self._whole: ValueMap = {}
        self._parts: dict[tuple[Value, ShardSpec, _Stretch], Value] = {}

    def build(self) -> Graph:
        source, graph = self._source, self._graph
        graph.requirements, graph.defaults = dict(source.requirements), dict(source.defaults)
        self._whole = {x: graph.input(name, x.shape, x.dtype) for name, x in source.inputs.items()}
        for state in source.states.values():
            self._declare_state(state)
        for node in self._division.nodes:
            if node.outputs[0] not in self._division.weights:
                with graph.building(node.origin):
                    self._compute(node)
        with graph.building("tensor parallelism"):
            self._finish()
        joined = [node.outputs[0] for node in graph.nodes if isinstance(node.op, AllReduce)]
        graph.nodes = live_nodes(graph.nodes, [*graph.results, *joined])
        used = {*graph.results, *(x for node in graph.nodes for x in node.inputs)}
        graph.params = {name: x for name, x in graph.params.items() if x in used}
        graph.arrays = {name: graph.arrays[name] for name in graph.sources if name in graph.arrays}
        return graph

    def _finish(self) -> None:
        source, graph = self._source, self._graph
        if self._rank == 0:
            graph.outputs = {name: self._entire(x) for name, x in source.outputs.items()}
        else:
            graph.outputs = {"nothing": ops.broadcast_to(graph.constant(0.0), 0)}
        for name, new in source.updates.items():
            if name in graph.states:
                part = self._division.parts.get(source.states[name])
                graph.updates[name] = (
                    self._part(new, part.cut, self._stretch(part.deal)) if part else self._entire(new)
                )

    def _stretch(self, deal: Deal) -> _Stretch:
        counts = self._counts(deal.units)
        return _Stretch(
            Fraction(sum(counts[: self._rank]), deal.units), Fraction(counts[self._rank], deal.units)
        )

    def _declare_state(self, state: Value) -> None:
        graph, array = self._graph, self._source.arrays.get(state.name)
        if not (part := self._division.parts.get(state)):
            self._whole[state] = graph.state(state.name, state.shape, state.dtype)
        elif (stretch := self._stretch(part.deal)).length:
            own = graph.state(state.name, stretch.shape_of(state, part.cut), state.dtype)
            self._parts[state, part.cut, stretch] = own
            array = (
                None if array is None else stretch.of_array(array, part.cut).reshape(own.type.shape_at({}))
            )
        if array is not None:
            graph.arrays[state.name] = array

    def _compute(self, node: Node) -> None:
        result = node.outputs[0]
        if joining := self._division.joinings.get(node):
            self._whole[result] = self._joined(node, joining)
        elif part := self._division.parts.get(result):
            if (stretch := self._stretch(part.deal)).length:
                for value, shard in zip(node.outputs, self._in_part(node, part.cut, stretch)):
                    self._parts[value, self._division.parts[value].cut, stretch] = shard
        else:
            self._copy(node)

    def _copy(self, node: Node) -> None:
        operands = {x: self._entire(x) for x in node.inputs}
        self._whole.update(zip(node.outputs, copy_node(self._graph, node, operands)))

    def _entire(self, value: Value) -> Value:
        """Weights are built when they are first wanted, and only in the forms that are."""
        if value not in self._whole:
            if value.node:
                self._copy(value.node)
            else:
                self._whole[value] = self._graph.param(value.name, value.shape, value.dtype)
                if value.name in self._source.arrays:
                    self._graph.arrays[value.name] = self._source.arrays[value.name]
        return self._whole[value]

    def _part(self, value: Value, cut: ShardSpec, stretch: _Stretch) -> Value:
        if (key := (value, cut, stretch)) not in self._parts:
            weight, shape = value in self._division.weights, stretch.shape_of(value, cut)
            if weight and not value.node:
                self._parts[key] = self._sliced_param(value, cut, stretch).reshape(shape)
            elif isinstance(value.op, Constant):
                self._parts[key] = constant(self._graph, stretch.of_array(value.op.value.array, cut)).reshape(
                    shape
                )
            elif weight and value.node and value.node.op.operand_specs(value.node, cut) is not None:
                self._parts[key] = self._in_part(value.node, cut, stretch)[0]
            else:
                self._parts[key] = stretch.of_value(self._entire(value), cut)
        return self._parts[key]

    def _sliced_param(self, param: Value, cut: ShardSpec, stretch: _Stretch) -> Value:
        _, first, count = stretch.within(param.shape[cut.axis], cut)
        runs = [cut.runs] * (cut.runs != 1)
        ranges = ":," * (cut.axis + len(runs)) + f"{first}:{first + count}"
        name = unused_name(f"{param.name}[{ranges}]", {*self._source.sources, *self._graph.params})
        if param.name in self._source.arrays:
            self._graph.arrays[name] = stretch.of_array(self._source.arrays[param.name], cut)
        return self._graph.param(name, replace_axis(param.shape, cut.axis, *runs, count), param.dtype)

    def _operands(self, node: Node, cuts: OperandSpecs, stretch: _Stretch) -> list[Value]:
        return [self._part(x, cut, stretch) if cut else self._entire(x) for x, cut in zip(node.inputs, cuts)]

    def _in_part(self, node: Node, cut: ShardSpec, stretch: _Stretch) -> Sequence[Value]:
        op = node.op.for_shard(node, cut.axis, stretch.shape_of(node.outputs[0], cut)[cut.axis])
        return self._graph.apply(op, *self._operands(node, node.op.operand_specs(node, cut) or [], stretch))

    def _joined(self, node: Node, joining: Joining) -> Value:
        """16-bit floats are summed in float32 and rounded once, as one device would."""
        result, stretch = node.outputs[0], self._stretch(joining.deal)
        dtype = DType.float64 if result.dtype is DType.float64 else DType.float32
        if not stretch.length:
            own = ops.broadcast_to(self._graph.constant(_NOTHING, dtype), result.shape)
        elif isinstance(node.op, Gather):
            own = self._looked_up(node, node.op.axis, stretch, dtype)
        else:
            operands = self._operands(node, joining.cuts, stretch)
            own = apply(node.op, *(x.astype(dtype) if x.dtype.kind == "f" else x for x in operands))
        if stretch.length and joining.axis is not None:
            run, first, count = stretch.within(result.shape[joining.axis], ShardSpec(joining.axis))
            widths = [(first, run - first - count) if x == joining.axis else (0, 0) for x in range(own.ndim)]
            own = ops.pad(own, widths, constant_values=_NOTHING)
        return apply(AllReduce(next(self._numbers)), own).astype(result.dtype)

    def _looked_up(self, node: Node, axis: int, stretch: _Stretch, dtype: DType) -> Value:
        """The rows that this rank has. A bad index is still an error, which names the whole table's size."""
        table, given = self._operands(node, [ShardSpec(axis), None], stretch)
        rows, first, count = stretch.within(node.inputs[0].shape[axis], ShardSpec(axis))
        zeros = ops.zeros_like(given, DType.int64, replace_axis((1,) * table.ndim, axis, rows))
        indices = apply(node.op, zeros, given) + given.astype(DType.int64)
        places = ops.where(indices < 0, indices + rows, indices) - first
        here = (places >= 0) & (places < count)
        return ops.where(here, apply(node.op, table, ops.where(here, places, 0)).astype(dtype), _NOTHING)
