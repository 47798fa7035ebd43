"""Predicts the time and memory of a placement, and finds the best pipeline cuts for an order of ranks."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shoal.backends import device_traits
from shoal.ir import Array
from shoal.plan.cost.hardware import (
    GIGA,
    SHARED_MEMORY,
    UNKNOWN_LINK,
    Cluster,
    DeviceProfile,
    LinkProfile,
    why_invalid,
    why_unranked,
)
from shoal.plan.graph_costs import GraphProfile
from shoal.plan.partition.pipeline_stages import cheapest_cuts
from shoal.plan.placement import Objective, Placement, RankGroup, StagePlacement, capped_shares, normalised
from shoal.system import format_bytes

_FALLBACK_DEVICE = DeviceProfile("unknown", "uncalibrated", 50.0, 10.0)
"""The profile assumed for a rank that must be used although its own profile has invalid numbers."""
_MESSAGE_OVERHEAD = LinkProfile(5e-5, 0.6, "default")
"""The CPU time that sending or receiving a message takes, expressed as a latency and a bandwidth."""
_TIE_BREAKER = LinkProfile(0.0, 5.0, "uncalibrated")
"""Stands in for an uncalibrated link when cuts are chosen. It is fast, so that balancing the stages comes
first, and sending few bytes only breaks ties."""
_STRAGGLER_FACTOR = 1.05
"""The slowdown of a tensor-parallel group from waiting for its slowest rank at every all-reduce."""
_BALANCE_EXPONENT = 8
"""For throughput, the cuts minimise the sum of the stages' times raised to this power. The slowest stage
dominates that sum, and the others are still evened out. A slow rank gets a little less than its proportional
share, since overestimating its speed costs far more than underestimating it."""


class PlacementCostModel:
    """Predicts the latency, throughput and memory of placements of one graph on one cluster."""

    def __init__(self, profile: GraphProfile, cluster: Cluster) -> None:
        self.profile, self.cluster = profile, cluster
        self.devices = [_FALLBACK_DEVICE if why_invalid(x.device) else x.device for x in cluster.machines]
        self._stage_model = functools.cache(functools.partial(StageCostModel, self))
        self._device_problem = functools.cache(self._check_device)
        self._link_problem = functools.cache(self._check_links)

    def link(self, a: int, b: int) -> LinkProfile:
        """The link between two ranks, or `UNKNOWN_LINK` if its profile has invalid numbers."""
        link = self.cluster.link(a, b)
        return UNKNOWN_LINK if why_invalid(link) else link

    def whole_graph_seconds(self, rank: int) -> float:
        return float(self.profile.compute_seconds(self.devices[rank]).sum())

    def oversubscription(self, ranks: Sequence[int]) -> dict[int, float]:
        """Each rank's slowdown while all of `ranks` compute, if its host has more threads than cores."""
        machines = ((rank, self.cluster.machines[rank]) for rank in ranks)
        on_cpu = {
            rank: x for rank, x in machines if x.host and x.cores > 0 and device_traits(x.device.name).is_host
        }
        threads: Counter[str] = Counter()
        for machine in on_cpu.values():
            threads[machine.host] += min(machine.device.threads, machine.cores)
        slowdowns = {rank: max(threads[x.host] / x.cores, 1) for rank, x in on_cpu.items()}
        return dict.fromkeys(ranks, 1.0) | slowdowns

    def with_shares(self, group: RankGroup, *, by_memory: bool = False, capped: bool = False) -> RankGroup:
        """Fills in each rank's share of a tensor-parallel group's weights, unless the shares are already set.
        They are in proportion to the ranks' speeds, or with `by_memory` to their memory.

        With `capped`, no rank's share of the whole model's weights may exceed its memory.
        """
        if group.shares or len(group.ranks) == 1:
            return group._replace(shares=group.shares or (1.0,))
        memories = [max(self.cluster.machines[rank].memory, 1) for rank in group.ranks]
        speeds = [1 / (self.whole_graph_seconds(rank) + 1e-12) for rank in group.ranks]
        if by_memory or not capped:
            return group._replace(shares=normalised(memories if by_memory else speeds))
        tensor_bytes = self.profile.use_bytes * (self.profile.previous_segments < 0)
        # A rank whose share is 0 stores exactly the tensors that are replicated.
        replicated = tensor_bytes @ self.profile.shard_fractions((1.0, 0.0))[1][1]
        sharded, fixed = tensor_bytes.sum() - replicated, replicated + self.profile.activation_bytes.max()
        return group._replace(shares=capped_shares(speeds, [(x - fixed) / (sharded + 1) for x in memories]))

    def best_cuts(
        self, groups: Sequence[RankGroup], objective: Objective, counts: Array | None = None
    ) -> Iterator[list[int] | None]:
        """Yield the best cuts that fit in memory for a pipeline of the first group, the first two, and so on.

        `counts` gives the number of some item, such as matmuls, before each cut point. Every stage must then
        get at least one such item.
        """
        leaders = [0, *(group.ranks[0] for group in groups)]
        stages = (
            self._stage_cost(group, self.cluster.link(*pair), objective, counts)
            for group, pair in zip(groups, itertools.pairwise(leaders))
        )
        combine = np.add if objective == "latency" else np.logaddexp
        return cheapest_cuts(len(self.profile.cut_points), stages, combine)

    def predict(self, groups: Sequence[RankGroup], cuts: Sequence[int]) -> Placement:
        """The placement, with its times and memory, in which each group runs one stage between these cuts."""
        profile, bounds = self.profile, [0, *cuts, self.profile.num_segments]
        ranks = [rank for group in groups for rank in group.ranks]
        ring = list(itertools.pairwise([0, *(group.ranks[0] for group in groups), 0]))
        hops = [(self.link(*pair), profile.cut_bytes[point]) for pair, point in zip(ring, bounds)]
        problems = [*map(self._device_problem, ranks), *map(self._link_problem, ring)]
        problems += [self._link_problem(group.ranks) for group in groups]
        predictable = not profile.why_unpredictable and not any(is_invalid for is_invalid, _ in problems)
        stages, busy_seconds = [], [nbytes / link.bytes_per_second for link, nbytes in hops]
        latency = sum(link.seconds(nbytes) for link, nbytes in hops)
        all_busy = self.oversubscription(ranks)
        for index, (group, (start, stop)) in enumerate(zip(groups, itertools.pairwise(bounds))):
            model, (link, received) = self._stage_model(group), hops[index]
            seconds = float(model.seconds(stop)[start])
            slowdown = max(all_busy[rank] / x for rank, x in self.oversubscription(group.ranks).items())
            overhead = sum(_message_overhead(*hop) for hop in hops[index : index + 2])
            busy_seconds.append((seconds + overhead) * slowdown)
            latency += seconds
            times = (seconds, float(link.seconds(received))) if predictable else (None, None)
            nodes = int(profile.cut_points[start]), int(profile.cut_points[stop])
            stages.append(StagePlacement(*group, nodes, model.memory(start, stop), int(received), *times))
        shortage = self._memory_shortage(stages)
        objection = shortage or next((reason for _, reason in problems if reason), profile.why_unpredictable)
        totals = (float(latency), float(max(busy_seconds))) if predictable else (None, None)
        return Placement(tuple(stages), totals[0], totals[1], not shortage, objection)

    def _stage_cost(
        self, group: RankGroup, link: LinkProfile, objective: Objective, counts: Array | None
    ) -> Callable[[int], Array]:
        """One stage's cost function for `cheapest_cuts`. The stage receives its inputs over `link`."""
        model, cut_bytes = self._stage_model(group), self.profile.cut_bytes
        counted = np.arange(len(cut_bytes)) if counts is None else counts
        link = _TIE_BREAKER if why_unranked(link) else link
        transfers, overheads = cut_bytes / link.bytes_per_second, _message_overhead(link, cut_bytes)

        def cost(stop: int) -> Array:
            if objective == "latency":
                total = model.seconds(stop) + transfers[:stop]
            else:
                busy = model.seconds(stop) + overheads[:stop] + overheads[stop]
                total = _BALANCE_EXPONENT * np.log(np.maximum(busy, transfers[:stop]) + 1e-12)
            return np.where(model.feasible[:stop, stop] & (counted[:stop] < counted[stop]), total, np.inf)

        return cost

    def _check_device(self, rank: int) -> tuple[bool, str | None]:
        """Whether a rank's device profile has invalid numbers, and why the rank cannot be ranked, if so."""
        reason = self.cluster.why_unranked(rank)
        return self.devices[rank] is _FALLBACK_DEVICE, reason and f"rank {rank} cannot be ranked: {reason}"

    def _check_links(self, ranks: tuple[int, ...]) -> tuple[bool, str | None]:
        """Whether any link among these ranks has invalid numbers, and why one cannot be ranked, if so."""
        links = {pair: self.cluster.link(*pair) for pair in itertools.combinations(ranks, 2)}
        reasons = (
            f"the link between ranks {a} and {b} {reason}"
            for (a, b), link in links.items()
            if (reason := why_unranked(link))
        )
        return any(map(why_invalid, links.values())), next(reasons, None)

    def _memory_shortage(self, stages: Sequence[StagePlacement]) -> str | None:
        for rank, needed in (pair for stage in stages for pair in zip(stage.ranks, stage.memory_bytes)):
            if needed > (memory := self.cluster.machines[rank].memory):
                return f"rank {rank} would need {format_bytes(needed)}, and has {format_bytes(memory)}"
        return None


class StageCostModel:
    """The time and memory that one rank or tensor-parallel group needs for any range of graph segments."""

    def __init__(self, model: PlacementCostModel, group: RankGroup) -> None:
        self._model, self._profile, self._ranks = model, model.profile, group.ranks
        profile, leader = model.profile, model.devices[group.ranks[0]]
        work_fractions, use_fractions = profile.shard_fractions(group.shares)
        self._use_bytes = use_fractions * profile.use_bytes
        node_seconds, slowdowns = np.zeros(len(profile.graph.nodes)), model.oversubscription(group.ranks)
        for rank, fractions in zip(group.ranks, work_fractions):
            device = model.devices[rank]
            seconds = profile.compute_seconds(device) * fractions + profile.launches * device.dispatch_seconds
            node_seconds = np.maximum(node_seconds, seconds * slowdowns[rank])
        self._exit_seconds = profile.cut_bytes / ((leader.copy_gigabytes_per_second or np.inf) * GIGA)
        unfused = leader.dispatch_seconds + profile.cut_bytes / (leader.gigabytes_per_second * GIGA)
        self._entry_seconds = leader.round_trip_seconds + self._exit_seconds + unfused * profile.breaks_fusion
        if len(group.ranks) > 1:
            node_seconds *= _STRAGGLER_FACTOR
            broadcast = _fan_out([model.link(group.ranks[0], rank) for rank in group.ranks[1:]])
            self._entry_seconds += broadcast.seconds(profile.cut_bytes)
            all_reduce_seconds = functools.cache(self._all_reduce_cost())
            for node, nbytes in profile.all_reduce_bytes.items():
                node_seconds[node] += all_reduce_seconds(nbytes)
        self._elapsed = profile.prefix_sums(node_seconds)

    def seconds(self, stop: int) -> Array:
        """The time of a stage that ends at the cut point `stop`, for each cut point where it could start."""
        compute = self._elapsed[stop] - self._elapsed[:stop]
        return np.asarray(compute + self._entry_seconds[:stop] + self._exit_seconds[stop])

    def memory(self, start: int, stop: int) -> tuple[int, ...]:
        """The bytes that each rank needs for the weights, state and activations between two cut points."""
        profile, segments = self._profile, self._profile.use_segments
        first_uses = (profile.previous_segments < start) & (start <= segments) & (segments < stop)
        activations = profile.activation_bytes[start:stop].max()
        return tuple(int(nbytes[first_uses].sum() + activations) for nbytes in self._use_bytes)

    @functools.cached_property
    def feasible(self) -> Array:
        """A matrix whose entry [start, stop] says whether the group can run a stage between those cut points.

        The stage must fit in every rank's memory, and no sharded value may cross either of its ends.
        """
        profile, machines = self._profile, self._model.cluster.machines
        feasible = np.ones((len(profile.cut_points),) * 2, bool)
        distinct = {(x.tobytes(), machines[rank].memory): x for rank, x in zip(self._ranks, self._use_bytes)}
        for (_, memory), use_bytes in distinct.items():
            feasible &= profile.stage_memory(use_bytes) <= memory
        if len(self._ranks) > 1:
            feasible &= ~profile.inside_sharded_region & ~profile.inside_sharded_region[:, None]
        return feasible

    def _all_reduce_cost(self) -> Callable[[int], float]:
        """A function from bytes to the time of an all-reduce, in which each rank sends to every other.

        A back end with no native all-reduce must also end its run and start another.
        """
        ranks, model = self._ranks, self._model
        hosts = {model.cluster.machines[rank].host for rank in ranks}
        on_one_host = len(hosts) == 1 and all(hosts)
        overhead = 0 if on_one_host else 2 * (len(ranks) - 1) * _MESSAGE_OVERHEAD.latency_seconds
        link = (lambda a, b: SHARED_MEMORY) if on_one_host else model.link
        ports = {rank: _fan_out([link(rank, x) for x in ranks if x != rank]) for rank in ranks}

        def seconds(rank: int, nbytes: int) -> float:
            device = model.devices[rank]
            extra_run = 0 if device_traits(device.name).native_all_reduce else device.run_overhead(2 * nbytes)
            return ports[rank].seconds(nbytes) + extra_run

        return lambda nbytes: overhead + max(seconds(rank, nbytes) for rank in ranks)


def _fan_out(links: Sequence[LinkProfile]) -> LinkProfile:
    """The one link that is equivalent to sending the same bytes over each of these, one after another."""
    bandwidth = 1 / sum(1 / link.gigabytes_per_second for link in links)
    return LinkProfile(max(link.latency_seconds for link in links), bandwidth, links[0].calibration)


def _message_overhead(link: LinkProfile, nbytes: Array) -> Array:
    """The CPU time that a message takes at each end of a link, which is at most the transfer's whole time."""
    return np.minimum(_MESSAGE_OVERHEAD.seconds(nbytes), link.seconds(nbytes))
