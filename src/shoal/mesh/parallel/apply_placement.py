"""Planning and loading a graph on a mesh's ranks, and planning again on the survivors when a rank is lost."""

from __future__ import annotations

from collections.abc import Mapping

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import RankLostError
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.plan.partition.pipeline_stages import cut
from shoal.plan.placement import Objective, RankGroup, check_request
from shoal.plan.planner import plan


def compile_on_mesh(
    client: WorkerClient,
    graph: Graph,
    sizes: Mapping[str, int] | None,
    placement: str | None,
    objective: Objective = "latency",
) -> Pipeline:
    """Partition a graph across the live ranks and load it, starting over whenever a rank is lost."""
    check_request(objective, "auto" if placement is None else placement)
    while True:
        ranks = client.live_ranks
        if client.group.lost and placement not in (None, "single", "pipeline", "tensor"):
            # An explicit layout or `mix` may need ranks that have been lost, so let the planner choose.
            placement = "auto"
        # A node started with --stage holds one stage of the equal-FLOPs partition, so that one must be used.
        has_fixed = any(client.nodes[rank].role == "fixed" for rank in ranks)
        try:
            if placement is None or (has_fixed and placement in ("auto", "pipeline")):
                return Pipeline(client, [Stage(part) for part in cut(graph, len(ranks), sizes)], None)
            cluster = client.cluster(measure=placement in ("auto", "single", "tensor", "mix"))
            decision = plan(graph, cluster, sizes, objective, placement)
            groups = [RankGroup(tuple(ranks[i] for i in x.ranks), x.shares) for x in decision.chosen.stages]
            pipeline = Pipeline(client, [Stage(part) for part in decision.graphs()], None, groups)
            pipeline.plan = decision
            return pipeline
        except RankLostError as error:
            client.log(f"Planning again, since {error}")


def replan_after_loss(
    client: WorkerClient, graph: Graph, sizes: Mapping[str, int], placement: str | None, error: ShoalError
) -> Pipeline:
    """Build a replacement for a pipeline that failed because a rank was lost.

    Any other error is re-raised.
    """
    if not isinstance(error, RankLostError):
        raise error
    client.log(f"Planning again, since {error}")
    try:
        return compile_on_mesh(client, graph, sizes, placement)
    except ShoalError as replan_error:
        raise ShoalError(f"{error}. The other ranks cannot continue: {replan_error}") from None
