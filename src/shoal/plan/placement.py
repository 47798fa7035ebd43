"""What the planner decides, and the text in which a person overrides it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.plan.cost.hardware import Cluster
from shoal.plan.partition.shard_decisions import ShardDecisions

Objective: TypeAlias = Literal["latency", "throughput"]

OBJECTIVES = ("latency", "throughput")
STRATEGIES = ("single", "pipeline", "tensor", "mix")

_MEMBER = re.compile(r"\s*(\d{1,6})\s*(?::\s*(\d{1,9}(?:\.\d{1,9})?)\s*)?", re.ASCII)


class RankGroup(NamedTuple):
    """The ranks that run one stage together. Without shares, they get them by speed."""

    ranks: tuple[int, ...]
    shares: tuple[float, ...] = ()


@dataclass(frozen=True)
class Assignment:
    """A stage, and who runs it."""

    ranks: tuple[int, ...]
    shares: tuple[float, ...]
    """Each rank's part of the work that tensor parallelism divides."""
    nodes: tuple[int, int]
    """The stage's first node and the one after its last, among those that depend on inputs or state."""
    memory_bytes: tuple[int, ...]
    received_bytes: int
    seconds: float | None
    """Of its run, with its joins."""
    transfer_seconds: float | None
    """Of what it receives."""


@dataclass(frozen=True)
class Placement:
    """Stages in their order. The times are None where they would be guesses."""

    stages: tuple[Assignment, ...]
    latency_seconds: float | None
    """From the inputs on rank 0 to the outputs there."""
    period_seconds: float | None
    """Between the results of a stream of inputs."""
    fits: bool = True
    objection: str | None = None
    """Why it cannot be ranked."""

    @property
    def ranks(self) -> list[int]:
        return [rank for stage in self.stages for rank in stage.ranks]

    @property
    def strategy(self) -> str:
        return STRATEGIES[(len(self.stages) > 1) + 2 * (len(self.ranks) > len(self.stages))]

    @property
    def layout(self) -> str:
        """As `parse_layout` reads it."""
        return ",".join("+".join(map(str, stage.ranks)) for stage in self.stages)

    def seconds(self, objective: Objective) -> float | None:
        return self.latency_seconds if objective == "latency" else self.period_seconds

    def report(self) -> dict[str, Any]:
        return {"strategy": self.strategy, "layout": self.layout} | dataclasses.asdict(self)


@dataclass(frozen=True)
class Plan:
    cluster: Cluster
    objective: Objective
    chosen: Placement
    reason: str
    alternatives: tuple[tuple[Placement, str], ...]
    """Each with why it lost, best first."""
    left_out: dict[int, str]
    graphs: Callable[[], list[Graph]] = dataclasses.field(repr=False, compare=False)
    """Builds the graph of each stage."""
    choose_shards: Callable[[], ShardDecisions] = dataclasses.field(repr=False, compare=False)
    """What the shard chooser makes of each product, if the rest of the graph is on the first rank."""
    shards: ShardDecisions | None = None
    """Those choices, where they are part of the plan."""

    def report(self) -> dict[str, Any]:
        machines, link = self.cluster.machines, self.cluster.link
        return {
            "objective": self.objective,
            "placement": self.chosen.report(),
            "reason": self.reason,
            "alternatives": [each.report() | {"lost": why} for each, why in self.alternatives],
            "machines": [
                {
                    "rank": rank,
                    "name": machine.name,
                    "memory_bytes": machine.memory,
                    "device": {key: x for key, x in vars(machine.device).items() if key != "samples"},
                    "link": vars(link(0, rank)) if rank else None,
                    "left_out": self.left_out.get(rank),
                }
                for rank, machine in enumerate(machines)
            ],
        }


def check_request(objective: object, placement: object) -> None:
    if objective not in OBJECTIVES:
        raise ShoalError(f"the objective must be {' or '.join(OBJECTIVES)}, and it is {objective!r}")
    if placement not in ("auto", *STRATEGIES):
        parse_layout(placement)


def parse_layout(text: object) -> list[RankGroup]:
    """Commas part the stages and `+` the ranks of a team, each of which may have a share: `0:2+1:1,2`."""
    teams = []
    for stage in text.split(",") if isinstance(text, str) else [""]:
        members = [found for member in stage.split("+") if (found := _MEMBER.fullmatch(member))]
        if len(members) != stage.count("+") + 1:
            raise ShoalError(
                f"the placement must be auto, {', '.join(STRATEGIES)} or ranks such as 0+1,2, "
                f"and it is {text!r}"
            )
        shares = [float(found[2]) for found in members if found[2]]
        if shares and (len(shares) < len(members) or not all(shares)):
            raise ShoalError(
                f"in the placement {text!r}, give each rank of {stage!r} a share above 0, or none"
            )
        teams.append(RankGroup(tuple(int(found[1]) for found in members), normalised(shares)))
    ranks = [rank for team in teams for rank in team.ranks]
    if len(set(ranks)) < len(ranks):
        raise ShoalError(f"the placement {text!r} names a rank twice")
    if 0 in ranks[1:]:
        raise ShoalError(f"in the placement {text!r}, rank 0 must come first, or be left out")
    return teams


def normalised(amounts: Sequence[float]) -> tuple[float, ...]:
    return tuple(round(float(amount / sum(amounts)), 12) for amount in amounts)


def shares_within(speeds: Sequence[float], limits: Sequence[float]) -> tuple[float, ...]:
    """Shares by speed, none above its limit. If the limits sum to less than 1, all are over alike."""
    limits = [max(limit, 0) for limit in limits]
    if sum(limits) <= 1:
        return normalised(limits if any(limits) else speeds)
    shares, left = [0.0] * len(speeds), 1.0
    waiting = sorted(range(len(speeds)), key=lambda each: limits[each] / speeds[each])
    for place, each in enumerate(waiting):
        shares[each] = min(left * speeds[each] / sum(speeds[x] for x in waiting[place:]), limits[each])
        left -= shares[each]
    return normalised(shares)
