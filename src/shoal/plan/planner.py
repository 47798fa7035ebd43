"""The whole-model planner: where a graph should run, and why."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.plan import checked_sizes
from shoal.plan.cost.hardware import Cluster
from shoal.plan.graph_profile import GraphProfile
from shoal.plan.partition.op_sharding import shard
from shoal.plan.partition.pipeline_stages import raised
from shoal.plan.partition.shard_decisions import ShardDecisions
from shoal.plan.placement import (
    STRATEGIES,
    Objective,
    Placement,
    Plan,
    RankGroup,
    check_request,
    parse_layout,
)
from shoal.plan.placement_cost import Predictor
from shoal.plan.search import Search
from shoal.system import format_bytes

MARGIN = 0.05
"""Predictions err, so more ranks must promise to save this share of the time."""
_MOST_ALTERNATIVES = 3
"""Of each strategy."""


class NoRoom(ShoalError):
    """No placement fits the machines' memory."""


def plan(
    graph: Graph,
    cluster: Cluster,
    sizes: Mapping[str, int] | None = None,
    objective: Objective = "latency",
    placement: str = "auto",
    strategies: Collection[str] = STRATEGIES,
) -> Plan:
    """The best of `strategies` for these dynamic sizes, unless `placement` names a strategy or a layout."""
    if not isinstance(graph, Graph):
        raise ShoalError(f"a plan takes a Graph, and got {type(graph).__name__}: see shoal.load")
    check_request(objective, placement)
    sizes = checked_sizes(sizes)
    profile = GraphProfile(raised(graph), sizes)
    try:
        return _Planner(profile, cluster, objective, strategies).decide(placement, graph)
    except NoRoom:
        if not (oversized := ShardDecisions.to_fit(profile, cluster).shardings):
            raise
    graph = shard(profile.graph, oversized, own_params=True)[0]
    found = _Planner(GraphProfile(graph, sizes), cluster, objective, strategies).decide(placement, graph)
    why = f"To fit, {len(oversized)} of its products went into shards."
    return dataclasses.replace(found, reason=f"{found.reason} {why}")


def with_shards(found: Plan) -> Plan:
    """A plan for one device of a process, with its products split over the others where that pays."""
    alone = found.chosen.latency_seconds
    if found.chosen.strategy != "single" or found.chosen.objection or len(found.cluster.machines) < 2:
        return found
    shards = found.choose_shards()
    if alone is None or shards.saved_seconds <= MARGIN * alone:
        return found
    used = {shards.ranks[x.worker] for each in shards.shardings.values() for x in each.pieces}
    took = alone - shards.saved_seconds
    return dataclasses.replace(
        found,
        chosen=dataclasses.replace(found.chosen, latency_seconds=took, period_seconds=took),
        reason=f"With {len(shards.shardings)} of its products in shards, it is predicted to be "
        f"{alone / took:.2f} times as fast as rank {shards.ranks[0]} alone.",
        left_out={rank: why for rank, why in found.left_out.items() if rank not in used},
        shards=shards,
    )


class _Planner:
    def __init__(
        self, profile: GraphProfile, cluster: Cluster, objective: Objective, strategies: Collection[str]
    ) -> None:
        self._profile, self._cluster, self._objective = profile, cluster, objective
        self._search = search = Search(Predictor(profile, cluster), objective)
        self._everyone = range(len(cluster.machines))
        self._ranked = [rank for rank in self._everyone if not cluster.why_unranked(rank)]
        self._singles = list(search.single(self._everyone))
        self._splits = [getattr(search, name) for name in STRATEGIES[1:] if name in strategies]

    def decide(self, request: str, whole: Graph) -> Plan:
        candidates = list(self._singles)
        if request == "auto":
            if not self._profile.declined or not candidates[0].fits:
                candidates += (each for split in self._splits for each in split(self._ranked))
            chosen, reason = self._choose(candidates)
        else:
            chosen, reason = self._obey(request), f"The placement {request!r} was asked for."
        cuts, line = [stage.nodes[0] for stage in chosen.stages[1:]], self._profile.line
        return Plan(
            self._cluster,
            self._objective,
            chosen,
            reason,
            tuple((each, self._why_lost(each, chosen)) for each in self._shown(candidates, chosen)),
            {rank: self._why_left_out(rank, request) for rank in self._everyone if rank not in chosen.ranks},
            lambda: line.split(cuts) if cuts else [whole],
            lambda: ShardDecisions.for_speed(self._profile, self._cluster, chosen.ranks[0]),
        )

    def _choose(self, candidates: Sequence[Placement]) -> tuple[Placement, str]:
        local, declined = candidates[0], self._profile.declined
        if not (rankable := [each for each in candidates if not each.objection]):
            if local.fits:
                why = declined or f"rank 0 is the only one in question, and {self._cluster.why_unranked(0)}"
                return local, f"Nothing can be ranked, so the work stays local: {why}."
            if fitting := [each for each in candidates if each.fits and each.objection == declined]:
                why = f"Nothing can be ranked, since {declined}, but {local.objection}"
                return min(
                    fitting, key=lambda each: len(each.ranks)
                ), f"{why}. The fewest ranks that fit take it."
            raise self._no_room()
        chosen = self._best(rankable)
        alone = [each for each in rankable if each.strategy == "single"]
        if chosen.strategy == "single":
            if len(self._everyone) == 1:
                return chosen, "There is only one device."
            return (
                chosen,
                f"No placement is predicted to be over {MARGIN:.0%} faster than rank {chosen.layout} alone.",
            )
        if not alone:
            return chosen, "No one device can hold the model, and this is the fastest placement that fits."
        best = self._best(alone)
        gain = self._seconds(best) / self._seconds(chosen)
        return (
            chosen,
            f"It is predicted to be {gain:.2f} times as fast as the best one device, rank {best.layout}.",
        )

    def _best(self, placements: Sequence[Placement]) -> Placement:
        """Of those about as fast as the fastest, the one with fewest ranks, and if it can be, local."""
        limit = min(map(self._seconds, placements)) / (1 - MARGIN)
        near = [each for each in placements if self._seconds(each) <= limit]
        return min(near, key=lambda each: (len(each.ranks), each.ranks != [0], self._seconds(each)))

    def _obey(self, request: str) -> Placement:
        everyone = tuple(self._everyone)
        if request in ("single", "mix"):
            found = self._singles if request == "single" else list(self._search.mix(everyone))
            if not found:
                raise ShoalError(
                    "a mix needs three ranks or more, and a model that teams can divide and hold"
                )
            if not (fitting := [each for each in found if each.fits]):
                raise NoRoom(f"no one device can hold the model: {found[0].objection}")
            rankable = [each for each in fitting if not each.objection]
            return self._best(rankable) if rankable else fitting[0]
        if request == "pipeline":
            teams = [RankGroup((rank,)) for rank in everyone[: self._profile.stretches]]
        else:
            teams = [RankGroup(everyone)] if request == "tensor" else parse_layout(request)
        self._check(teams, request)
        if len(teams) == 1:
            if not (placement := self._search.team(teams[0])).fits:
                raise NoRoom(f"the placement {request!r} does not fit: {placement.objection}")
            return placement
        if not (pipeline := self._search.balanced(teams)):
            raise NoRoom(f"the placement {request!r} does not fit, however the model is cut: {self._needs()}")
        return pipeline

    def _check(self, teams: Sequence[RankGroup], request: str) -> None:
        if len(teams) > self._profile.stretches:
            raise ShoalError(f"the placement {request!r} has more stages than the model can be cut into")
        for team in teams:
            for rank in team.ranks:
                if rank not in self._everyone:
                    raise ShoalError(
                        f"the placement {request!r} names rank {rank}, and the last is {self._everyone[-1]}"
                    )
                if len(team.ranks) > 1 and not self._cluster.machines[rank].teams:
                    raise ShoalError(f"rank {rank} cannot take part in tensor parallelism")

    def _shown(self, candidates: Sequence[Placement], chosen: Placement) -> list[Placement]:
        """The best few of each strategy that differ in time, and always staying local and the guesses."""
        ordered = sorted(candidates, key=lambda each: (each.objection is not None, self._seconds(each)))
        layouts = {chosen.layout}
        shown: list[Placement] = []
        for each in ordered:
            rivals = [self._seconds(x) for x in shown if x.strategy == each.strategy]
            room = len(rivals) < _MOST_ALTERNATIVES and self._seconds(each) not in rivals
            wanted = each.strategy == "single" and (each.ranks == [0] or each.ranks[0] not in self._ranked)
            if each.layout not in layouts and (room or wanted):
                layouts.add(each.layout)
                shown.append(each)
        return shown

    def _why_lost(self, placement: Placement, chosen: Placement) -> str:
        if placement.objection or chosen.seconds(self._objective) is None:
            return placement.objection or "it was not asked for"
        ratio = self._seconds(placement) / self._seconds(chosen)
        if ratio > 1.005:
            return f"it takes {ratio:.2f} times as long"
        return f"it saves no more than {MARGIN:.0%}" if ratio >= 1 - MARGIN else "it was not asked for"

    def _why_left_out(self, rank: int, request: str) -> str:
        if request != "auto":
            return "it was not asked for"
        return self._cluster.why_unranked(rank) or self._profile.declined or "it would not pay to use it"

    def _seconds(self, placement: Placement) -> float:
        seconds = placement.seconds(self._objective)
        return math.inf if seconds is None else max(seconds, 1e-12)

    def _no_room(self) -> NoRoom:
        unranked = [rank for rank in self._everyone[1:] if rank not in self._ranked]
        hint = "".join(f". Rank {x} is left out, as {self._cluster.why_unranked(x)}" for x in unranked[:3])
        return NoRoom(f"no placement fits: {self._needs()}{hint}")

    def _needs(self) -> str:
        memories = [max(machine.memory, 0) for machine in self._cluster.machines]
        return (
            f"the model needs {format_bytes(self._singles[0].stages[0].memory_bytes[0])} of memory, and the "
            f"machines have {format_bytes(sum(memories))} in all, and {format_bytes(max(memories))} at most"
        )
