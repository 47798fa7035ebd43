"""The whole-model planner, which chooses the placement of a graph on a cluster and explains the choice."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.plan import checked_sizes
from shoal.plan.cost.hardware import Cluster
from shoal.plan.graph_costs import GraphProfile
from shoal.plan.partition.op_sharding import shard_ops
from shoal.plan.partition.pipeline_stages import raise_composites
from shoal.plan.partition.shard_report import decide_shards
from shoal.plan.placement import (
    STRATEGIES,
    Objective,
    Placement,
    Plan,
    RankGroup,
    check_request,
    parse_layout,
)
from shoal.plan.placement_cost import PlacementCostModel
from shoal.plan.search import PlacementSearch
from shoal.system import format_bytes

MARGIN = 0.05
"""Predictions are inexact, so a placement on more ranks must save this fraction of the time to be chosen."""
_MAX_ALTERNATIVES = 3
"""The most losing placements of each strategy that a plan's report lists."""
_NOT_REQUESTED = "it was not requested"


class InsufficientMemory(ShoalError):
    """No placement fits in the machines' memory."""


def plan(
    graph: Graph,
    cluster: Cluster,
    sizes: Mapping[str, int] | None = None,
    objective: Objective = "latency",
    placement: str = "auto",
    strategies: Collection[str] = STRATEGIES,
) -> Plan:
    """Choose the best placement among `strategies`, unless `placement` names a strategy or a layout.

    `sizes` gives the dynamic sizes to plan for. If nothing fits, the matmuls and convolutions that are too
    large for any one machine are sharded, and the search runs again.
    """
    if not isinstance(graph, Graph):
        raise ShoalError(f"a plan takes a Graph, and got {type(graph).__name__}: see shoal.load")
    check_request(objective, placement)
    sizes = checked_sizes(sizes)
    profile = GraphProfile(raise_composites(graph), sizes)
    try:
        return _Planner(profile, cluster, objective).decide(placement, strategies, graph)
    except InsufficientMemory:
        if not (oversized := decide_shards(profile, cluster, 0, to_fit=True).shardings):
            raise
    graph = shard_ops(profile.graph, oversized, split_params=True)[0]
    result = _Planner(GraphProfile(graph, sizes), cluster, objective).decide(placement, strategies, graph)
    note = f"To fit, {len(oversized)} of its matmuls and convolutions had to be sharded."
    return dataclasses.replace(result, reason=f"{result.reason} {note}")


def with_op_sharding(base: Plan) -> Plan:
    """Extend a one-device plan by sharding matmuls over the process's other devices, if that is faster."""
    unsharded = base.chosen.latency_seconds
    if base.chosen.strategy != "single" or base.chosen.objection or len(base.cluster.machines) < 2:
        return base
    shards = base.choose_shards()
    if unsharded is None or shards.saved_seconds <= MARGIN * unsharded:
        return base
    used = {shards.ranks[x.worker] for sharding in shards.shardings.values() for x in sharding.shards}
    seconds = unsharded - shards.saved_seconds
    return dataclasses.replace(
        base,
        chosen=dataclasses.replace(base.chosen, latency_seconds=seconds, period_seconds=seconds),
        reason=f"With {len(shards.shardings)} of its matmuls and convolutions sharded, it is predicted to be "
        f"{unsharded / seconds:.2f} times as fast as rank {shards.ranks[0]} alone.",
        left_out={rank: why for rank, why in base.left_out.items() if rank not in used},
        shards=shards,
    )


class _Planner:
    """Picks one of the search's candidate placements, and writes the reasons for the plan's report."""

    def __init__(self, profile: GraphProfile, cluster: Cluster, objective: Objective) -> None:
        self._profile, self._cluster, self._objective = profile, cluster, objective
        self._search = PlacementSearch(PlacementCostModel(profile, cluster), objective)
        self._ranks = tuple(range(len(cluster.machines)))
        self._rankable = [rank for rank in self._ranks if not cluster.why_unranked(rank)]
        self._singles = list(self._search.single(self._ranks))

    def decide(self, request: str, strategies: Collection[str], graph: Graph) -> Plan:
        """The plan for a request, which is `auto`, a strategy or a layout.

        A lone stage runs `graph` itself.
        """
        candidates = list(self._singles)
        if request == "auto":
            if not self._profile.why_unpredictable or not candidates[0].fits:
                for strategy in (name for name in STRATEGIES[1:] if name in strategies):
                    candidates += getattr(self._search, strategy)(self._rankable)
            chosen, reason = self._choose(candidates)
        else:
            chosen, reason = self._requested(request), f"The placement {request!r} was requested."
        cuts = [stage.nodes[0] for stage in chosen.stages[1:]]
        return Plan(
            self._cluster,
            self._objective,
            chosen,
            reason,
            tuple((each, self._why_lost(each, chosen)) for each in self._alternatives(candidates, chosen)),
            {rank: self._why_left_out(rank, request) for rank in self._ranks if rank not in chosen.ranks},
            lambda: self._profile.cutter.split(cuts) if cuts else [graph],
            lambda: decide_shards(self._profile, self._cluster, chosen.ranks[0], to_fit=False),
        )

    def _choose(self, candidates: Sequence[Placement]) -> tuple[Placement, str]:
        """The winner of an automatic choice, and the reason. The first candidate is rank 0 alone."""
        local, unpredictable = candidates[0], self._profile.why_unpredictable
        if not (rankable := [each for each in candidates if not each.objection]):
            if local.fits:
                why = unpredictable or f"rank 0 is the only candidate, and {self._cluster.why_unranked(0)}"
                return local, f"No placements can be compared, so the model runs locally: {why}."
            if fitting := [each for each in candidates if each.fits and each.objection == unpredictable]:
                why = f"No placements can be compared, since {unpredictable}, but {local.objection}"
                return min(fitting, key=lambda x: len(x.ranks)), f"{why}. The fewest ranks that fit are used."
            unranked = [rank for rank in self._ranks[1:] if rank not in self._rankable][:3]
            hint = "".join(f". Rank {x} is left out, as {self._cluster.why_unranked(x)}" for x in unranked)
            raise InsufficientMemory(f"no placement fits: {self._memory_summary()}{hint}")
        chosen = self._best(rankable)
        if len(self._ranks) == 1:
            return chosen, "There is only one device."
        if chosen.strategy == "single":
            why = f"No placement is predicted to be over {MARGIN:.0%} faster than rank {chosen.layout} alone."
        elif singles := [each for each in rankable if each.strategy == "single"]:
            best = self._best(singles)
            speedup = self._seconds(best) / self._seconds(chosen)
            why = f"It is predicted to be {speedup:.2f} times as fast as the best device, rank {best.layout}."
        else:
            why = "No one device can hold the model, and this is the fastest placement that fits."
        return chosen, why

    def _best(self, placements: Sequence[Placement]) -> Placement:
        """Of the placements within `MARGIN` of the fastest, the one with fewest ranks, preferring rank 0."""
        limit = min(map(self._seconds, placements)) / (1 - MARGIN)
        near = [each for each in placements if self._seconds(each) <= limit]
        return min(near, key=lambda each: (len(each.ranks), each.ranks != [0], self._seconds(each)))

    def _requested(self, request: str) -> Placement:
        """The placement for a strategy or a layout that the user named, even if it cannot be ranked."""
        if request in ("single", "mix"):
            if not (candidates := list(getattr(self._search, request)(self._ranks))):
                raise ShoalError(
                    "the placement 'mix' needs three ranks or more, and a model that tensor-parallel groups "
                    "can shard and fit in their memory"
                )
            if not (fitting := [each for each in candidates if each.fits]):
                raise InsufficientMemory(f"no one device can hold the model: {candidates[0].objection}")
            return self._best([each for each in fitting if not each.objection] or fitting[:1])
        if request == "pipeline":
            groups = [RankGroup((rank,)) for rank in self._ranks[: self._profile.num_segments]]
        else:
            groups = [RankGroup(self._ranks)] if request == "tensor" else parse_layout(request)
        self._check_layout(groups, subject := f"the placement {request!r}")
        if len(groups) == 1:
            if not (placement := self._search.one_stage(groups[0])).fits:
                raise InsufficientMemory(f"{subject} does not fit: {placement.objection}")
            return placement
        if pipeline := self._search.balanced_pipeline(groups):
            return pipeline
        raise InsufficientMemory(f"{subject} does not fit with any cuts: {self._memory_summary()}")

    def _check_layout(self, groups: Sequence[RankGroup], subject: str) -> None:
        if len(groups) > self._profile.num_segments:
            raise ShoalError(f"{subject} has more stages than the model can be cut into")
        for group in groups:
            for rank in group.ranks:
                if rank not in self._ranks:
                    raise ShoalError(f"{subject} names rank {rank}, and the last is {self._ranks[-1]}")
                if len(group.ranks) > 1 and not self._cluster.machines[rank].teams:
                    raise ShoalError(f"rank {rank} cannot take part in tensor parallelism")

    def _alternatives(self, candidates: Sequence[Placement], chosen: Placement) -> list[Placement]:
        """The losing placements to report: the best few of each strategy that differ in time.

        Rank 0 alone is always listed, and so is each device that cannot be ranked.
        """
        layouts = {chosen.layout}
        listed: list[Placement] = []
        for each in sorted(candidates, key=lambda x: (x.objection is not None, self._seconds(x))):
            times = [self._seconds(x) for x in listed if x.strategy == each.strategy]
            is_notable = len(times) < _MAX_ALTERNATIVES and self._seconds(each) not in times
            always = each.strategy == "single" and (each.ranks == [0] or each.ranks[0] not in self._rankable)
            if each.layout not in layouts and (is_notable or always):
                layouts.add(each.layout)
                listed.append(each)
        return listed

    def _why_lost(self, placement: Placement, chosen: Placement) -> str:
        if placement.objection or chosen.seconds(self._objective) is None:
            return placement.objection or _NOT_REQUESTED
        ratio = self._seconds(placement) / self._seconds(chosen)
        if ratio > 1.005:
            return f"it takes {ratio:.2f} times as long"
        return f"it saves no more than {MARGIN:.0%}" if ratio >= 1 - MARGIN else _NOT_REQUESTED

    def _why_left_out(self, rank: int, request: str) -> str:
        if request != "auto":
            return _NOT_REQUESTED
        return self._cluster.why_unranked(rank) or self._profile.why_unpredictable or "it gains too little"

    def _seconds(self, placement: Placement) -> float:
        """A placement's time under the objective, which is above 0, and infinite if it is not predicted."""
        seconds = placement.seconds(self._objective)
        return math.inf if seconds is None else max(seconds, 1e-12)

    def _memory_summary(self) -> str:
        memories = [max(machine.memory, 0) for machine in self._cluster.machines]
        return (
            f"the model needs {format_bytes(self._singles[0].stages[0].memory_bytes[0])} of memory, and the "
            f"machines have {format_bytes(sum(memories))} in all, and {format_bytes(max(memories))} at most"
        )
