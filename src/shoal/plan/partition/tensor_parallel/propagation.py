"""Deciding which of a graph's values are computed in parts, and where the parts are joined.

The walk goes from the results back. A product with weights whose result is wanted whole asks for a part of
its other operand, and that request passes up through every op that can work on parts. A value that is wanted
in two ways is computed whole and then sliced, so no choice made here can change an answer.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shoal.ir import DType, Factor, Graph, Node, ShardSpec, Size, Value
from shoal.ir.op import OperandSpecs
from shoal.ir.rewrite import live_nodes
from shoal.ir.sizes import evaluate, exact_quotient
from shoal.ops.control_flow import HostOp
from shoal.ops.creation import Constant
from shoal.ops.indexing import Gather

_DEEPEST_WEIGHT = 16
"""What is more ops than this away from the params counts as computed, which bounds every recursion here."""
_SMALLEST_PRODUCT = 1 / 16
"""Weights below this part of the graph's median are not worth a join."""
_SMALLEST_TABLE = 1 / 20
"""Nor is a lookup in a table below this part of all the graph's weights."""


class Deal:
    """A count of equal units, which the ranks share in one way for all the values that are cut together."""

    def __init__(self, units: int) -> None:
        self._units, self._merged = units, self

    @property
    def root(self) -> Deal:
        deal = self
        while deal._merged is not deal:
            deal = deal._merged
        return deal

    @property
    def units(self) -> int:
        return self.root._units

    def admit(self, limits: Iterable[int] = (), others: Iterable[Deal] = ()) -> bool:
        """Coarsen the units until they suit these limits and deals too, unless that leaves only one."""
        roots = [other.root for other in others]
        if (units := math.gcd(self.units, *limits, *(root._units for root in roots))) == 1:
            return False
        own = self.root
        own._units = units
        for root in roots:
            root._merged = own
        return True


class Part(NamedTuple):
    cut: ShardSpec
    deal: Deal


class Joining(NamedTuple):
    """How a node's whole result comes from the ranks' results."""

    cuts: OperandSpecs
    deal: Deal
    axis: int | None = None
    """The axis along which they lie side by side, or None if they are summed."""


@dataclass
class Region:
    """The divided work that leads up to one join."""

    nodes: list[Node]
    units: int
    joined: Value
    held: list[Value]
    """The params and states of which each rank has only a part."""


class ShardingPropagation:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, live_nodes(graph.nodes, graph.results)
        self.weights = _weights(graph, self.nodes)
        """The values that follow from params and constants alone. Each use may cut them in its own way."""
        sizes = [x.size for x in map(self._weight_of, self.nodes) if x is not None]
        self._least_product = _SMALLEST_PRODUCT * statistics.median([evaluate(x, {}) for x in sizes] or [0])
        self._least_table = _SMALLEST_TABLE * sum(evaluate(x.size, {}) for x in graph.params.values())
        whole = set(graph.outputs.values())
        while True:
            self.parts: dict[Value, Part] = {}
            self.joinings: dict[Node, Joining] = {}
            self._walk(whole)
            if not (strays := self._stray_updates()):
                break
            whole.update(strays)

    def cuts_of(self, node: Node) -> tuple[OperandSpecs, Deal] | None:
        """How a divided node takes its operands."""
        if joining := self.joinings.get(node):
            return joining.cuts, joining.deal
        if part := self.parts.get(node.outputs[0]):
            return node.op.operand_specs(node, part.cut) or [], part.deal
        return None

    def _walk(self, whole: Iterable[Value]) -> None:
        wanted: defaultdict[Value, list[Part | None]] = defaultdict(list, {x: [None] for x in whole})
        for node in reversed(self.nodes):
            if (result := node.outputs[0]) in self.weights:
                continue
            if (cut := _agreed(wanted[result])) and (cuts := node.op.operand_specs(node, cut)) is not None:
                factor = node.op.factor_along(node, cut.axis)
                others = [ShardSpec(axis, cut.runs) for axis in factor.other_results] if factor else []
                results = dict(zip(node.outputs, [cut, *others], strict=True))
                self._divide(results, wanted, self._limits(node, cuts, *cut))
            if result not in self.parts and (joining := self._joining(node)):
                self.joinings[node] = joining
            cuts, deal = self.cuts_of(node) or ([None] * len(node.inputs), Deal(1))
            for operand, cut in zip(node.inputs, cuts):
                wanted[operand].append(cut and Part(cut, deal))
        for state in self.graph.states.values():
            if cut := _agreed(wanted[state]):
                self._divide({state: cut}, wanted, [])

    def _divide(
        self, cuts: dict[Value, ShardSpec], wanted: dict[Value, list[Part | None]], limits: list[int]
    ) -> None:
        """Shards these values together, if every use of each wants it so."""
        if all(not wanted[value] or _agreed(wanted[value]) == cut for value, cut in cuts.items()):
            deal, *others = (request.deal for value in cuts for request in wanted[value] if request)
            if deal.admit(limits, others):
                self.parts |= {value: Part(cut, deal) for value, cut in cuts.items()}

    def _stray_updates(self) -> list[Value]:
        """New values of states that are divided in another way than their states."""
        strays = []
        for name, new in self.graph.updates.items():
            if part := self.parts.get(new):
                kept = self.parts.get(self.graph.states[name])
                if not (kept and kept.cut == part.cut and kept.deal.admit(others=[part.deal])):
                    strays.append(new)
        return strays

    def _joining(self, node: Node) -> Joining | None:
        """Terms cost the same join as columns, and let the product before this one do without."""
        if isinstance(node.op, Gather):
            return self._lookup(node, node.op.axis)
        weight, result = self._weight_of(node), node.outputs[0]
        if weight is None or result.dtype.kind != "f" or evaluate(weight.size, {}) < self._least_product:
            return None
        factors, only_weights = node.op.sharding(node), [x is weight for x in node.inputs]
        terms = self._joining_along(node, next(x for x in factors if x.result is None))
        # The columns are the last axis of the result that only the weights have.
        own = [x for x in factors if [axis is not None for axis in x.operands] == only_weights]
        columns = [self._joining_along(node, factor) for factor in own[-1:]]
        follows = any(self._follows_a_product(*x, terms.deal.units) for x in zip(node.inputs, terms.cuts))
        choices = [terms, *columns] if follows else [*columns, terms]
        return next((choice for choice in choices if choice.deal.units > 1), None)

    def _joining_along(self, node: Node, factor: Factor) -> Joining:
        cuts = factor.operand_specs()
        return Joining(cuts, Deal(math.gcd(*self._limits(node, cuts, factor.result))), factor.result)

    def _lookup(self, node: Node, axis: int) -> Joining | None:
        """The rows travel as floats, which hold any narrow integer exactly."""
        table, indices = node.inputs
        exact = table.dtype.kind == "f" or (table.dtype.itemsize <= 2 and table.dtype is not DType.bool)
        if not exact or table not in self.weights or indices.dtype is DType.uint64:
            return None
        if not 0 < self._least_table <= evaluate(table.size, {}) or table.size == table.shape[axis]:
            return None
        units = self._limit(table, ShardSpec(axis))
        return Joining([ShardSpec(axis), None], Deal(units)) if units > 1 else None

    def _follows_a_product(self, value: Value, cut: ShardSpec | None, units: int) -> bool:
        """Whether a request for a part of this value would reach the weights of an earlier product."""
        pending, seen = [(value, cut, units)], set()
        while pending:
            value, cut, units = pending.pop()
            node = value.node
            if not (cut and node and value is node.outputs[0]) or value in seen or value in self.weights:
                continue
            seen.add(value)
            cuts = node.op.operand_specs(node, cut) or []
            if (units := math.gcd(units, *self._limits(node, cuts, *cut))) > 1:
                if any(each and x is self._weight_of(node) for x, each in zip(node.inputs, cuts)):
                    return True
                pending += [(x, each, units) for x, each in zip(node.inputs, cuts)]
        return False

    def _weight_of(self, node: Node) -> Value | None:
        """The weights of a product that has them on one side."""
        found = [x for x in node.inputs if x in self.weights]
        return found[0] if len(found) == 1 and node.op.factor_along(node, None) else None

    def _limits(self, node: Node, cuts: OperandSpecs, axis: int | None, runs: Size = 1) -> list[int]:
        """The most equal shards that each operand allows, and the op itself along this axis of its result."""
        limits = [self._limit(x, cut) for x, cut in zip(node.inputs, cuts) if cut]
        factor = node.op.factor_along(node, axis)
        return [*limits, _most_shards(factor.size, runs)] if factor and factor.size else limits

    def _limit(self, value: Value, cut: ShardSpec) -> int:
        """Weights are cut where they are stored, so their limits are those of every op on the way there."""
        limits = [_most_shards(value.shape[cut.axis], cut.runs)]
        if value.node and value in self.weights and limits[0] > 1:
            limits += self._limits(value.node, value.node.op.operand_specs(value.node, cut) or [], *cut)
        return math.gcd(*limits)


def regions(graph: Graph) -> list[Region]:
    """A region for each join of a run, in order."""
    division, found = ShardingPropagation(graph), []
    latest: dict[Deal, Region] = {}
    for node in reversed(division.nodes):
        if not (divided := division.cuts_of(node)):
            continue
        cuts, deal = divided
        if node in division.joinings:
            found.append(Region([], deal.units, node.outputs[0], []))
            latest[deal.root] = found[-1]
        region = latest[deal.root]
        region.nodes.insert(0, node)
        for operand, cut in zip(node.inputs, cuts):
            region.held += _held_in_parts(division, operand, cut)
    return found[::-1]


def _held_in_parts(division: ShardingPropagation, value: Value, cut: ShardSpec | None) -> list[Value]:
    if not cut or not value.node:
        return [value] if cut and (value in division.weights or value in division.parts) else []
    cuts = value.node.op.operand_specs(value.node, cut) if value in division.weights else None
    return [x for pair in zip(value.operands, cuts or []) for x in _held_in_parts(division, *pair)]


def _most_shards(size: Size, runs: Size) -> int:
    """Into how many equal shards each run of an axis can be split. With 1 it stays whole."""
    length = exact_quotient(size, runs)
    return length if isinstance(length, int) and length else 1


def _agreed(requests: list[Part | None]) -> ShardSpec | None:
    cuts = {request and request.cut for request in requests}
    return cuts.pop() if len(cuts) == 1 else None


def _weights(graph: Graph, nodes: list[Node]) -> set[Value]:
    depths = dict.fromkeys(graph.params.values(), 0)
    for node in nodes:
        if isinstance(node.op, HostOp) or len(node.outputs) != 1 or not node.outputs[0].type.is_static:
            continue
        depth = 1 + sum(depths.get(x, _DEEPEST_WEIGHT) for x in node.inputs)
        if (node.inputs or isinstance(node.op, Constant)) and depth <= _DEEPEST_WEIGHT:
            depths[node.outputs[0]] = depth
    return set(depths)
