"""`Service`: what all requests share, which is the models, the queue's limit and the worker threads."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from shoal.llm.generator import TextGenerator
from shoal.sampling.sampler import SamplingParams
from shoal.serve.errors import ApiError
from shoal.serve.metrics import Metrics

if TYPE_CHECKING:
    from shoal.llm.encoder import Embedder, Reranker

T = TypeVar("T")

_WORKER_THREADS = 4


class Service:
    """`sampling` and `stop` are a request's defaults. `queue` requests may wait beside those that run."""

    def __init__(
        self,
        generator: TextGenerator,
        sampling: SamplingParams,
        queue: int,
        embedder: Embedder | None = None,
        reranker: Reranker | None = None,
        stop: Sequence[str] | None = None,
    ) -> None:
        self.generator, self.embedder, self.reranker = generator, embedder, reranker
        self.sampling, self.stop = sampling, stop
        self.started_at = int(time.time())
        self.in_flight, self._limit = 0, generator.engine.max_running + queue
        self.metrics = Metrics(generator.engine, lambda: self.in_flight)
        self._workers = ThreadPoolExecutor(_WORKER_THREADS, "shoal-request")
        self._encoder_worker = ThreadPoolExecutor(1, "shoal-encoder")

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Count a request as in flight for the block, or refuse it if the queue is full."""
        if self.in_flight >= self._limit:
            raise ApiError(f"the server is busy with its limit of {self._limit} requests: try again", 429)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def in_worker(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that may be slow, such as a tokenizer, without blocking the event loop."""
        return await asyncio.wrap_future(self._workers.submit(function, *arguments))

    async def in_encoder_worker(self, function: Callable[..., T], *arguments: object) -> T:
        """Run an encoder. It has its own thread, so that a backlog of embeddings delays no prompt."""
        return await asyncio.wrap_future(self._encoder_worker.submit(function, *arguments))

    @functools.cached_property
    def waker(self) -> Waker:
        return Waker(asyncio.get_running_loop())

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._encoder_worker.shutdown(cancel_futures=True)


class Waker:
    """Sets asyncio events from the engine's thread. All the tokens of a step cost one wake-up of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._events, self._is_scheduled = loop, deque[asyncio.Event](), False

    def set(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False
        while self._events:
            self._events.popleft().set()
