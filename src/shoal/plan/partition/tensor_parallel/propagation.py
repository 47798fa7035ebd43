"""Sharding propagation, which decides which values of a graph are sharded and where the all-reduces go.

The walk runs backwards from the results. A matmul with weights whose result is needed whole becomes
row-parallel and requests a shard of its activation, and that request passes up through every op that has a
sharding rule. A value that is requested in two different ways is computed whole and then sliced, so no choice
made here can change an answer.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from shoal.ir import DType, Factor, Graph, Node, ShardSpec, Size, Value
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.op import OperandSpecs
from shoal.ir.rewrite import live_nodes, use_counts
from shoal.ir.sizes import evaluate, exact_quotient
from shoal.ops.arithmetic import Add, Multiply
from shoal.ops.control_flow import HostOp
from shoal.ops.creation import Constant
from shoal.ops.experts import GroupedMatmul
from shoal.ops.indexing import Gather
from shoal.ops.reductions import Sum

_MAX_WEIGHT_OPS = 16
"""A value that takes more ops than this to compute from the params counts as an activation, not a weight. The
limit bounds every recursion over weights."""
_MIN_MATMUL_FRACTION = 1 / 16
"""A matmul whose weights are below this fraction of the graph's median size is not worth an all-reduce."""
_MIN_TABLE_FRACTION = 1 / 20
"""An embedding table below this fraction of all the graph's weights is not worth an all-reduce."""


class Granularity:
    """The number of equal units, such as attention heads, into which some sharded axes are divided.

    Axes that must be split at the same boundaries are merged into one set, as in union-find.
    """

    def __init__(self, units: int) -> None:
        self._units, self._parent = units, self

    @property
    def root(self) -> Granularity:
        root = self
        while root._parent is not root:
            root = root._parent
        return root

    @property
    def units(self) -> int:
        return self.root._units

    def unify(self, limits: Iterable[int] = (), others: Iterable[Granularity] = ()) -> bool:
        """Merge with `others`, and coarsen the units until their number divides every one of `limits`.

        If that would leave a single unit, nothing changes and the result is False.
        """
        roots = [other.root for other in others]
        if (units := math.gcd(self.units, *limits, *(root._units for root in roots))) == 1:
            return False
        merged = self.root
        merged._units = units
        for root in roots:
            root._parent = merged
        return True


class ValueSharding(NamedTuple):
    """The axis along which a value is sharded, and the units in which that axis is divided among ranks."""

    spec: ShardSpec
    granularity: Granularity


_Requests: TypeAlias = dict[Value, list[ValueSharding | None]]
"""The sharding that each use of a value asks for, where None asks for the whole value."""


class NodeSharding(NamedTuple):
    """How each rank's share of a node reads its operands, and how the ranks' results relate to the whole."""

    specs: OperandSpecs
    granularity: Granularity
    axis: int | None = None
    """The result's sharded axis (column-parallel), or None if the results are partial sums (row-parallel)."""


class ShardedRegion(NamedTuple):
    """The sharded nodes that lead up to one all-reduce, which sums the last node's partial results."""

    nodes: list[Node]
    units: int
    tensors: list[Value]
    """The params and states of which each rank stores only a shard."""
    reduced: Value
    """The value that the all-reduce gives: the last node's result, or a weighted sum of it over experts."""


class ShardingPropagation:
    """The outcome of propagating shardings through a graph. It does not depend on the number of ranks."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, live_nodes(graph.nodes, graph.results)
        self.weights = _weights(graph, self.nodes)
        """The values computed from params and constants alone. Each use may shard a weight differently."""
        sizes = [evaluate(x.size, {}) for x in map(self._matmul_weight, self.nodes) if x is not None]
        self._min_matmul_size = _MIN_MATMUL_FRACTION * statistics.median(sizes or [0])
        self._min_table_size = _MIN_TABLE_FRACTION * sum(evaluate(x.size, {}) for x in graph.params.values())
        replicated = set(graph.outputs.values())
        while True:
            self.sharded: dict[Value, ValueSharding] = {}
            """The activations and states of which each rank has only a shard."""
            self.all_reduced: dict[Node, NodeSharding] = {}
            """The nodes that run on shards, and whose whole result every rank then gets by an all-reduce."""
            self._propagate(replicated)
            if not (mismatched := self._mismatched_updates()):
                break
            replicated.update(mismatched)
        self.deferred = self._deferred_all_reduces()
        """For each node whose all-reduce is put off, the nodes that first run on its partial results."""

    def node_sharding(self, node: Node) -> NodeSharding | None:
        """How a node is sharded, or None if every rank computes all of it."""
        if node not in self.all_reduced and (result := self.sharded.get(node.outputs[0])):
            specs = node.op.operand_specs(node, result.spec) or []
            return NodeSharding(specs, result.granularity, result.spec.axis)
        return self.all_reduced.get(node)

    def _propagate(self, replicated: Iterable[Value]) -> None:
        """Walk the graph backwards once, given the values that every rank needs whole."""
        requests: _Requests = defaultdict(list, {x: [None] for x in replicated})
        for node in reversed(self.nodes):
            if (result := node.outputs[0]) in self.weights:
                continue
            spec = _common_spec(requests[result])
            if spec and (specs := node.op.operand_specs(node, spec)) is not None:
                factor = node.op.factor_along(node, spec.axis)
                others = [ShardSpec(axis, spec.runs) for axis in factor.other_results] if factor else []
                results = dict(zip(node.outputs, [spec, *others], strict=True))
                self._try_to_shard(results, requests, self._limits(node, specs, *spec))
            if result not in self.sharded and (reduced := self._choose_all_reduce(node)):
                self.all_reduced[node] = reduced
            sharding = self.node_sharding(node) or NodeSharding([None] * len(node.inputs), Granularity(1))
            for operand, spec in zip(node.inputs, sharding.specs):
                requests[operand].append(spec and ValueSharding(spec, sharding.granularity))
        for state in self.graph.states.values():
            if spec := _common_spec(requests[state]):
                self._try_to_shard({state: spec}, requests, [])

    def _try_to_shard(self, specs: dict[Value, ShardSpec], requests: _Requests, limits: list[int]) -> None:
        """Shard all of these values, provided that every use of each one requests that same sharding."""
        if all(not requests[value] or _common_spec(requests[value]) == spec for value, spec in specs.items()):
            granularity, *others = (x.granularity for value in specs for x in requests[value] if x)
            if granularity.unify(limits, others):
                self.sharded |= {value: ValueSharding(spec, granularity) for value, spec in specs.items()}

    def _mismatched_updates(self) -> list[Value]:
        """The new values of states that are sharded differently from the states that they replace."""
        mismatched = []
        for name, value in self.graph.updates.items():
            if new := self.sharded.get(value):
                old = self.sharded.get(self.graph.states[name])
                if not (old and old.spec == new.spec and old.granularity.unify(others=[new.granularity])):
                    mismatched.append(value)
        return mismatched

    def _deferred_all_reduces(self) -> dict[Node, list[Node]]:
        """Find the grouped matmuls whose results are only scaled, offset and then summed over the active
        experts. Those steps are linear, so the all-reduce can follow them, and move a fraction of the bytes.
        """
        uses, readers = use_counts(self.graph), {x: node for node in self.nodes for x in node.inputs}
        deferred: dict[Node, list[Node]] = {}
        taken: set[Node] = set()
        for start in (node for node in self.all_reduced if isinstance(node.op, GroupedMatmul)):
            value, steps = start.outputs[0], []
            while uses[value] == 1 and value.dtype not in HALF_FLOATS and (step := readers.get(value)):
                if not isinstance(step.op, Add | Multiply | Sum) or step in taken or self.node_sharding(step):
                    break
                steps.append(step)
                if isinstance(step.op, Sum):
                    deferred[start] = steps
                    taken.update(steps)
                    break
                if (value := step.outputs[0]).shape != start.outputs[0].shape:
                    break
        return deferred

    def _choose_all_reduce(self, node: Node) -> NodeSharding | None:
        """How to shard a matmul or an embedding whose result is needed whole, or None to replicate it.

        Row-parallel and column-parallel both cost one all-reduce here. Row-parallel is preferred after
        another matmul, since that one can then be column-parallel with no all-reduce of its own.
        """
        if isinstance(node.op, Gather):
            return self._shard_embedding(node, node.op.axis)
        weight, result = self._matmul_weight(node), node.outputs[0]
        if weight is None or result.dtype.kind != "f" or evaluate(weight.size, {}) < self._min_matmul_size:
            return None
        factors, is_weight = node.op.sharding(node), [x is weight for x in node.inputs]
        rows = self._shard_along(node, next(x for x in factors if x.result is None))
        # Column parallelism shards the last axis of the result that only the weights have.
        weight_factors = [x for x in factors if [axis is not None for axis in x.operands] == is_weight]
        columns = [self._shard_along(node, factor) for factor in weight_factors[-1:]]
        follows = any(self._follows_matmul(*x, rows.granularity.units) for x in zip(node.inputs, rows.specs))
        choices = [rows, *columns] if follows else [*columns, rows]
        return next((choice for choice in choices if choice.granularity.units > 1), None)

    def _shard_along(self, node: Node, factor: Factor) -> NodeSharding:
        specs, axis = factor.operand_specs(), factor.result
        return NodeSharding(specs, Granularity(math.gcd(*self._limits(node, specs, axis))), axis)

    def _shard_embedding(self, node: Node, axis: int) -> NodeSharding | None:
        """Shard a large embedding table by rows (vocabulary parallelism), or return None to replicate it.

        The all-reduce sums floats, so a table of integers qualifies only if float32 holds them all exactly.
        """
        table, indices = node.inputs
        is_exact = table.dtype.kind == "f" or (table.dtype.itemsize <= 2 and table.dtype is not DType.bool)
        if not is_exact or table not in self.weights or indices.dtype is DType.uint64:
            return None
        if not 0 < self._min_table_size <= evaluate(table.size, {}) or table.size == table.shape[axis]:
            return None
        units = self._max_units(table, ShardSpec(axis))
        return NodeSharding([ShardSpec(axis), None], Granularity(units)) if units > 1 else None

    def _follows_matmul(self, value: Value, spec: ShardSpec | None, units: int) -> bool:
        """Whether a request for a shard of this value would propagate to the weights of an earlier matmul."""
        pending, seen = [(value, spec, units)], set()
        while pending:
            value, spec, units = pending.pop()
            node = value.node
            if not (spec and node and value is node.outputs[0]) or value in seen or value in self.weights:
                continue
            seen.add(value)
            specs = node.op.operand_specs(node, spec) or []
            if (units := math.gcd(units, *self._limits(node, specs, *spec))) > 1:
                if any(each and x is self._matmul_weight(node) for x, each in zip(node.inputs, specs)):
                    return True
                pending += [(x, each, units) for x, each in zip(node.inputs, specs)]
        return False

    def _matmul_weight(self, node: Node) -> Value | None:
        """The weight operand of a contraction, such as a matmul or a convolution, that has exactly one."""
        weights = [x for x in node.inputs if x in self.weights]
        return weights[0] if len(weights) == 1 and node.op.factor_along(node, None) else None

    def _limits(self, node: Node, specs: OperandSpecs, axis: int | None, runs: Size = 1) -> list[int]:
        """The most equal shards that each sharded operand allows, and that the op allows along `axis`."""
        limits = [self._max_units(x, spec) for x, spec in zip(node.inputs, specs) if spec]
        factor = node.op.factor_along(node, axis)
        return [*limits, _max_shards(factor.size, runs)] if factor and factor.size else limits

    def _max_units(self, value: Value, spec: ShardSpec) -> int:
        """The most equal shards into which a value can be split.

        A weight is sliced in its stored form, so every op from the param to the weight also sets a limit.
        """
        limits = [_max_shards(value.shape[spec.axis], spec.runs)]
        if value.node and value in self.weights and limits[0] > 1:
            limits += self._limits(value.node, value.node.op.operand_specs(value.node, spec) or [], *spec)
        return math.gcd(*limits)


def sharded_regions(graph: Graph) -> list[ShardedRegion]:
    """The sharded region that ends in each all-reduce of the graph, in the order that they run."""
    propagation, regions = ShardingPropagation(graph), []
    current: dict[Granularity, ShardedRegion] = {}
    for node in reversed(propagation.nodes):
        if not (sharding := propagation.node_sharding(node)):
            continue
        root = sharding.granularity.root
        if node in propagation.all_reduced:
            current[root] = ShardedRegion(
                [], root.units, [], propagation.deferred.get(node, [node])[-1].outputs[0]
            )
            regions.append(current[root])
        current[root].nodes.insert(0, node)
        for operand, spec in zip(node.inputs, sharding.specs):
            current[root].tensors.extend(_sharded_tensors(propagation, operand, spec))
    return regions[::-1]


def _sharded_tensors(propagation: ShardingPropagation, value: Value, spec: ShardSpec | None) -> list[Value]:
    """The params and states that are stored in shards as a result of sharding this operand."""
    if not spec or not value.node:
        return [value] if spec and (value in propagation.weights or value in propagation.sharded) else []
    specs = value.node.op.operand_specs(value.node, spec) if value in propagation.weights else None
    return [x for pair in zip(value.operands, specs or []) for x in _sharded_tensors(propagation, *pair)]


def _max_shards(size: Size, runs: Size) -> int:
    """The most equal shards of an axis made of `runs` sections that are sharded alike. 1 means unsharded."""
    length = exact_quotient(size, runs)
    return length if isinstance(length, int) and length else 1


def _common_spec(requests: list[ValueSharding | None]) -> ShardSpec | None:
    """The sharding that all the uses of a value request, or None if they differ or need the whole value."""
    specs = {request and request.spec for request in requests}
    return specs.pop() if len(specs) == 1 else None


def _weights(graph: Graph, nodes: list[Node]) -> set[Value]:
    op_counts = dict.fromkeys(graph.params.values(), 0)
    for node in nodes:
        if isinstance(node.op, HostOp) or len(node.outputs) != 1 or not node.outputs[0].type.is_static:
            continue
        count = 1 + sum(op_counts.get(x, _MAX_WEIGHT_OPS) for x in node.inputs)
        if (node.inputs or isinstance(node.op, Constant)) and count <= _MAX_WEIGHT_OPS:
            op_counts[node.outputs[0]] = count
    return set(op_counts)
