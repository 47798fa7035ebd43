"""`/mesh`: the nodes that serve the model, and the state of each."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from shoal.mesh import Pipeline
from shoal.mesh.bootstrap.init_group import local_name
from shoal.serve.bodies import json_response
from shoal.serve.service import Service


async def report(service: Service, request: Request) -> Response:
    """List the nodes by rank. The first is the coordinator, which always serves, since it runs the engine."""
    program, nodes = service.generator.engine.runner.program, [(local_name(), "serving")]
    if isinstance(program, Pipeline):
        group, busy = program._client.group, {0, *(placement.rank for placement in program.placement)}
        nodes = [
            (group.names[rank], "lost" if rank in group.lost else "serving" if rank in busy else "idle")
            for rank in range(group.world)
        ]
    entries = [{"rank": rank, "name": name, "state": state} for rank, (name, state) in enumerate(nodes)]
    return json_response({"nodes": entries})
