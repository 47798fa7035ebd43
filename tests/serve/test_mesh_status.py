"""`/mesh`, and who is told how to join. The meshes themselves are tested in tests/mesh."""

import pytest
import segno
from starlette.requests import HTTPConnection

from shoal.mesh.bootstrap.init_group import Invitation, local_name
from shoal.serve.access import Access

KEY, SITE = "s3cret", "https://app.example"
INVITATION = Invitation("shoal node --token secret-token", "http://192.0.2.1:7461/#secret-token")


def test_a_server_without_a_mesh_is_one_node(server, module):
    before = server.http.get("/mesh").json()
    server.http.post("/v1/completions", json={"prompt": "the", "max_tokens": 3, "ignore_eos": True})
    server.wait_until_idle()
    report, layers = server.http.get("/mesh").json(), module.config.num_hidden_layers
    (node,) = report["nodes"]
    assert (node["name"], node["state"], node["device"]) == (local_name(), "serving", "reference")
    assert (report["layers"], node["layers"]) == (layers, [f"layers 0-{layers - 1}"])
    assert node["used_bytes"] == sum(x.nbytes for x in module.parameters()) < node["memory_bytes"]
    assert report["available"] and report["generated_tokens"] == before["generated_tokens"] + 3
    assert "--listen" in report["join"]["hint"] and report["join"]["command"] is None


def test_the_invitation_has_a_qr_code_or_says_how_to_let_browsers_in(server, monkeypatch):
    monkeypatch.setattr(server.generator, "invitation", INVITATION)
    response = server.http.get("/mesh")
    join = response.json()["join"]
    assert (join["command"], join["url"], join["hint"]) == (*INVITATION, None)
    rows = [bytearray(map(int, row)) for row in join["qr_code"]]
    assert rows == list(segno.make_qr(INVITATION.url, error="L").matrix)
    assert response.headers["cache-control"] == "no-store"
    monkeypatch.setattr(server.generator, "invitation", INVITATION._replace(url=None))
    join = server.http.get("/mesh").json()["join"]
    assert join["command"] == INVITATION.command and not join["qr_code"] and "--browser" in join["hint"]


@pytest.mark.parametrize("key", [None, KEY])
def test_a_proxy_or_another_site_needs_the_key_to_see_the_token(start_server, key):
    server = start_server(access=Access(key, {"llm.example"}, {SITE}))
    server.generator.invitation = INVITATION
    for headers in ({"origin": SITE}, {"host": "llm.example"}, {"x-forwarded-for": "192.0.2.9"}):
        response = server.http.get("/mesh", headers=headers | {"x-api-key": KEY})
        assert response.json()["nodes"] and ("secret-token" in response.text) == bool(key)


@pytest.mark.parametrize(
    ("server_key", "sent_key", "peer", "expected"),
    [
        (None, "", "127.0.0.1", True),
        (None, "", "::1", True),
        (None, KEY, "192.0.2.9", False),
        (KEY, "wrong", "192.0.2.9", False),
        (KEY, KEY, "192.0.2.9", True),
    ],
)
def test_secrets_are_for_the_key_or_for_loopback(server_key, sent_key, peer, expected):
    headers = [(b"host", b"localhost:8080"), (b"x-api-key", sent_key.encode())]
    request = HTTPConnection({"type": "http", "headers": headers, "client": (peer, 50000)})
    assert Access(server_key).may_see_secrets(request) == expected
