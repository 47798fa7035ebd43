"""The server under load and failure: the queue, hang-ups, clients that do not read, and keep-alives."""

import socket

import anthropic
import openai
import pytest
from live_server import HELLO
from mesh_processes import TIMEOUT, wait_until

from shoal.errors import ShoalError
from shoal.llm.request import UnavailableError
from shoal.serve import answer, bodies
from shoal.serve import server as server_module

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": HELLO, "ignore_eos": True}
BODIES = {
    CHAT: {"messages": HELLO},
    "/v1/completions": {"prompt": "the"},
    "/v1/responses": {"input": "the"},
    "/v1/messages": {"messages": HELLO},
}


def chat(server, **options):
    return server.openai.chat.completions.create(model="any", messages=HELLO, max_tokens=2, **options)


def message(server, **options):
    return server.anthropic.messages.create(model="any", messages=HELLO, max_tokens=2, **options)


def raising(error):
    def fail():
        raise error

    return fail


def test_a_full_queue_refuses_at_once_and_a_hang_up_makes_room(start_server):
    server = start_server(parallel=1, queue=1)
    with server.held(), server.send(CHAT, ENDLESS), server.send(CHAT, ENDLESS) as queued:
        wait_until(lambda: server.service.in_flight == 2)
        with pytest.raises(openai.RateLimitError, match="limit of 2 requests") as refused:
            chat(server)
        assert refused.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            message(server)
        assert server.http.get("/health").json() == {"status": "ok"}
        queued.close()
        wait_until(lambda: server.service.in_flight == 1)
    assert chat(server).usage.completion_tokens == 2
    assert server.metric("shoal_responses_total", status="429") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_running_and_queued_choices(server, stream):
    generated, hang_ups = server.metric("shoal_generated_tokens_total"), server.metric("shoal_hang_ups_total")
    body = ENDLESS | {"stream": stream, "n": 6}
    with server.held() as holding:
        with server.send(CHAT, body):
            wait_until(holding.is_set)
            with server.send(CHAT, body):
                wait_until(lambda: server.metric("shoal_sequences_waiting") >= 4)
        wait_until(lambda: server.metric("shoal_hang_ups_total") == hang_ups + 2)
    server.wait_until_idle()
    assert server.metric("shoal_generated_tokens_total") - generated <= 4  # the step that was held


def test_a_client_that_stops_reading_is_dropped_before_its_reply_is_generated(server, monkeypatch):
    monkeypatch.setattr(server_module, "STALL_SECONDS", 0.1)
    generated, hang_ups = server.metric("shoal_generated_tokens_total"), server.metric("shoal_hang_ups_total")
    with server.send(CHAT, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}, 1024):
        assert chat(server).usage.completion_tokens == 2
        wait_until(lambda: server.metric("shoal_hang_ups_total") > hang_ups)
        server.wait_until_idle()
    assert server.metric("shoal_generated_tokens_total") - generated < 500


def test_a_body_that_never_arrives_takes_no_place_and_times_out(server, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert server.service.in_flight == 0
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_silent_connection_is_closed(server, monkeypatch):
    monkeypatch.setattr(server_module, "IDLE_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        assert connection.recv(100) == b""


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_has_keep_alives_until_its_first_token(server, monkeypatch, path):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.002)
    expected, received = b"event: ping\n" if path == "/v1/messages" else b": keep-alive\n\n", b""
    with server.held(), server.send(path, BODIES[path] | {"stream": True}) as connection:
        while received.count(expected) < 20:
            received += connection.recv(1 << 16)
    assert path != "/v1/responses" or received.count(b"event: response.in_progress") > 1
    server.wait_until_idle()


def test_the_clients_read_past_keep_alives(server, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.0005)
    with server.saying("fine"):
        with server.openai.responses.stream(model="any", input="the " * 100) as stream:
            assert stream.get_final_response().output_text == "fine"
        with server.anthropic.messages.stream(model="any", messages=HELLO, max_tokens=9) as stream:
            assert stream.get_final_text() == "fine"


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        (UnavailableError("a node is lost"), 503, "a node is lost"),
        (ShoalError("the device failed"), 500, "the device failed"),
        (KeyError("/private/path"), 500, "a bug in Shoal raised KeyError"),
    ],
)
def test_a_failure_of_the_model_has_each_apis_form_and_the_server_goes_on(server, error, status, text):
    with server.before_each_step(raising(error)):
        for path, body in BODIES.items():
            response = server.http.post(path, json=body)
            assert response.status_code == status and text in response.json()["error"]["message"]
        with pytest.raises(openai.APIError, match=text):
            list(chat(server, stream=True))
        with pytest.raises(anthropic.APIStatusError, match=text):
            list(message(server, stream=True))
        *_, last = server.openai.responses.create(model="any", input="the", stream=True)
        assert last.type == "response.failed" and text in last.response.error.message
    assert chat(server).usage.completion_tokens == 2


def test_the_metrics_agree_with_the_usage(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]

    def counts():
        server.wait_until_idle()
        responses = server.metric("shoal_responses_total", route=CHAT, status="200")
        return [*(server.metric(f"shoal_{name}") for name in names), responses]

    before, usage = counts(), chat(server).usage
    assert [new - old for new, old in zip(counts(), before)] == [usage.prompt_tokens, 2, 1, 1]
    assert server.metric("shoal_kv_pages") > server.metric("shoal_kv_pages_used") == 0
