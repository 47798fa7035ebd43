"""The ways to split one op, from its sharding rule, and the rewrite that computes it in pieces."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.ir import Factor, Graph, Node, Op, Size, Value, apply
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import ValueMap, rewrite, use_counts
from shoal.ir.sizes import evaluate, exact_quotient
from shoal.ops.concat import concatenate
from shoal.ops.rule_helpers import sum_of
from shoal.ops.views import Reshape, narrow


class Split(NamedTuple):
    way: str
    units: Size
    """Into how many equal parts it can go."""
    operand_axes: Sequence[int | None]
    """None for an operand that every piece needs whole."""
    result_axis: int | None
    """None if the pieces' results are summed."""


class Piece(NamedTuple):
    worker: int
    units: int


class Sharding(NamedTuple):
    """Along a dynamic axis, the pieces keep these proportions at any size."""

    split: Split
    pieces: tuple[Piece, ...]


def splits(node: Node) -> list[Split]:
    """One for each factor that the op offers to the shard chooser."""

    def units(factor: Factor) -> Size:
        sharded = [(x, axis) for x, axis in zip(node.inputs, factor.operands) if axis is not None]
        last, axis = sharded[-1]
        return factor.size or last.shape[axis] // max(_block_size(*pair) for pair in sharded)

    return [Split(x.name, units(x), x.operands, x.result) for x in node.op.sharding(node) if x.name]


def shard(
    graph: Graph, shardings: Mapping[Node, Sharding], *, own_params: bool = False
) -> tuple[Graph, list[dict[Node, int]]]:
    """The graph with these nodes in pieces, and for each of them, the worker of each piece's product.

    The products of one node stand side by side. With `own_params`, a piece's slice of a param becomes a param
    in its place, so that no stage needs the whole.
    """
    owners: list[dict[Node, int]] = []

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if node not in shardings:
            return None
        operands = [translation[value] for value in node.inputs]
        # So that a stage can begin at the first piece, something must come before it.
        operands = [apply(Reshape(x.shape), x) if x.name in new.inputs else x for x in operands]
        (split, pieces), dtype = shardings[node], node.outputs[0].dtype
        if split.result_axis is None:  # partial sums are not rounded
            operands = [x.astype(dtype.widened) for x in operands]
        total = sum(piece.units for piece in pieces)
        bounds = [
            split.units * done // total for done in itertools.accumulate((x.units for x in pieces), initial=0)
        ]
        ranges = [(start, stop - start) for start, stop in itertools.pairwise(bounds)]
        axes = list(zip(operands, split.operand_axes))
        parts = [[_slice(split, *pair, *each, own_params) for pair in axes] for each in ranges]
        results = [
            apply(_op(split, node, split.result_axis, count), *each)
            for (_, count), each in zip(ranges, parts)
        ]
        owners.append({x.node: piece.worker for x, piece in zip(results, pieces) if x.node})
        if split.result_axis is None:
            return sum_of(results).astype(dtype)
        whole, shape = concatenate(results, split.result_axis), node.outputs[0].shape
        return apply(Reshape(shape), whole) if whole.shape != shape or whole is results[0] else whole

    sharded = rewrite(graph, rule, tuple({type(node.op) for node in shardings}))
    if own_params:
        used = use_counts(sharded)
        sharded.params = {name: x for name, x in sharded.params.items() if x in used}
        sharded.arrays = {name: x for name, x in sharded.arrays.items() if name in sharded.sources}
    return sharded, owners


def _op(split: Split, node: Node, axis: int | None, count: Size) -> Op:
    """The node's op for `count` units along this axis of its result."""
    if axis is None:
        return node.op
    return node.op.for_shard(node, axis, count * _unit_size(split, node.outputs[0], axis))


def _unit_size(split: Split, value: Value, axis: int) -> Size:
    return exact_quotient(value.shape[axis], split.units) or 1


def _slice(split: Split, value: Value, axis: int | None, start: Size, count: Size, own_params: bool) -> Value:
    """`count` units of an operand. Weights are sliced where they are stored, to stay narrow or packed."""
    if axis is None:
        return value
    graph, (steps, source, source_axis) = value.graph, _trace_back(value, axis)
    if stored := isinstance(split.units, int) and graph.params.get(source.name) is source:
        value, axis = source, source_axis
    unit = _unit_size(split, value, axis)
    part = narrow(value, axis, start * unit, count * unit)
    if stored and own_params and part is not value:
        name = unused_name(f"{value.name}/{axis}/{start * unit}", set(graph.sources))
        if value.name in graph.arrays:
            index = (*[slice(None)] * axis, slice(start * unit, (start + count) * unit))
            graph.arrays[name] = graph.arrays[value.name][index]
        part = graph.param(name, part.shape, part.dtype)
    for node, factor in reversed(steps if stored else []):
        part = apply(_op(split, node, factor.result, count), part)
    return part


def _trace_back(value: Value, axis: int) -> tuple[list[tuple[Node, Factor]], Value, int]:
    """The unary ops that can be sharded along this axis, last first, and the value and axis before them."""
    steps = []
    while (node := value.node) and len(node.inputs) == len(node.outputs) == 1:
        factor = node.op.factor_along(node, axis)
        if not factor or factor.operands[0] is None:
            break
        steps.append((node, factor))
        value, axis = node.inputs[0], factor.operands[0]
    return steps, value, axis


def _block_size(value: Value, axis: int) -> int:
    """Packed weights can be split only between blocks."""
    steps, _, _ = _trace_back(value, axis)
    return next((evaluate(value.shape[axis] // x.size, {}) for _, x in steps if x.size), 1)
