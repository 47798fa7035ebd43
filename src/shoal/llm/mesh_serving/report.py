"""Describes the nodes that serve a model, as `/mesh` shows them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.llm.mesh_serving.supervisor import Supervisor
from shoal.mesh import Pipeline
from shoal.mesh.control.worker_client import WorkerClient


def of_supervisor(supervisor: Supervisor) -> dict[str, Any]:
    client, router, instances = supervisor.client, supervisor.router, supervisor.router.instances
    intact = [instance for instance in instances if instance.pipeline.is_intact]
    nodes = _nodes(client, [instance.pipeline for instance in intact], supervisor.loading)
    for node in nodes:
        node["used_bytes"] = sum(instance.blueprint.memory.get(node["rank"], 0) for instance in intact)
        if node["state"] == "idle" and (penalty := supervisor.guard.penalty(node["rank"])):
            node["detail"] = f"Left out for {penalty.until - time.monotonic():.0f} s, since {penalty.reason}."
    return {
        "nodes": nodes,
        "instances": [
            {
                "ranks": instance.pipeline.ranks,
                "strategy": _strategy(instance.pipeline),
                "requests": instance.engine.load,
                "decode_tokens_per_second": 1 / instance.seconds_alone(0, 1),
            }
            for instance in intact
        ],
        "available": bool(intact),
        "reason": supervisor.reason,
        "tokens_per_second": router.tokens_per_second,
    }


def of_pipeline(client: WorkerClient, pipeline: Pipeline) -> dict[str, Any]:
    nodes = _nodes(client, [pipeline], {})
    for stage in pipeline.placement:
        nodes[stage.rank]["used_bytes"] = stage.weight_bytes
    return {"nodes": nodes, "available": True, "reason": pipeline.plan.reason if pipeline.plan else ""}


def _nodes(
    client: WorkerClient, pipelines: Sequence[Pipeline], loading: Mapping[int, float]
) -> list[dict[str, Any]]:
    group, live, infos, nodes = client.group, client.live_ranks, client.nodes, []
    for rank, name in enumerate(group.names):
        layers = [text for pipeline in pipelines if (text := pipeline.layers.get(rank)) is not None]
        node: dict[str, Any] = {"rank": rank, "name": name, "state": "serving" if layers else "idle"}
        node |= {"detail": "", "layers": list(filter(None, layers)), "used_bytes": 0}
        link = client.links.get(rank)
        if (reason := group.lost.get(rank)) is not None:
            node |= {"state": "lost", "detail": reason}
        elif rank in loading:
            sent = f"Receiving weights: {loading[rank]:.0%}." if 0 < loading[rank] < 1 else "Compiling."
            node |= {"state": "serving" if layers else "loading", "detail": sent}
        elif rank not in live or rank in client.measuring:
            node["state"] = "joining"
        if info := infos.get(rank):
            device = info.figures.device
            node |= {"device": info.device, "threads": info.threads, "memory_bytes": info.figures.memory}
            node |= {"gflops": device.gflops, "gigabytes_per_second": device.gigabytes_per_second}
        node["link"] = link and {
            "latency_seconds": link.latency_seconds,
            "gigabytes_per_second": link.gigabytes_per_second,
        }
        nodes.append(node)
    return nodes


def _strategy(pipeline: Pipeline) -> str:
    return pipeline.plan.chosen.strategy if pipeline.plan else "single"
