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
from typing import Literal, NamedTuple

from shoal.ir import DType, Graph, Node, Value
from shoal.ir.rewrite import live_nodes
from shoal.ir.sizes import evaluate
from shoal.ops.control_flow import HostOp
from shoal.ops.convolution import Conv
from shoal.ops.creation import Constant
from shoal.ops.indexing import Gather
from shoal.plan.partition.tensor_parallel.shard_spec import Cuts, ShardSpec, finest, inner_cuts, operand_cuts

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
    """How a node's whole result comes from parts: as the sum of `terms`, as `columns` side by side, or from
    a `lookup` in whichever rank's rows of a table."""

    kind: Literal["terms", "columns", "lookup"]
    cuts: Cuts
    deal: Deal
    axis: int = 0
    """The result's axis of columns."""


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

    def cuts_of(self, node: Node) -> tuple[Cuts, Deal] | None:
        """How a divided node takes its operands."""
        if joining := self.joinings.get(node):
            return joining.cuts, joining.deal
        if part := self.parts.get(node.outputs[0]):
            return operand_cuts(node, part.cut) or [], part.deal
        return None

    def _walk(self, whole: Iterable[Value]) -> None:
        wanted: defaultdict[Value, list[Part | None]] = defaultdict(list, {x: [None] for x in whole})
        for node in reversed(self.nodes):
            if (result := node.outputs[0]) in self.weights:
                continue
            cut = _agreed(wanted[result]) if len(node.outputs) == 1 else None
            if cut and (cuts := operand_cuts(node, cut)) is not None:
                self._divide(result, wanted[result], self._limits(node, cuts))
            if result not in self.parts and (joining := self._joining(node)):
                self.joinings[node] = joining
            cuts, deal = self.cuts_of(node) or ([None] * len(node.inputs), Deal(1))
            for operand, cut in zip(node.inputs, cuts):
                wanted[operand].append(cut and Part(cut, deal))
        for state in self.graph.states.values():
            if _agreed(wanted[state]):
                self._divide(state, wanted[state], [])

    def _divide(self, value: Value, requests: list[Part | None], limits: list[int]) -> None:
        first, *others = filter(None, requests)
        if first.deal.admit(limits, [other.deal for other in others]):
            self.parts[value] = first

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
        side = 1 if weight is node.inputs[1] else 0
        axis = 1 if isinstance(node.op, Conv) and side else result.ndim - 2 + side
        inner, outer = inner_cuts(node) or [], operand_cuts(node, ShardSpec(axis)) or []
        terms = Joining("terms", inner, Deal(math.gcd(*self._limits(node, inner))))
        columns = Joining("columns", outer, Deal(math.gcd(*self._limits(node, outer))), axis)
        follows = self._follows_a_product(node.inputs[1 - side], inner[1 - side], terms.deal.units)
        choices = (terms, columns) if follows else (columns, terms)
        return next((choice for choice in choices if choice.deal.units > 1), None)

    def _lookup(self, node: Node, axis: int) -> Joining | None:
        """The rows travel as floats, which hold any narrow integer exactly."""
        table, indices = node.inputs
        exact = table.dtype.kind == "f" or (table.dtype.itemsize <= 2 and table.dtype is not DType.bool)
        if not exact or table not in self.weights or indices.dtype is DType.uint64:
            return None
        if not 0 < self._least_table <= evaluate(table.size, {}) or table.size == table.shape[axis]:
            return None
        units = self._limit(table, ShardSpec(axis))
        return Joining("lookup", [ShardSpec(axis), None], Deal(units)) if units > 1 else None

    def _follows_a_product(self, value: Value, cut: ShardSpec | None, units: int) -> bool:
        """Whether a request for a part of this value would reach the weights of an earlier product."""
        pending, seen = [(value, cut, units)], set()
        while pending:
            value, cut, units = pending.pop()
            if not cut or not (node := value.node) or value in seen or value in self.weights:
                continue
            seen.add(value)
            cuts = operand_cuts(node, cut) or []
            if (units := math.gcd(units, *self._limits(node, cuts))) > 1:
                if any(each and x is self._weight_of(node) for x, each in zip(node.inputs, cuts)):
                    return True
                pending += [(x, each, units) for x, each in zip(node.inputs, cuts)]
        return False

    def _weight_of(self, node: Node) -> Value | None:
        """The weights of a product that has them on one side."""
        found = [x for x in node.inputs if x in self.weights] if inner_cuts(node) else []
        return found[0] if len(found) == 1 else None

    def _limits(self, node: Node, cuts: Cuts) -> list[int]:
        return [self._limit(x, cut) for x, cut in zip(node.inputs, cuts) if cut]

    def _limit(self, value: Value, cut: ShardSpec) -> int:
        """Weights are cut where they are stored, so their limits are those of every op on the way there."""
        limits = [finest(value, cut)]
        if value.node and value in self.weights and limits[0] > 1:
            limits += self._limits(value.node, operand_cuts(value.node, cut) or [])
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
    cuts = operand_cuts(value.node, cut) if value in division.weights else None
    return [x for pair in zip(value.operands, cuts or []) for x in _held_in_parts(division, *pair)]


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
