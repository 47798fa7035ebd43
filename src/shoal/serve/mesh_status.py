"""`/mesh`: the nodes that serve the model, and the state of each."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from shoal.mesh.bootstrap.init_group import local_name
from shoal.serve.bodies import json_response
from shoal.serve.service import Service


async def report(service: Service, request: Request) -> Response:
    if describe := service.generator.mesh_report:
        return json_response(describe())
    return json_response({"nodes": [{"rank": 0, "name": local_name(), "state": "serving"}]})
