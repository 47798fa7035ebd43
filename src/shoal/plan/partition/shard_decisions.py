"""The shard chooser's verdicts on all the products of a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shoal.ir import Graph, Node
from shoal.plan.cost.hardware import Cluster
from shoal.plan.graph_profile import GraphProfile
from shoal.plan.partition.op_sharding import Sharding, splits
from shoal.plan.partition.shard_chooser import ShardDecision, ShardWorker, choose


@dataclass(frozen=True)
class ShardDecisions:
    graph: Graph
    ranks: list[int]
    """Of the workers. The home comes first."""
    choices: dict[Node, ShardDecision]

    @staticmethod
    def for_speed(profile: GraphProfile, cluster: Cluster, home: int) -> ShardDecisions:
        return _chosen(profile, cluster, home)

    @staticmethod
    def to_fit(profile: GraphProfile, cluster: Cluster) -> ShardDecisions:
        """Of only those products that are too large for any one machine."""
        largest = max(machine.memory for machine in cluster.machines)
        return _chosen(profile, cluster, 0, largest)

    @property
    def shardings(self) -> dict[Node, Sharding]:
        return {node: choice.sharding for node, choice in self.choices.items() if choice.sharding}

    @property
    def saved_seconds(self) -> float:
        return sum((x.home_seconds or 0) - (x.seconds or 0) for x in self.choices.values())

    def report(self) -> list[dict[str, Any]]:
        return [
            {"op": node.op.name, "operands": [str(x.type) for x in node.inputs], "origin": node.origin}
            | choice.report(self.ranks)
            for node, choice in self.choices.items()
        ]


def _chosen(
    profile: GraphProfile, cluster: Cluster, home: int, larger_than: int | None = None
) -> ShardDecisions:
    """Each product may take of a worker's memory the part that it is of the model, so that all fit."""
    to_fit = larger_than is not None
    ranks = [home, *(rank for rank in range(len(cluster.machines)) if rank != home)]
    needs = {x: _bytes(profile, x) for x in profile.line.separable() if splits(x)}
    whole = max(sum(needs.values()), profile.held_bytes.sum(), 1)
    choices, alike = {}, {}
    for node, nbytes in ((node, nbytes) for node, nbytes in needs.items() if nbytes > (larger_than or 0)):
        key = (
            node.op,
            *((x.type, profile.pricer.stored_bytes(x), profile.pricer.is_weight(x)) for x in node.inputs),
        )
        if key not in alike:
            workers = []
            for rank in ranks:
                machine, is_settled = cluster.machines[rank], rank == home and not to_fit
                memory = machine.memory if is_settled else int(machine.memory * nbytes / whole)
                workers.append(ShardWorker(machine.device, memory, cluster.link(home, rank)))
            alike[key] = choose(node, profile.pricer, workers)
        choices[node] = alike[key]
    if profile.declined and not to_fit:
        choices = dict.fromkeys(choices, ShardDecision(None, f"It stays local: {profile.declined}."))
    return ShardDecisions(profile.graph, ranks, choices)


def _bytes(profile: GraphProfile, node: Node) -> float:
    return sum(work.nbytes for work in profile.pricer.works(node))
