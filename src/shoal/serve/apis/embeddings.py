"""OpenAI's `/v1/embeddings`."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
import numpy as np
from starlette.responses import Response

from shoal.ir import Array
from shoal.serve.apis.encoding import encode
from shoal.serve.bodies import Body, TextInputs, json_response, parse_body, text_inputs
from shoal.serve.errors import ApiError
from shoal.serve.service import Service


class EmbeddingsBody(Body, kw_only=True):
    input: TextInputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


async def embed(service: Service, data: bytearray) -> Response:
    if (embedder := service.embedder) is None:
        raise ApiError("the server has no embedding model: start it with --embed MODEL")
    body = await service.in_worker(parse_body, data, EmbeddingsBody)
    if (size := body.dimensions or embedder.dimensions) > embedder.dimensions:
        message = f"dimensions is {size}, and {embedder.name} has only {embedder.dimensions}"
        raise ApiError(message, param="dimensions")
    inputs = await service.in_worker(text_inputs, "input", body.input)
    vectors, tokens = await encode(service, embedder.embed, "input", inputs)

    def response() -> Response:
        rows = vectors if size == embedder.dimensions else _shorten(vectors, size)
        as_bytes = body.encoding_format == "base64"  # msgspec writes bytes in base64
        values = [row.astype("<f4").tobytes() for row in rows] if as_bytes else rows.tolist()
        entries = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": entries, "model": embedder.name, "usage": usage})

    return await service.in_worker(response)


def _shorten(vectors: Array, size: int) -> Array:
    """The first dimensions of each vector, scaled to length 1, as in OpenAI's API."""
    kept = vectors[:, :size]
    shortened: Array = kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
    return shortened
