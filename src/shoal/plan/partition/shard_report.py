"""Runs the per-op shard chooser on every matmul and convolution of a graph, and collects its decisions."""

from __future__ import annotations

from typing import Any, NamedTuple

from shoal.ir import Graph, Node
from shoal.plan.cost.hardware import Cluster
from shoal.plan.graph_costs import GraphProfile
from shoal.plan.partition.op_sharding import OpSharding, shardable_factors
from shoal.plan.partition.shard_chooser import ShardDecision, ShardWorker, choose_sharding


class ShardDecisions(NamedTuple):
    """Whether and how each matmul and convolution of a graph is sharded over workers."""

    graph: Graph
    ranks: list[int]
    """The rank of each worker. The first is the local one, which runs the rest of the graph."""
    by_node: dict[Node, ShardDecision]

    @property
    def shardings(self) -> dict[Node, OpSharding]:
        return {node: decision.sharding for node, decision in self.by_node.items() if decision.sharding}

    @property
    def saved_seconds(self) -> float:
        return sum((x.local_seconds or 0) - (x.seconds or 0) for x in self.by_node.values())

    def report(self) -> list[dict[str, Any]]:
        return [
            {"op": node.op.name, "operands": [str(x.type) for x in node.inputs], "origin": node.origin}
            | decision.report(self.ranks)
            for node, decision in self.by_node.items()
        ]


def decide_shards(profile: GraphProfile, cluster: Cluster, local: int, *, to_fit: bool) -> ShardDecisions:
    """Decide which ops to shard for speed, given that the rank `local` runs the rest of the graph.

    With `to_fit`, only the ops that are too large for any one machine are considered. An op that makes up a
    fraction of the model may use that fraction of a worker's memory, so that all the shards fit together.
    """
    model, machines = profile.cost_model, cluster.machines
    ranks = [local, *(rank for rank in range(len(machines)) if rank != local)]
    nodes = filter(shardable_factors, profile.cutter.separable_nodes())
    node_bytes = {node: sum(cost.nbytes for cost in model.op_costs(node)) for node in nodes}
    total_bytes = max(sum(node_bytes.values()), profile.use_bytes.sum(), 1)
    threshold = max(machine.memory for machine in machines) if to_fit else 0
    decisions, cache = {}, {}
    for node in (node for node in node_bytes if node_bytes[node] > threshold):
        key = node.op, *((x.type, model.stored_bytes(x), model.is_weight(x)) for x in node.inputs)
        if key not in cache:
            workers = []
            for rank in ranks:
                memory = machines[rank].memory
                if to_fit or rank != local:  # otherwise the local rank is known to hold the whole model
                    memory = int(memory * node_bytes[node] / total_bytes)
                workers.append(ShardWorker(machines[rank].device, memory, cluster.link(local, rank)))
            cache[key] = choose_sharding(node, model, workers)
        decisions[node] = cache[key]
    if (reason := profile.why_unpredictable) and not to_fit:
        decisions = dict.fromkeys(decisions, ShardDecision(None, f"It is not sharded: {reason}."))
    return ShardDecisions(profile.graph, ranks, decisions)
