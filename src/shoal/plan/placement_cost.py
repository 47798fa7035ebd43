"""The time and the memory of a placement, and the cuts that suit a given order of teams."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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
    why_unranked,
    why_unusable,
)
from shoal.plan.graph_profile import GraphProfile
from shoal.plan.partition.pipeline_stages import cheapest_cuts
from shoal.plan.placement import Assignment, Objective, Placement, RankGroup, normalised, shares_within
from shoal.system import format_bytes

_STAND_IN = DeviceProfile("unknown", "uncalibrated", 50.0, 10.0)
"""For a rank that must be used although its figures are not numbers to compute with."""
_HANDLING = LinkProfile(5e-5, 0.6, "default")
"""What a message takes of the processor at each end, if the link itself takes as much."""
_TIE_BREAKER = LinkProfile(0.0, 5.0, "uncalibrated")
"""For cutting across an unknown link: few bytes should cross, but the balance comes first."""
_STRAGGLING = 1.05
"""At each join a team waits for whichever rank was slow this time."""
_BALANCE = 8
"""The sum of the stages' times to this power follows the slowest, and evens out the rest. It gives a slow
rank a little less than its due, since an error in its figures costs far more one way than the other."""


class _Fault(NamedTuple):
    is_unusable: bool
    why_unranked: str | None


class Predictor:
    def __init__(self, profile: GraphProfile, cluster: Cluster) -> None:
        self.profile, self.cluster = profile, cluster
        self.costs = functools.cache(functools.partial(TeamCosts, self))
        self._devices = [_STAND_IN if why_unusable(x.device) else x.device for x in cluster.machines]
        self._device_fault = functools.cache(self._find_device_fault)
        self._link_fault = functools.cache(self._find_link_fault)

    def device(self, rank: int) -> DeviceProfile:
        return self._devices[rank]

    def link(self, a: int, b: int) -> LinkProfile:
        figures = self.cluster.link(a, b)
        return UNKNOWN_LINK if why_unusable(figures) else figures

    def alone_seconds(self, rank: int) -> float:
        return float(self.profile.work_seconds(self.device(rank)).sum())

    def crowding(self, busy: Sequence[int]) -> dict[int, float]:
        """How much slower each is while they all work, if its host has fewer cores than they want."""
        machines = ((rank, self.cluster.machines[rank]) for rank in busy)
        sharing = {
            rank: x for rank, x in machines if x.host and x.cores > 0 and device_traits(x.device.name).is_host
        }
        threads: Counter[str] = Counter()
        for machine in sharing.values():
            threads[machine.host] += min(machine.device.threads, machine.cores)
        return dict.fromkeys(busy, 1.0) | {
            rank: max(threads[x.host] / x.cores, 1) for rank, x in sharing.items()
        }

    def with_shares(
        self, team: RankGroup, *, by_memory: bool = False, whole_model: bool = False
    ) -> RankGroup:
        """By speed. A team that holds the whole model keeps within the memory of each rank."""
        if team.shares or len(team.ranks) == 1:
            return team._replace(shares=team.shares or (1.0,))
        memories = [max(self.cluster.machines[rank].memory, 1) for rank in team.ranks]
        speeds = [1 / (self.alone_seconds(rank) + 1e-12) for rank in team.ranks]
        if by_memory or not whole_model:
            return team._replace(shares=normalised(memories if by_memory else speeds))
        held = self.profile.held_bytes * (self.profile.held_before < 0)
        replicated = held @ self.profile.fractions((1.0, 0.0))[1][1]
        divided, whole = held.sum() - replicated, replicated + self.profile.live_bytes.max()
        return team._replace(shares=shares_within(speeds, [(x - whole) / (divided + 1) for x in memories]))

    def cuts(
        self, teams: Sequence[RankGroup], objective: Objective, landmarks: Array | None = None
    ) -> Iterator[list[int] | None]:
        """For the first team, the first two and so on: the best places to cut, within each rank's memory.

        With `landmarks`, a count of something before each place, every stage gets one at least.
        """
        leaders = [0, *(team.ranks[0] for team in teams)]
        stages = (
            self._stage_cost(team, self.cluster.link(*pair), objective, landmarks)
            for team, pair in zip(teams, itertools.pairwise(leaders))
        )
        return cheapest_cuts(
            len(self.profile.places), stages, np.add if objective == "latency" else np.logaddexp
        )

    def placement(self, teams: Sequence[RankGroup], cuts: Sequence[int]) -> Placement:
        profile, bounds = self.profile, [0, *cuts, self.profile.stretches]
        ranks, ring = [rank for team in teams for rank in team.ranks], [0, *(x.ranks[0] for x in teams), 0]
        hops = [
            (self.link(*pair), profile.crossing[at]) for pair, at in zip(itertools.pairwise(ring), bounds)
        ]
        faults = [self._device_fault(rank) for rank in ranks]
        faults += [self._link_fault(pair) for pair in itertools.pairwise(ring)]
        faults += [self._link_fault(team.ranks) for team in teams]
        known = not profile.declined and not any(unusable for unusable, _ in faults)
        stages, busy = [], [nbytes / link.gigabytes_per_second / GIGA for link, nbytes in hops]
        latency = sum(link.seconds(nbytes) for link, nbytes in hops)
        together = self.crowding(ranks)
        for number, (team, (start, stop)) in enumerate(zip(teams, itertools.pairwise(bounds))):
            costs, (link, received) = self.costs(team), hops[number]
            seconds = float(costs.seconds(stop)[start])
            crowding = max(together[rank] / apart for rank, apart in self.crowding(team.ranks).items())
            busy.append((seconds + sum(_handling(*hop) for hop in hops[number : number + 2])) * crowding)
            latency += seconds
            times = (seconds, float(link.seconds(received))) if known else (None, None)
            nodes = int(profile.places[start]), int(profile.places[stop])
            stages.append(Assignment(*team, nodes, costs.memory(start, stop), int(received), *times))
        shortage = self._shortage(stages)
        return Placement(
            tuple(stages),
            float(latency) if known else None,
            float(max(busy)) if known else None,
            not shortage,
            shortage or next((reason for _, reason in faults if reason), profile.declined),
        )

    def _stage_cost(
        self, team: RankGroup, link: LinkProfile, objective: Objective, landmarks: Array | None
    ) -> Callable[[int], Array]:
        costs, crossing = self.costs(team), self.profile.crossing
        passed = np.arange(len(crossing)) if landmarks is None else landmarks
        link = _TIE_BREAKER if why_unranked(link) else link
        transfers = crossing / (link.gigabytes_per_second * GIGA)
        handling = _handling(link, crossing)

        def cost(stop: int) -> Array:
            if objective == "latency":
                total = costs.seconds(stop) + transfers[:stop]
            else:
                own = costs.seconds(stop) + handling[:stop] + handling[stop]
                total = _BALANCE * np.log(np.maximum(own, transfers[:stop]) + 1e-12)
            return np.where(costs.possible[:stop, stop] & (passed[:stop] < passed[stop]), total, np.inf)

        return cost

    def _find_device_fault(self, rank: int) -> _Fault:
        reason = self.cluster.why_unranked(rank)
        unusable = why_unusable(self.cluster.machines[rank].device)
        return _Fault(bool(unusable), reason and f"rank {rank} cannot be ranked: {reason}")

    def _find_link_fault(self, ranks: tuple[int, ...]) -> _Fault:
        """The worst of those between any two of these."""
        links = {pair: self.cluster.link(*pair) for pair in itertools.combinations(ranks, 2)}
        reasons = (
            f"the link between ranks {a} and {b} {why}"
            for (a, b), x in links.items()
            if (why := why_unranked(x))
        )
        return _Fault(any(map(why_unusable, links.values())), next(reasons, None))

    def _shortage(self, stages: Sequence[Assignment]) -> str | None:
        for rank, needed in (pair for stage in stages for pair in zip(stage.ranks, stage.memory_bytes)):
            if needed > (memory := self.cluster.machines[rank].memory):
                return f"rank {rank} would need {format_bytes(needed)}, and has {format_bytes(memory)}"
        return None


class TeamCosts:
    """What one team would take for any run of stretches."""

    def __init__(self, predictor: Predictor, team: RankGroup) -> None:
        self._predictor, self._profile, self._team = predictor, predictor.profile, team
        profile, leader = self._profile, predictor.device(team.ranks[0])
        works, holdings = profile.fractions(team.shares)
        self._held = holdings * profile.held_bytes
        slowest, crowding = np.zeros(len(profile.graph.nodes)), predictor.crowding(team.ranks)
        for rank, parts in zip(team.ranks, works):
            device = predictor.device(rank)
            own = profile.work_seconds(device) * parts + profile.launches * device.dispatch_seconds
            slowest = np.maximum(slowest, own * crowding[rank])
        self._leaving = profile.crossing / ((leader.copy_gigabytes_per_second or np.inf) * GIGA)
        split_kernel = leader.dispatch_seconds + profile.crossing / (leader.gigabytes_per_second * GIGA)
        self._entering = leader.round_trip_seconds + self._leaving + split_kernel * profile.splits_kernel
        if len(team.ranks) > 1:
            slowest *= _STRAGGLING
            port = _in_turn([predictor.link(team.ranks[0], rank) for rank in team.ranks[1:]])
            self._entering += port.latency_seconds + profile.crossing / port.gigabytes_per_second / GIGA
            joining = functools.cache(self._joining())
            for join in profile.joins:
                slowest[join.node] += joining(join.nbytes)
        self._total = profile.running_total(slowest)

    def seconds(self, stop: int) -> Array:
        """From each place before `stop`."""
        return np.asarray(
            self._total[stop] - self._total[:stop] + self._entering[:stop] + self._leaving[stop]
        )

    def memory(self, start: int, stop: int) -> tuple[int, ...]:
        profile = self._profile
        first_uses = (profile.held_before < start) & (start <= profile.held_at) & (profile.held_at < stop)
        live = profile.live_bytes[start:stop].max()
        return tuple(int(held[first_uses].sum() + live) for held in self._held)

    @functools.cached_property
    def possible(self) -> Array:
        """[start, stop]: whether every rank can hold those stretches."""
        profile, machines = self._profile, self._predictor.cluster.machines
        possible = np.ones((len(profile.places),) * 2, bool)
        alike = {
            (held.tobytes(), machines[rank].memory): held for rank, held in zip(self._team.ranks, self._held)
        }
        for (_, memory), held in alike.items():
            possible &= profile.memory_between(held) <= memory
        if len(self._team.ranks) > 1:
            possible &= ~profile.inside_division & ~profile.inside_division[:, None]
        return possible

    def _joining(self) -> Callable[[int], float]:
        """Each rank sends its row to each of the others. Without a native all-reduce, that ends a run."""
        ranks, predictor = self._team.ranks, self._predictor
        hosts = {predictor.cluster.machines[rank].host for rank in ranks}
        is_shared = len(hosts) == 1 and all(hosts)
        handling = 0 if is_shared else 2 * (len(ranks) - 1) * _HANDLING.latency_seconds
        link = (lambda a, b: SHARED_MEMORY) if is_shared else predictor.link
        ports = {rank: _in_turn([link(rank, x) for x in ranks if x != rank]) for rank in ranks}

        def seconds(rank: int, nbytes: int) -> float:
            device = predictor.device(rank)
            extra_run = 0 if device_traits(device.name).native_all_reduce else device.run_seconds(2 * nbytes)
            return ports[rank].seconds(nbytes) + extra_run

        return lambda nbytes: handling + max(seconds(rank, nbytes) for rank in ranks)


def _in_turn(links: Sequence[LinkProfile]) -> LinkProfile:
    """Sending the same bytes over each of these, through one port."""
    rate = 1 / sum(1 / link.gigabytes_per_second for link in links)
    return LinkProfile(max(link.latency_seconds for link in links), rate, links[0].calibration)


def _handling(link: LinkProfile, nbytes: Array) -> Array:
    own, whole = (x.latency_seconds + nbytes / (x.gigabytes_per_second * GIGA) for x in (_HANDLING, link))
    return np.minimum(own, whole)
