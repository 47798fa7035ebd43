"""The graph rewrite that computes single ops in shards, along a factor of each op's own sharding rule."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from shoal.ir import Factor, Graph, Node, Op, Size, Value, apply
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import ValueMap, rewrite, use_counts
from shoal.ir.sizes import evaluate, exact_quotient
from shoal.ops.concat import concatenate
from shoal.ops.transform_rules import sum_of
from shoal.ops.views import Reshape, narrow


class OpShard(NamedTuple):
    """One shard of an op: the worker that computes it, and its size in the units of `unit_count`."""

    worker: int
    units: int


class OpSharding(NamedTuple):
    """How one op is sharded. Along a dynamic axis, the shards keep the same proportions at every size."""

    factor: Factor
    shards: tuple[OpShard, ...]


def shardable_factors(node: Node) -> list[Factor]:
    """The factors that an op's sharding rule offers to the shard chooser, by giving them names."""
    return [factor for factor in node.op.sharding(node) if factor.name]


def unit_count(node: Node, factor: Factor) -> Size:
    """The number of indivisible units along a factor: elements, or blocks if the weights are quantised."""
    sharded = [(x, axis) for x, axis in zip(node.inputs, factor.operands) if axis is not None]
    last, axis = sharded[-1]
    return factor.size or last.shape[axis] // max(_block_size(*pair) for pair in sharded)


def shard_ops(
    graph: Graph, shardings: Mapping[Node, OpSharding], *, split_params: bool = False
) -> tuple[Graph, list[dict[Node, int]]]:
    """Rewrite the graph so that each node in `shardings` becomes one node per shard, all of them adjacent.

    Also returns, for each sharded op, a map from those new nodes to their workers. With `split_params`, each
    shard's slice of a param becomes a param of its own, so that no pipeline stage needs the whole param.
    """
    workers: list[dict[Node, int]] = []

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if node not in shardings:
            return None
        operands = [translation[value] for value in node.inputs]
        # A stage can begin at the first shard only if some node precedes it, so inputs get a no-op reshape.
        operands = [apply(Reshape(x.shape), x) if x.name in new.inputs else x for x in operands]
        (factor, shards), result = shardings[node], node.outputs[0]
        if factor.result is None:  # partial sums stay in float32, so that a 16-bit result is rounded once
            operands = [x.astype(result.dtype.widened) if x.dtype == result.dtype else x for x in operands]
        units, ends = unit_count(node, factor), [0, *itertools.accumulate(shard.units for shard in shards)]
        bounds = [units * end // ends[-1] for end in ends]
        ranges = [(start, stop - start) for start, stop in itertools.pairwise(bounds)]
        axes = list(zip(operands, factor.operands))
        slices = [[_slice(*pair, units, *each, split_params) for pair in axes] for each in ranges]
        results = [apply(_shard_op(node, factor, units, count), *x) for (_, count), x in zip(ranges, slices)]
        workers.append({x.node: shard.worker for x, shard in zip(results, shards) if x.node})
        if factor.result is None:
            return sum_of(results).astype(result.dtype)
        whole, shape = concatenate(results, factor.result), result.shape
        return apply(Reshape(shape), whole) if whole.shape != shape or whole is results[0] else whole

    sharded = rewrite(graph, rule, tuple({type(node.op) for node in shardings}))
    if split_params:
        used = use_counts(sharded)
        sharded.params = {name: x for name, x in sharded.params.items() if x in used}
        sharded.arrays = {name: x for name, x in sharded.arrays.items() if name in sharded.sources}
    return sharded, workers


def _shard_op(node: Node, factor: Factor, units: Size, count: Size) -> Op:
    """The op that computes a shard of a node, where the shard has `count` of the factor's `units`."""
    if (axis := factor.result) is None:
        return node.op
    return node.op.for_shard(node, axis, count * (exact_quotient(node.outputs[0].shape[axis], units) or 1))


def _slice(value: Value, axis: int | None, units: Size, start: Size, count: Size, as_param: bool) -> Value:
    """A shard's slice of an operand: `count` of the `units` along an axis, from `start`.

    A weight is sliced before any cast or dequantisation, so that the slice stays 16-bit or quantised. With
    `as_param`, the slice of a param is declared as a new param.
    """
    if axis is None:
        return value
    graph, (steps, source, source_axis) = value.graph, _trace_back(value, axis)
    if is_param := isinstance(units, int) and graph.params.get(source.name) is source:
        value, axis = source, source_axis
    unit = exact_quotient(value.shape[axis], units) or 1
    shard = narrow(value, axis, start * unit, count * unit)
    if is_param and as_param and shard is not value:
        name = unused_name(f"{value.name}/{axis}/{start * unit}", set(graph.sources))
        if value.name in graph.arrays:
            index = (*[slice(None)] * axis, slice(start * unit, (start + count) * unit))
            graph.arrays[name] = graph.arrays[value.name][index]
        shard = graph.param(name, shard.shape, shard.dtype)
    for node, factor in reversed(steps if is_param else []):
        shard = apply(_shard_op(node, factor, units, count), shard)
    return shard


def _trace_back(value: Value, axis: int) -> tuple[list[tuple[Node, Factor]], Value, int]:
    """Follow an axis back through the unary ops that can be sharded along it.

    Returns those ops with their factors, last op first, and the value and axis at which the walk stopped.
    """
    steps = []
    while (node := value.node) and len(node.inputs) == len(node.outputs) == 1:
        factor = node.op.factor_along(node, axis)
        if not factor or factor.operands[0] is None:
            break
        steps.append((node, factor))
        value, axis = node.inputs[0], factor.operands[0]
    return steps, value, axis


def _block_size(value: Value, axis: int) -> int:
    """The elements per quantisation block along an axis, or 1. A shard cannot end inside a block."""
    steps, _, _ = _trace_back(value, axis)
    return next((evaluate(value.shape[axis] // x.size, {}) for _, x in steps if x.size), 1)
