"""`Answer`, which an adapter makes of a request, and how its completions are run and sent.

A response is either one JSON object, or a stream of server-sent events.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import TypeAlias

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal import terminal
from shoal.errors import ShoalError
from shoal.llm.completion import Completion, Delta
from shoal.serve.bodies import Json, json_response
from shoal.serve.errors import ApiError, server_error
from shoal.serve.service import Service

KEEP_ALIVE_SECONDS = 2.0
"""A stream is never silent for longer, so that clients and proxies do not time out."""

Update: TypeAlias = list[tuple[int, list[Delta]]]
"""The new deltas of some completions, each with the completion's index."""

_log = terminal.rate_limited(terminal.log)


class Answer(ABC):
    """A request's unstarted completions, and how its API writes their results."""

    def __init__(self, completions: Sequence[Completion], *, is_stream: bool) -> None:
        self.completions, self.is_stream = completions, is_stream

    @abstractmethod
    def whole(self, deltas: Sequence[list[Delta]]) -> Json:
        """The response without streaming, given all the deltas of each completion."""

    def opening(self) -> Iterable[bytes]:
        """The events that are sent before the request is queued."""
        return ()

    @abstractmethod
    def events(self, index: int, deltas: list[Delta]) -> Iterable[bytes]:
        """The events for a completion's new deltas. They are its last if its `usage.finish` is set."""

    @abstractmethod
    def closing(self) -> Iterable[bytes]:
        """The events after every completion has ended."""

    def failure(self, error: ApiError) -> Iterable[bytes]:
        """The events that end a stream which has failed."""
        return [event(error.in_openai_form())]

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


def event(data: Json) -> bytes:
    """A server-sent event. JSON escapes line breaks, so no text of a model can end it early."""
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


async def respond(
    prepare: Callable[[Service, bytearray], Answer], service: Service, data: bytearray
) -> Response:
    """Answer a request to a text API, whose adapter's function is `prepare`."""
    answer = await service.in_worker(prepare, service, data)
    data.clear()  # a full queue of large bodies would hold a gigabyte
    if answer.is_stream:
        return _EventStream(service, answer)
    collected: list[list[Delta]] = [[] for _ in answer.completions]
    async with contextlib.aclosing(_run(service, answer.completions)) as updates:
        async for update in updates:
            for index, deltas in update:
                collected[index] += deltas
    return await service.in_worker(lambda: json_response(answer.whole(collected)))


class _EventStream(Response):
    """Sends an answer as it is generated. It takes more tokens only when the socket has taken the last."""

    media_type = "text/event-stream"

    def __init__(self, service: Service, answer: Answer) -> None:
        self._service, self._answer, self._last_write = service, answer, time.monotonic()
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await self._write(send, answer.opening())
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with contextlib.aclosing(_run(self._service, answer.completions)) as updates:
                async for update in updates:
                    await self._write(send, itertools.chain(*itertools.starmap(answer.events, update)))
            ending = answer.closing()
        except ApiError as error:
            ending = answer.failure(error)
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": b"".join(ending)})

    async def _write(self, send: Send, events: Iterable[bytes]) -> None:
        if body := b"".join(events):
            await send({"type": "http.response.body", "body": body, "more_body": True})
            self._last_write = time.monotonic()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (remaining := self._last_write + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            else:
                await self._write(send, [self._answer.keep_alive()])


async def _run(service: Service, completions: Sequence[Completion]) -> AsyncGenerator[Update]:
    """Run the completions, and yield their deltas. Closing the generator cancels them.

    At most one batch of them is in the engine at once, so that other requests do not queue behind them all.
    """
    news, unstarted, running = asyncio.Event(), enumerate(completions), dict[int, Completion]()
    wake, start, is_first = functools.partial(service.waker.set, news), time.monotonic(), True
    try:
        while True:
            room = service.generator.engine.max_running - len(running)
            for index, completion in itertools.islice(unstarted, room):
                running[index] = completion
                completion.start(wake)
            if not running:
                break
            await news.wait()
            news.clear()
            if update := [(index, deltas) for index, each in running.items() if (deltas := _poll(each))]:
                if is_first:
                    service.metrics.first_token.observe(time.monotonic() - start)
                is_first, running = False, {i: x for i, x in running.items() if x.usage.finish is None}
                yield update
        service.metrics.duration.observe(time.monotonic() - start)
    finally:
        for completion in running.values():
            completion.cancel()


def _poll(completion: Completion) -> list[Delta]:
    try:
        return completion.poll()
    except Exception as error:
        is_expected = isinstance(error, ShoalError | MemoryError)
        _log(f"error: a request failed: {error if is_expected else traceback.format_exc()}")
        raise server_error(error) from error
