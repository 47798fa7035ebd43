"""`/v1/models`, whose entries have the fields of both OpenAI's API and Anthropic's."""

from __future__ import annotations

import dataclasses
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from shoal.serve.bodies import Json, json_response
from shoal.serve.errors import ApiError
from shoal.serve.service import Service


async def list_models(service: Service, request: Request) -> Response:
    models = _models(service)
    page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
    return json_response({"object": "list", "data": models, **page})


async def get_model(service: Service, request: Request) -> Response:
    name, models = request.path_params["name"], _models(service)
    for model in models:
        if model["id"] == name:
            return json_response(model)
    served = ", ".join(model["id"] for model in models)
    raise ApiError(f"there is no model {name!r}: the server has {served}", 404, code="model_not_found")


def _models(service: Service) -> list[Json]:
    """The language model, and then any encoders."""

    def entry(name: str, task: str) -> Json:
        created_at = datetime.fromtimestamp(service.started_at, UTC)
        openai = {"object": "model", "created": service.started_at, "owned_by": "shoal"}
        anthropic = {"type": "model", "created_at": created_at, "display_name": name, "lifecycle": "active"}
        return {"id": name, "task": task, **openai, **anthropic}

    sampling = dataclasses.asdict(service.sampling) | {"top_k": service.sampling.top_k or 0}
    settings = {
        "context_length": service.generator.context,
        "max_input_tokens": service.generator.context,
        "default_sampling": {key: value for key, value in sampling.items() if value is not None},
    }
    encoders = {"embed": service.embedder, "rerank": service.reranker}
    return [
        entry(service.generator.name, "generate") | settings,
        *(entry(encoder.name, task) for task, encoder in encoders.items() if encoder),
    ]
