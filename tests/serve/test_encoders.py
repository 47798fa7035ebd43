"""The embeddings and rerank routes. tests/llm/test_encoder.py checks the encoders' own results."""

import numpy as np
import openai
import pytest
import tiny_encoders
from live_server import live_server

from shoal import Session
from shoal.llm.encoder import Embedder, Reranker

TEXTS = [f"the fish {index} swim" for index in range(40)]


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    session = Session("reference")
    embedder = Embedder(tiny_encoders.save_embedder(tmp_path_factory.mktemp("embedder")), session)
    reranker = Reranker(tiny_encoders.save_reranker(tmp_path_factory.mktemp("reranker")), session)
    with live_server(model_folder, embedder=embedder, reranker=reranker) as running:
        yield running


def embed(server, inputs, **options):
    """The client asks for base64 and decodes it after its validation, so that must be lenient."""
    client = server.openai if options else server.lenient_openai
    response = client.embeddings.create(model="any", input=inputs, **options)
    assert [entry.index for entry in response.data] == list(range(len(response.data)))
    return np.array([entry.embedding for entry in response.data]), response.usage.prompt_tokens


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_the_encoders_in_either_format(server, options):
    for given, inputs in [(TEXTS, TEXTS), ("hello", ["hello"]), ([2, 5], [[2, 5]]), ([[2], [5]], [[2], [5]])]:
        (vectors, tokens), (expected, count) = (
            embed(server, given, **options),
            server.service.embedder.embed(inputs),
        )
        np.testing.assert_allclose(vectors, expected, atol=1e-6)
        assert tokens == count


def test_fewer_dimensions_are_the_first_scaled_to_length_one(server):
    whole, short = (
        embed(server, TEXTS)[0][:, :3],
        embed(server, TEXTS, dimensions=3, encoding_format="float")[0],
    )
    np.testing.assert_allclose(short, whole / np.linalg.norm(whole, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([], {}, "input is an empty list"),
        (["a"] * 2049, {}, "2049 items"),
        ("a", {"dimensions": 9}, "has only 8"),
        ([[2]] * 33 + [[999]], {}, r"counting from input\[32\]: input 1"),
    ],
)
def test_bad_inputs_are_refused(server, inputs, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(server, inputs, **options)


def test_rerank_orders_documents_by_the_encoders_scores(server):
    scores, tokens = server.service.reranker.score("fish", TEXTS)
    body = {"query": "fish", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    response = server.http.post("/v1/rerank", json=body).json()
    indices, found = zip(*((x["index"], x["relevance_score"]) for x in response["results"]))
    np.testing.assert_allclose(found, scores[list(indices)], atol=1e-6)
    assert list(found) == sorted(found, reverse=True) and sorted(indices) == list(range(40))
    assert [x["document"]["text"] for x in response["results"]] == [TEXTS[index] for index in indices]
    assert response["usage"]["total_tokens"] == tokens

    top = server.http.post("/v1/rerank", json=body | {"top_n": 1, "return_documents": False}).json()
    assert top["results"] == [{"index": indices[0], "relevance_score": found[0]}]
    assert server.http.post("/v1/rerank", json=body | {"documents": []}).status_code == 400


def test_the_encoders_are_listed_after_the_language_model(server):
    assert [model.task for model in server.openai.models.list()] == ["generate", "embed", "rerank"]
