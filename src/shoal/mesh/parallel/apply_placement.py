"""Planning and loading a graph on a mesh's ranks, and planning again when ranks are lost or return."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import RankLostError
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.plan.partition.pipeline_stages import cut
from shoal.plan.placement import Objective, Plan, RankGroup, check_request
from shoal.plan.planner import plan

_RETURN_INTERVAL_SECONDS = 30.0
"""Returning nodes are taken in at most this often, so that one which keeps flapping cannot stall the work."""


def compile_on_mesh(
    client: WorkerClient,
    graph: Graph,
    sizes: Mapping[str, int] | None,
    placement: str | None,
    objective: Objective = "latency",
    current: Pipeline | None = None,
) -> Pipeline:
    """Partition a graph across the live ranks and load it, starting over whenever a rank is lost.

    `current` is a working pipeline of the graph, which is kept if the planner chooses its ranks again.
    """
    check_request(objective, "auto" if placement is None else placement)
    while True:
        for rank in client.new_ranks:
            with contextlib.suppress(RankLostError):
                client.greet(rank)
        ranks = client.live_ranks
        if len(ranks) < client.group.world and placement not in (None, "single", "pipeline", "tensor"):
            # An explicit layout or `mix` may need ranks that have been lost, so let the planner choose.
            placement = "auto"
        # A node started with --stage holds one stage of the equal-FLOPs partition, so that one must be used.
        has_fixed = any(client.nodes[rank].role == "fixed" for rank in ranks)
        try:
            if placement is None or (has_fixed and placement in ("auto", "pipeline")):
                return Pipeline(client, [Stage(part) for part in cut(graph, len(ranks), sizes)], None)
            cluster = client.cluster(ranks, measure=placement in ("auto", "single", "tensor", "mix"))
            decision = plan(graph, cluster, sizes, objective, placement)
            if current and current.is_intact and current.ranks == [ranks[i] for i in decision.chosen.ranks]:
                return current
            return load_plan(client, decision, ranks)
        except RankLostError as error:
            client.log(f"Planning again, since {error}")


def load_plan(
    client: WorkerClient, decision: Plan, ranks: Sequence[int], *, exclusive: bool = True
) -> Pipeline:
    """Load a plan that was made for a cluster of these ranks."""
    groups = [RankGroup(tuple(ranks[i] for i in x.ranks), x.shares) for x in decision.chosen.stages]
    pipeline = Pipeline(
        client, [Stage(part) for part in decision.graphs()], None, groups, exclusive=exclusive
    )
    pipeline.plan = decision
    return pipeline


class Replanner:
    """Keeps a pipeline on the ranks that are present, as nodes are lost and return."""

    def __init__(
        self, client: WorkerClient, graph: Graph, sizes: Mapping[str, int], placement: str | None
    ) -> None:
        self._client, self._compile = (
            client,
            functools.partial(compile_on_mesh, client, graph, sizes, placement),
        )
        client.group.max_world = client.group.max_world or client.group.world
        self.pipeline, self._is_broken = self._compile(), False
        self._seen_changes, self._next_return = 0, 0.0

    def __call__(self, error: ShoalError | None) -> Pipeline | None:
        """Return a new pipeline if a run failed because a rank was lost, or if a node has returned.

        Any other error is raised again.
        """
        client = self._client
        if error and not (isinstance(error, RankLostError) or self._is_broken):
            raise error
        if not (cause := error or self._returned()):
            return None
        client.log(f"Planning again, since {cause}")
        previous, self._is_broken = self.pipeline, True
        try:
            self.pipeline, self._is_broken = self._compile(current=None if error else previous), False
        except ShoalError as replan_error:
            raise ShoalError(f"{cause}. The other ranks cannot continue: {replan_error}") from None
        return None if self.pipeline is previous else self.pipeline

    def _returned(self) -> str | None:
        group = self._client.group
        if self._seen_changes == group.membership_changes or time.monotonic() < self._next_return:
            return None
        self._seen_changes = group.membership_changes
        if not (ranks := self._client.new_ranks):
            return None
        self._next_return = time.monotonic() + _RETURN_INTERVAL_SECONDS
        return f"{group.name_of(ranks[0])} is back"
