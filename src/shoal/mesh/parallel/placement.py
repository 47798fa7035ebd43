"""Placing a graph on the ranks that a mesh has, and again on the rest when one is lost."""

from __future__ import annotations

from collections.abc import Mapping

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import Lost
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.plan.partition.pipeline_stages import cut
from shoal.plan.placement import Objective, RankGroup, check_request
from shoal.plan.planner import plan


def place(
    crew: WorkerClient,
    graph: Graph,
    sizes: Mapping[str, int] | None,
    placement: str | None,
    objective: Objective = "latency",
) -> Pipeline:
    check_request(objective, "auto" if placement is None else placement)
    while True:
        try:
            return _attempt(crew, graph, sizes, placement, objective)
        except Lost as loss:
            crew.say(f"Planning again, since {loss}")


def fallback_for(
    crew: WorkerClient, graph: Graph, sizes: Mapping[str, int], placement: str | None, error: ShoalError
) -> Pipeline:
    """What to run in place of a pipeline that raised this error. Any but a loss is raised again."""
    if not isinstance(error, Lost):
        raise error
    crew.say(f"Planning again, since {error}")
    try:
        return place(crew, graph, sizes, placement)
    except ShoalError as problem:
        raise ShoalError(f"{error}. The other ranks cannot carry on: {problem}") from None


def _attempt(
    crew: WorkerClient,
    graph: Graph,
    sizes: Mapping[str, int] | None,
    placement: str | None,
    objective: Objective,
) -> Pipeline:
    ranks = crew.present
    if crew.group.lost and placement not in (None, "single", "pipeline", "tensor"):
        placement = "auto"
    # The file of a fixed node holds a stage of the even cut, which no other would match.
    fixed = any(crew.nodes[rank].role == "fixed" for rank in ranks)
    if placement is None or (fixed and placement in ("auto", "pipeline")):
        return Pipeline(crew, [Stage(part) for part in cut(graph, len(ranks), sizes)], None)
    cluster = crew.cluster(measure=placement in ("auto", "single", "tensor", "mix"))
    decision = plan(graph, cluster, sizes, objective, placement)
    teams = [
        RankGroup(tuple(ranks[x] for x in stage.ranks), stage.shares) for stage in decision.chosen.stages
    ]
    pipeline = Pipeline(crew, [Stage(part) for part in decision.graphs()], None, teams)
    pipeline.plan = decision
    return pipeline
