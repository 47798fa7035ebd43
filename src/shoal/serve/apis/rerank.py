"""`/v1/rerank`, in the form that Jina's and Cohere's APIs share."""

from __future__ import annotations

import functools
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from starlette.responses import Response

from shoal.serve.answer import new_id
from shoal.serve.apis.encoding import encode
from shoal.serve.bodies import Body, Json, json_response, parse_body
from shoal.serve.errors import ApiError
from shoal.serve.service import Service


class _Document(msgspec.Struct):
    text: str


class RerankBody(Body, kw_only=True):
    neutral: ClassVar[Json] = {"rank_fields": ["text"], "max_chunks_per_doc": 1, "return_embeddings": False}

    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = True


async def rerank(service: Service, data: bytearray) -> Response:
    if (reranker := service.reranker) is None:
        raise ApiError("the server has no reranking model: start it with --rerank MODEL")
    body = await service.in_worker(parse_body, data, RerankBody)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    scores, tokens = await encode(service, functools.partial(reranker.score, body.query), "documents", texts)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable").tolist()[: body.top_n]
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response(
        {"id": new_id("rerank-"), "model": reranker.name, "results": results, "usage": usage}
    )
