"""Decides which instances of a model a mesh should hold: whole replicas, and one split among nodes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.llm.engine import PIPELINED_CHUNK
from shoal.nn.cache import step_sizes
from shoal.plan.cost.hardware import Cluster, Machine
from shoal.plan.placement import Objective, Plan
from shoal.plan.planner import InsufficientMemory, plan
from shoal.system import format_bytes

_MAX_REPLICA_SLOWDOWN = 8
"""A node this much slower than the fastest would get no requests, so it is not sent the model."""
_MIN_GAIN = 0.1
"""The share of the time that a new split must be predicted to save, to replace one that is loaded."""
_STRATEGY_PHRASES = {
    "single": "runs on one node",
    "pipeline": "is a pipeline of {} nodes",
    "tensor": "is sharded among {} nodes",
    "mix": "is a pipeline of tensor-parallel groups, on {} nodes",
}
_UNLIMITED = 1 << 60


class Blueprint(NamedTuple):
    """An instance to load. `plan` is None for a whole replica."""

    memory: Mapping[int, int]
    """The bytes that it takes on each of its ranks, in the order of its stages."""
    plan: Plan | None = None
    is_optional: bool = False
    """Whether it is kept only if it proves faster at something than a whole replica."""

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for blueprints that differ too little to be worth moving weights for."""
        stages = self.plan and ([len(stage.ranks) for stage in self.plan.chosen.stages], self.plan.objective)
        return *self.memory, repr(stages)


class Deployment(NamedTuple):
    blueprints: list[Blueprint]
    reason: str


class DeploymentPlanner:
    """By default, every node that can hold the model gets a replica, which adds throughput on any link.

    In the memory that is left, one more instance is split among the nodes. It is tensor-parallel if the links
    are fast enough to speed up a token, and otherwise a pipeline, which reads a long prompt on all nodes at
    once. If no node can hold the model, the split instance is the only one.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int], placement: str, local: Machine) -> None:
        self._plan, self._sizes, self._placement = functools.partial(plan, graph), sizes, placement
        alone = self._plan(Cluster((dataclasses.replace(local, memory=_UNLIMITED),)), sizes, placement="0")
        self.whole_bytes = alone.chosen.stages[0].memory_bytes[0]

    def decide(
        self, cluster: Cluster, ranks: Sequence[int], objective: Objective, loaded: Sequence[Blueprint] = ()
    ) -> Deployment:
        """Choose for a cluster of these ranks, or raise an error that says what memory is missing.

        A split instance among those `loaded` is kept, unless another would repay moving the weights.
        """
        loaded = [x for x in loaded if set(x.memory) <= set(ranks)]
        if self._placement != "auto" and len(ranks) > 1:
            try:
                requested = self._plan(cluster, self._sizes, objective, self._placement)
                strategy, count = requested.chosen.strategy, len(requested.chosen.ranks)
                reason = f"As --placement asks, the model {_STRATEGY_PHRASES[strategy].format(count)}."
                return Deployment([_blueprint(requested, ranks)], reason)
            except ShoalError:
                pass  # the nodes that the request needs are not all here
        machines = dict(zip(ranks, cluster.machines))
        if not (holders := [rank for rank, x in machines.items() if x.memory >= self.whole_bytes]):
            split = _or_loaded(_blueprint(self._required_split(cluster, objective), ranks), loaded)
            load = "many requests" if objective == "throughput" else "one request at a time"
            reason = f"No node can hold the model, so it is split among {len(split.memory)}, as suits {load}."
            return Deployment([split], reason)
        fastest = max(machines[rank].device.gigabytes_per_second for rank in holders)
        holders = [
            x
            for x in holders
            if not x or machines[x].device.gigabytes_per_second * _MAX_REPLICA_SLOWDOWN > fastest
        ]
        blueprints = [Blueprint({rank: self.whole_bytes}) for rank in holders]
        reason = f"The whole model runs on {machines[holders[0]].name}"
        if len(holders) > 1:
            reason = f"{len(holders)} nodes hold the whole model each, and share the requests"
        spare = [
            dataclasses.replace(x, memory=x.memory - self.whole_bytes * (n in holders))
            for n, x in machines.items()
        ]
        if len(ranks) > 1 and (extra := self._helpful_split(Cluster(tuple(spare), cluster.links))):
            blueprints.append(_or_loaded(_blueprint(extra, ranks)._replace(is_optional=True), loaded))
        return Deployment(blueprints, f"{reason}.")

    def _required_split(self, cluster: Cluster, objective: Objective) -> Plan:
        try:
            return self._plan(cluster, self._sizes, objective)
        except InsufficientMemory:
            present = sum(machine.memory for machine in cluster.machines)
            lack = (
                f"about {format_bytes(self.whole_bytes - present)} more"
                if present < self.whole_bytes
                else "more"
            )
            raise InsufficientMemory(
                f"waiting for {lack} memory: the model needs {format_bytes(self.whole_bytes)}, and the nodes "
                f"that are here lend {format_bytes(present)}"
            ) from None

    def _helpful_split(self, cluster: Cluster) -> Plan | None:
        aims: list[tuple[Mapping[str, int], Objective]] = [
            (self._sizes, "latency"),
            (step_sizes(PIPELINED_CHUNK, 4 * PIPELINED_CHUNK), "throughput"),
        ]
        for sizes, objective in aims:
            try:
                strategies = ("tensor",) if objective == "latency" else ("pipeline",)
                split = self._plan(cluster, sizes, objective, "auto", strategies)
            except ShoalError:
                continue
            if len(split.chosen.ranks) > 1:
                return split
        return None


def _or_loaded(new: Blueprint, loaded: Sequence[Blueprint]) -> Blueprint:
    for old in loaded:
        if (
            old.plan
            and new.plan
            and (old.is_optional, old.plan.objective) == (new.is_optional, new.plan.objective)
        ):
            before, after = (x.chosen.seconds(x.objective) or math.inf for x in (old.plan, new.plan))
            if after > (1 - _MIN_GAIN) * before:
                return old
    return new


def _blueprint(chosen: Plan, ranks: Sequence[int]) -> Blueprint:
    stages = chosen.chosen.stages
    return Blueprint({ranks[i]: size for x in stages for i, size in zip(x.ranks, x.memory_bytes)}, chosen)
