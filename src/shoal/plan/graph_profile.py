"""A graph as the planner sees it: the work, the weights and the traffic between the places to cut it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.ir import Array, Graph, Node, Value
from shoal.ir.verify import input_dimensions
from shoal.kernels.specs.convolution import POINTS, TAPS
from shoal.ops.convolution import Conv
from shoal.ops.linalg import Matmul
from shoal.ops.views import View
from shoal.plan.cost.cost_model import CostModel, OpCost, UnknownCost, is_dense_3x3, rate, stored
from shoal.plan.cost.hardware import DeviceProfile
from shoal.plan.partition.pipeline_stages import ASSUMED_SIZE, CutPoints
from shoal.plan.partition.tensor_parallel import Region, deal, regions

_MOST_PLACES = 256


class Holding(NamedTuple):
    """A use of a weight or a state. A stage holds it once, however often it uses it."""

    source: Value
    nbytes: int
    stretch: int
    earlier: int
    """The stretch of the use before, or -1."""


class AllReduceCost(NamedTuple):
    node: int
    nbytes: int


class GraphProfile:
    """Stretch s is the nodes between place s and place s + 1. The graph must be `raised`.

    What has no price counts as nothing and a size with no hint as `ASSUMED_SIZE`, so that a graph can still
    be cut when a person or the memory demands it. `declined` then says why no time may be predicted.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.graph, self.line = graph, CutPoints(graph)
        missing = sorted(input_dimensions(graph) - sizes.keys())
        self.declined = f"the dynamic size {missing[0]!r} has no hint" if missing else None
        self.pricer = CostModel(graph, dict.fromkeys(self.line.dimensions, ASSUMED_SIZE) | dict(sizes))
        crossing, splits = self.line.crossing_bytes(self.pricer.sizes), self.line.splits_kernel()
        self.places = _thinned(self.line.places(), crossing * (1 + splits))
        self.crossing, self.splits_kernel = crossing[self.places], splits[self.places]
        self.stretches = len(self.places) - 1
        self._stretch_of = self._stretches()
        self._works = [self._priced(node) for node in graph.nodes]
        self.node_stretches = np.array(list(self._stretch_of.values()), int)
        self.launches = np.array([sum(work.launches for work in works) for works in self._works])
        self.holdings = self._holdings()
        self.held_bytes = np.array([x.nbytes for x in self.holdings], float)
        self.held_at, self.held_before = (
            np.array([(x.stretch, x.earlier) for x in self.holdings], int).reshape(-1, 2).T
        )
        self.live_bytes = self._live_bytes()
        self._seconds: dict[DeviceProfile, Array] = {}

    def work_seconds(self, device: DeviceProfile) -> Array:
        """For each node, without the dispatch of its kernels."""
        if device not in self._seconds:
            price = functools.cache(lambda work: work.elements / rate(work, device))
            self._seconds[device] = np.array([sum(map(price, works)) for works in self._works], float)
        return self._seconds[device]

    def running_total(self, of_nodes: Array) -> Array:
        """At each place, the sum for the nodes before it."""
        return np.cumsum([0.0, *np.bincount(self.node_stretches, of_nodes, self.stretches)])

    @functools.cached_property
    def regions(self) -> list[Region]:
        return regions(self.graph)

    @functools.cached_property
    def joins(self) -> list[AllReduceCost]:
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        return [
            AllReduceCost(
                numbers[x.node] if x.node else 0, self.pricer.count(x.size) * x.dtype.widened.itemsize
            )
            for x in (region.joined for region in self.regions)
        ]

    def memory_between(self, held: Array) -> Array:
        """[start, stop]: what a stage needs, if it has so many bytes of each holding."""
        count = len(self.places)
        steps = np.zeros((count, count))
        np.add.at(steps, (self.held_before + 1, self.held_at + 1), held)
        np.add.at(steps, (self.held_at + 1, self.held_at + 1), -held)
        live = np.maximum.accumulate(np.triu(np.tile([0.0, *self.live_bytes], (count, 1)), 1), 1)
        return np.asarray(steps.cumsum(0).cumsum(1) + live)

    def landmarks(self) -> list[Array]:
        """How many states, and how many products, come before each place."""
        states = set(self.graph.states.values())
        held = np.bincount(self.held_at, [x.source in states for x in self.holdings], self.stretches)
        products = np.array([any(x.kind for x in works) for works in self._works])
        return [np.cumsum([0, *held]), self.running_total(products)]

    def fractions(self, shares: Sequence[float]) -> tuple[Array, Array]:
        """For each rank of a team, its part of every node's work, and of every holding."""
        if len(shares) == 1:
            return np.ones((1, len(self.graph.nodes))), np.ones((1, len(self.holdings)))
        dealt = functools.cache(lambda units: np.divide(deal(units, shares), units))
        parts = np.array([*(dealt(region.units) for region in self.regions), np.ones(len(shares))]).T
        nodes, holdings = self._region_numbers
        return parts[:, nodes], parts[:, holdings]

    @functools.cached_property
    def inside_division(self) -> Array:
        """At each place, whether a cut would pass on a value that a team holds in pieces."""
        inside = np.zeros(len(self.line.nodes) + 1, bool)
        pieces = {node for x in self.regions for node in x.nodes if node is not x.joined.node}
        for value, places in self.line.lives():
            inside[places] |= value.node in pieces
        inside[-1] = False
        return np.asarray(inside[self.places])

    @functools.cached_property
    def _region_numbers(self) -> tuple[list[int], list[int]]:
        """Of each node and each holding. That of one which every rank has whole is -1."""
        numbers = {x: n for n, region in enumerate(self.regions) for x in (*region.nodes, *region.held)}
        return [numbers.get(x, -1) for x in self.graph.nodes], [
            numbers.get(x.source, -1) for x in self.holdings
        ]

    def _priced(self, node: Node) -> list[OpCost]:
        try:
            return self.pricer.works(node)
        except UnknownCost as reason:
            self.declined = self.declined or str(reason)
            return []

    def _stretches(self) -> dict[Node, int]:
        """A node that is off the line goes with the next that is on it."""
        on_line = set(self.line.nodes)
        before = np.cumsum([0, *(node in on_line for node in self.graph.nodes)])[:-1]
        stretches = np.searchsorted(self.places, before, "right") - 1
        return dict(zip(self.graph.nodes, np.minimum(stretches, self.stretches - 1).tolist()))

    def _holdings(self) -> list[Holding]:
        """A product has a packed copy of its weights, so a tied embedding is held twice."""
        uses: defaultdict[tuple[Value, float | None], set[int]] = defaultdict(set)
        for name, state in self.graph.states.items():
            place = np.searchsorted(self.places, self.line.spans[name][0], "right") - 1
            uses[state, None].add(min(int(place), self.stretches - 1))
        beneath: dict[Value, set[Value]] = {x: {x} for x in self.graph.params.values()}
        for node, stretch in self._stretch_of.items():
            sources = [beneath.get(value, set()) for value in node.inputs]
            if node.outputs[0] not in self.line.born:
                is_constant = not node.inputs and self.pricer.is_weight(node.outputs[0])
                beneath |= {x: {x} if is_constant else set().union(*sources) for x in node.outputs}
                continue
            for position, found in enumerate(sources):
                for source in found:
                    uses[source, _packing(node) if position == 1 else None].add(stretch)
        return [
            Holding(source, int(self.pricer.count(source.type.nbytes) * (packing or 1)), stretch, earlier)
            for (source, packing), stretches in uses.items()
            for earlier, stretch in zip([-1, *sorted(stretches)], sorted(stretches))
        ]

    def _live_bytes(self) -> Array:
        """The most that intermediate results take in each stretch."""
        states, end = set(self.graph.states.values()) | set(self.graph.updates.values()), len(self.line.nodes)
        last: dict[Value, int] = {}
        for value, places in self.line.lives():
            owner = stored(value) if isinstance(value.op, View) else value
            last[owner] = max(last.get(owner, 0), places.stop)
        live = np.zeros(end + 1)
        for value, stop in last.items():
            if value not in states and value in self.line.born:
                live[self.line.born[value] : stop] += self.pricer.count(value.type.nbytes)
        return np.asarray(np.maximum.reduceat(live, self.places[:-1]))


def _packing(node: Node) -> float | None:
    """The size of a product's own copy of its weights, over theirs. Winograd's method keeps two forms."""
    if not isinstance(node.op, Matmul | Conv):
        return None
    return 1 + POINTS / TAPS if is_dense_3x3(node) else 1


def _thinned(places: Array, tolls: Array) -> Array:
    """Of each run of neighbours, the place where least crosses."""
    if len(places) <= _MOST_PLACES:
        return places
    runs = np.array_split(places[1:-1], _MOST_PLACES - 2)
    return np.array([places[0], *(run[tolls[run].argmin()] for run in runs), places[-1]])
