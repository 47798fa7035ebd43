"""A graph as the planner sees it: the compute, memory and traffic between the points where it can be cut."""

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
from shoal.ops.experts import GroupedMatmul
from shoal.ops.linalg import Matmul
from shoal.ops.views import View
from shoal.plan.cost.cost_model import CostModel, OpCost, UnknownCost, base_value, is_dense_3x3, throughput
from shoal.plan.cost.hardware import DeviceProfile
from shoal.plan.partition.pipeline_stages import ASSUMED_SIZE, GraphCutter
from shoal.plan.partition.tensor_parallel import ShardedRegion, sharded_regions, split_units

_MAX_CUT_POINTS = 256
"""The most cut points that the planner considers, since its search takes time quadratic in their number."""


class TensorUse(NamedTuple):
    """A use of a weight or a state by one segment. A stage stores a tensor once, however often it uses it."""

    tensor: Value
    nbytes: int
    segment: int
    previous_segment: int
    """The last earlier segment that uses the same tensor, or -1 if this use is the first."""


class GraphProfile:
    """The costs of a graph, divided into segments at the points where a pipeline stage may begin or end.

    Segment s is the nodes between cut points s and s + 1. The graph must come from `raise_composites`.

    An op of unknown cost counts as free, and a dynamic size with no hint as `ASSUMED_SIZE`, so that a graph
    can still be cut when the user or a lack of memory demands it. `why_unpredictable` then says why no time
    may be predicted.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.graph, self.cutter = graph, GraphCutter(graph)
        missing = sorted(input_dimensions(graph) - sizes.keys())
        self.why_unpredictable = f"the dynamic size {missing[0]!r} has no hint" if missing else None
        self.cost_model = CostModel(graph, dict.fromkeys(self.cutter.dimensions, ASSUMED_SIZE) | dict(sizes))
        cut_bytes, breaks_fusion = self.cutter.cut_bytes(self.cost_model.sizes), self.cutter.breaks_fusion()
        self.cut_points = _thin_out(self.cutter.cut_points(), cut_bytes * (1 + breaks_fusion))
        self.cut_bytes, self.breaks_fusion = cut_bytes[self.cut_points], breaks_fusion[self.cut_points]
        self.num_segments = len(self.cut_points) - 1
        # A node that depends only on weights belongs to the segment of the next node that depends on inputs.
        positions = np.cumsum([0, *(node.outputs[0] in self.cutter.defined_at for node in graph.nodes)])
        self._node_segments = self._segment_at(positions[:-1])
        self._op_costs = [self._known_costs(node) for node in graph.nodes]
        self.launches = np.array([sum(cost.launches for cost in costs) for costs in self._op_costs])
        self._uses = self._tensor_uses()
        self.use_bytes = np.array([use.nbytes for use in self._uses], float)
        self.use_segments = np.array([use.segment for use in self._uses], int)
        self.previous_segments = np.array([use.previous_segment for use in self._uses], int)
        self.activation_bytes = self._peak_activation_bytes()
        self.compute_seconds = functools.cache(self._compute_seconds)

    def _compute_seconds(self, device: DeviceProfile) -> Array:
        """Each node's time on a device, without the overhead of launching its kernels."""
        seconds = functools.cache(lambda cost: cost.elements / throughput(cost, device))
        return np.array([sum(map(seconds, costs)) for costs in self._op_costs], float)

    def prefix_sums(self, per_node: Array) -> Array:
        """For each cut point, the sum of a per-node quantity over all the nodes before that point."""
        return np.cumsum([0.0, *np.bincount(self._node_segments, per_node, self.num_segments)])

    @functools.cached_property
    def regions(self) -> list[ShardedRegion]:
        return sharded_regions(self.graph)

    @functools.cached_property
    def all_reduce_bytes(self) -> dict[int, int]:
        """The bytes of each all-reduce of tensor parallelism, by the index of the node that it follows."""
        reduced = {region.nodes[-1]: region.reduced for region in self.regions}
        return {
            index: self.cost_model.evaluate(reduced[node].size) * reduced[node].dtype.widened.itemsize
            for index, node in enumerate(self.graph.nodes)
            if node in reduced
        }

    def stage_memory(self, use_bytes: Array) -> Array:
        """A matrix whose entry [start, stop] is the memory that a stage between those cut points needs.

        `use_bytes` gives, for each `TensorUse`, how many bytes of the tensor the rank stores.
        """
        count = len(self.cut_points)
        deltas = np.zeros((count, count))
        np.add.at(deltas, (self.previous_segments + 1, self.use_segments + 1), use_bytes)
        np.add.at(deltas, (self.use_segments + 1, self.use_segments + 1), -use_bytes)
        activations = np.maximum.accumulate(np.triu(np.tile([0.0, *self.activation_bytes], (count, 1)), 1), 1)
        return np.asarray(deltas.cumsum(0).cumsum(1) + activations)

    def state_and_matmul_counts(self) -> list[Array]:
        """Two arrays, which count the states (such as KV caches) and the matmuls before each cut point."""
        states = set(self.graph.states.values())
        used = np.bincount(self.use_segments, [use.tensor in states for use in self._uses], self.num_segments)
        is_matmul = np.array([any(cost.kind for cost in costs) for costs in self._op_costs])
        return [np.cumsum([0, *used]), self.prefix_sums(is_matmul)]

    def shard_fractions(self, shares: Sequence[float]) -> tuple[Array, Array]:
        """The fraction of each node's work, and of each `TensorUse`, that each tensor-parallel rank gets."""
        if len(shares) == 1:
            return np.ones((1, len(self.graph.nodes))), np.ones((1, len(self._uses)))
        of_units = functools.cache(lambda units: np.divide(split_units(units, shares), units))
        fractions = np.array([*(of_units(region.units) for region in self.regions), np.ones(len(shares))]).T
        nodes, uses = self._region_indices
        return fractions[:, nodes], fractions[:, uses]

    @functools.cached_property
    def inside_sharded_region(self) -> Array:
        """For each cut point, whether a value that tensor parallelism leaves sharded is live across it."""
        inside = np.zeros(len(self.cutter.nodes) + 1, bool)
        sharded = {node for region in self.regions for node in region.nodes[:-1]}
        for value, live_range in self.cutter.live_ranges():
            inside[live_range] |= value.node in sharded
        inside[-1] = False
        return np.asarray(inside[self.cut_points])

    @functools.cached_property
    def _region_indices(self) -> tuple[list[int], list[int]]:
        """The index of the sharded region of each node and of each `TensorUse`, or -1 if it is replicated."""
        indices = {x: n for n, region in enumerate(self.regions) for x in (*region.nodes, *region.tensors)}
        return [indices.get(x, -1) for x in self.graph.nodes], [indices.get(x.tensor, -1) for x in self._uses]

    def _known_costs(self, node: Node) -> list[OpCost]:
        try:
            return self.cost_model.op_costs(node)
        except UnknownCost as reason:
            self.why_unpredictable = self.why_unpredictable or str(reason)
            return []

    def _segment_at(self, positions: Array | int) -> Array:
        return np.asarray(np.searchsorted(self.cut_points[:-1], positions, "right") - 1)

    def _tensor_uses(self) -> list[TensorUse]:
        """List which segments use each weight and state.

        A matmul keeps a packed copy of its weights, so a tied embedding counts as two tensors.
        """
        segments: defaultdict[tuple[Value, float | None], set[int]] = defaultdict(set)
        for name, state in self.graph.states.items():
            segments[state, None].add(int(self._segment_at(self.cutter.state_spans[name][0])))
        derived_from: dict[Value, set[Value]] = {x: {x} for x in self.graph.params.values()}
        for node, segment in zip(self.graph.nodes, self._node_segments.tolist()):
            sources = [derived_from.get(value, set()) for value in node.inputs]
            if node.outputs[0] not in self.cutter.defined_at:
                is_constant = not node.inputs and self.cost_model.is_weight(node.outputs[0])
                derived_from |= {x: {x} if is_constant else set().union(*sources) for x in node.outputs}
                continue
            for position, weights in enumerate(sources):
                for weight in weights:
                    segments[weight, _packing_ratio(node) if position == 1 else None].add(segment)
        return [
            TensorUse(x, int(self.cost_model.evaluate(x.type.nbytes) * (ratio or 1)), segment, previous)
            for (x, ratio), users in segments.items()
            for previous, segment in zip([-1, *sorted(users)], sorted(users))
        ]

    def _peak_activation_bytes(self) -> Array:
        """For each segment, the most memory that its live intermediate results take at one time."""
        states, cutter = {*self.graph.states.values(), *self.graph.updates.values()}, self.cutter
        live_until: dict[Value, int] = {}
        for value, live_range in cutter.live_ranges():
            base = base_value(value) if isinstance(value.op, View) else value
            live_until[base] = max(live_until.get(base, 0), live_range.stop)
        live_bytes = np.zeros(len(cutter.nodes) + 1)
        for value, stop in live_until.items():
            if value not in states and value in cutter.defined_at:
                live_bytes[cutter.defined_at[value] : stop] += self.cost_model.evaluate(value.type.nbytes)
        return np.asarray(np.maximum.reduceat(live_bytes, self.cut_points[:-1]))


def _packing_ratio(node: Node) -> float | None:
    """The size of a node's packed copy of its weights relative to the original, or None if it packs none.

    A Winograd convolution keeps its filters both plain and transformed.
    """
    if not isinstance(node.op, Matmul | GroupedMatmul | Conv):
        return None
    return 1 + POINTS / TAPS if is_dense_3x3(node) else 1


def _thin_out(cut_points: Array, costs: Array) -> Array:
    """Reduce the cut points to `_MAX_CUT_POINTS`, keeping the cheapest of each group of neighbours."""
    if len(cut_points) <= _MAX_CUT_POINTS:
        return cut_points
    groups = np.array_split(cut_points[1:-1], _MAX_CUT_POINTS - 2)
    return np.array([cut_points[0], *(group[costs[group].argmin()] for group in groups), cut_points[-1]])
