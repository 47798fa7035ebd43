"""The server's Prometheus metrics: the engine's counts, the responses by status, and latencies."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.llm.engine import TokenSource

_GAUGES = {
    "running": ("shoal_sequences_running", "Sequences in the engine's batch."),
    "waiting": ("shoal_sequences_waiting", "Sequences in the engine's queue."),
    "pages": ("shoal_kv_pages", "Pages of the KV cache."),
    "used_pages": ("shoal_kv_pages_used", "Pages that sequences hold."),
    "cached_pages": ("shoal_kv_pages_cached", "Pages that only the prefix cache holds."),
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "draft_tokens": "Tokens drafted for speculative decoding.",
    "accepted_tokens": "Drafted tokens that were accepted.",
    "preemptions": "Times that a sequence gave up its pages to others.",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self, engine: TokenSource, in_flight: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)
        gauge = Gauge("shoal_requests_in_flight", "Requests that run or wait.", registry=registry)
        gauge.set_function(in_flight)
        self.responses = Counter("shoal_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self.hang_ups = Counter("shoal_hang_ups", "Requests that their clients abandoned.", registry=registry)
        self.first_token = Histogram(
            "shoal_time_to_first_token_seconds",
            "Time from queueing a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "shoal_generation_seconds",
            "Time from queueing a request to its last token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class CountResponses:
    """Middleware that counts responses. Other paths than `routes` share a label, so labels are few."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: set[str]) -> None:
        self._app, self._responses, self._routes = app, metrics.responses, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in self._routes else "other"
                self._responses.labels(route, message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count_and_send)


class _EngineCollector(Collector):
    """Reports the engine's counts since the server began, which leaves out the warm-up."""

    def __init__(self, engine: TokenSource) -> None:
        self._engine, self._initial = engine, engine.stats()._asdict()

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()._asdict()
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(name, description, stats[field])
        for field, description in _COUNTERS.items():
            yield CounterMetricFamily(f"shoal_{field}", description, stats[field] - self._initial[field])
