"""The checks of Host, Origin and the API key, and the headers of the page. Every server is on loopback."""

import socket

import anthropic
import openai
import pytest
from live_server import HELLO, live_server
from starlette.datastructures import Headers

from shoal.errors import ShoalError
from shoal.serve.access import Access
from shoal.serve.app import PAGE_FOLDER

KEY, SITE = "s3cret", "https://app.example"


@pytest.fixture(scope="module")
def guarded(model_folder):
    access = Access.for_listener(KEY, ["LLM.example"], [f"{SITE}/"], is_loopback=True)
    with live_server(model_folder, access=access) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "localhost@rebound.example"}, 403),
        ({"host": "192.0.2.1"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:3000"}, 403),
        ({"origin": SITE}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, headers, status):
    post = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 0}, headers=headers)
    assert post.status_code == server.http.get("/health", headers=headers).status_code == status
    assert "access-control-allow-origin" not in post.headers


def test_an_allowed_host_and_origin_pass_with_cors_headers(guarded):
    assert guarded.http.get("/health", headers={"host": "llm.example:8443"}).status_code == 200
    ask = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = guarded.http.options("/v1/messages", headers=ask | {"origin": SITE})
    keyless = guarded.http.get("/v1/models", headers={"origin": SITE})
    assert (preflight.status_code, keyless.status_code) == (200, 401)
    assert {response.headers["access-control-allow-origin"] for response in (preflight, keyless)} == {SITE}
    foreign = guarded.http.options("/v1/messages", headers=ask | {"origin": "https://other.example"})
    assert foreign.is_error and "access-control-allow-origin" not in foreign.headers


def test_each_client_sends_the_key_in_its_own_way(guarded):
    request = {"model": "any", "messages": HELLO, "max_tokens": 1}
    assert guarded.openai.chat.completions.create(**request).usage.completion_tokens == 1
    assert guarded.anthropic.messages.create(**request).usage.output_tokens == 1
    with pytest.raises(openai.AuthenticationError, match="the API key is wrong"):
        guarded.openai.with_options(api_key=KEY[:-1]).chat.completions.create(**request)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.with_options(api_key=KEY * 2).models.list()
    assert guarded.http.get("/v1/models", headers={"x-api-key": "é".encode()}).status_code == 401


def test_only_health_and_the_page_need_no_key(guarded):
    assert guarded.http.get("/health").status_code == 200
    for path in ("/metrics", "/mesh", "/v1/models", "/%2e%2e/app.py", "/health/"):
        assert guarded.http.get(path).status_code == 401
    page, script = guarded.http.get("/"), guarded.http.get("/page.js")
    assert page.content == (PAGE_FOLDER / "index.html").read_bytes()
    assert "javascript" in script.headers["content-type"]
    for response in (page, script):
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
        assert response.headers["x-content-type-options"] == "nosniff"


def test_an_unchanged_file_is_not_sent_again(server):
    etag = server.http.get("/page.js").headers["etag"]
    statuses = [server.http.get(x, headers={"if-none-match": etag}).status_code for x in ("/page.js", "/")]
    assert statuses == [304, 200]


def test_a_key_is_made_if_other_machines_or_all_sites_could_connect():
    assert Access.for_listener(None, [], [SITE], is_loopback=True).api_key is None
    assert Access.for_listener(KEY, [], [], is_loopback=False).api_key == KEY
    keys = {
        Access.for_listener(None, [], sites, is_loopback=bool(sites)).api_key for sites in ([], [], ["*"])
    }
    assert len(keys) == 3 and all(len(key) > 32 for key in keys)


def test_beyond_loopback_any_address_and_the_machines_own_name_are_hosts():
    access = Access.for_listener(None, [], [], is_loopback=False)
    for host in ("192.0.2.1:8080", "[2001:db8::1]", socket.gethostname()):
        access.check_source(Headers({"host": host}))
    with pytest.raises(ShoalError, match="--allow-host"):
        access.check_source(Headers({"host": "rebound.example"}))
