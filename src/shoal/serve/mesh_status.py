"""`/mesh`: the nodes that serve the model, the state of each, and how to add another."""

from __future__ import annotations

import functools
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from shoal.llm.generator import TextGenerator
from shoal.mesh.bootstrap.init_group import local_name
from shoal.plan.cost.calibration import local_machine
from shoal.serve.access import Access
from shoal.serve.bodies import json_response
from shoal.serve.service import Service

_NO_MESH = "To let other machines join, start the server with --listen 0.0.0.0:7461."
_FIXED_WORLD = (
    "MPI fixes the ranks at the start. For nodes that come and go, use --listen in place of mpiexec."
)
_UNTRUSTED = "How to join is shown only with the API key, or on the server's own machine."
_NO_BROWSERS = "To let phones and browsers join too, start the server with --browser."


async def report(access: Access, service: Service, request: Request) -> Response:
    generator = service.generator
    mesh = generator.mesh_report() if generator.mesh_report else _one_machine(generator)
    totals = {
        "layers": generator.checkpoint.architecture.num_hidden_layers,
        "requests": service.in_flight,
        "generated_tokens": generator.engine.stats().generated_tokens,
    }
    join = _how_to_join(generator, is_trusted=access.may_see_secrets(request))
    response = json_response({"instances": [], "tokens_per_second": None} | mesh | totals | {"join": join})
    response.headers["cache-control"] = "no-store"
    return response


def _one_machine(generator: TextGenerator) -> dict[str, Any]:
    """Describe a server without a mesh as a mesh of one node."""
    session, checkpoint = generator.session, generator.checkpoint
    machine = local_machine(session, local_name())
    node = {
        "rank": 0,
        "name": machine.name,
        "state": "serving",
        "detail": "",
        "layers": [f"layers 0-{checkpoint.architecture.num_hidden_layers - 1}"],
        "used_bytes": sum(weight.nbytes for weight in checkpoint.weights.values()),
        "memory_bytes": machine.memory,
        "device": session.device,
        "threads": session.threads,
        "gflops": machine.device.gflops,
        "gigabytes_per_second": machine.device.gigabytes_per_second,
        "link": None,
    }
    return {"nodes": [node], "available": True, "reason": f"The whole model runs on {machine.name}."}


def _how_to_join(generator: TextGenerator, *, is_trusted: bool) -> dict[str, Any]:
    """The command, the URL and the QR code each hold the mesh's token. A hint explains any that is absent."""
    nothing = dict.fromkeys(("command", "url", "qr_code", "hint"))
    if not (invitation := generator.invitation):
        return nothing | {"hint": _FIXED_WORLD if generator.mesh_report else _NO_MESH}
    if not is_trusted:
        return nothing | {"hint": _UNTRUSTED}
    if not invitation.url:
        return nothing | {"command": invitation.command, "hint": _NO_BROWSERS}
    return nothing | invitation._asdict() | {"qr_code": _qr_rows(invitation.url)}


@functools.lru_cache(1)
def _qr_rows(text: str) -> list[str]:
    """A QR code's rows, with 1 for a dark module. The page draws them, since it may not load a data URL."""
    import segno

    return ["".join(map(str, row)) for row in segno.make_qr(text, error="L").matrix]
