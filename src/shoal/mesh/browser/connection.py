"""The WebSocket to one tab: the proof of the token, heartbeats, and messages in pieces.

Text frames are JSON for the page itself. Binary frames are pieces of the messages to and from its worker, and
their first byte tells whether more follow. The page answers whatever it hears with an empty text frame, so a
tab is alive for as long as its own code runs. A browser answers the protocol's pings even for a frozen tab.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.connection import Connection

from shoal.errors import ShoalError
from shoal.formats import records
from shoal.formats.files import error_context
from shoal.mesh.transport import auth, zmq_links
from shoal.mesh.transport.messages import Record
from shoal.terminal import plain

LARGEST_FRAME = zmq_links.PIECE + 1
GREETING_SECONDS = 10.0

_LONGEST_TEXT = 2048
_BEAT_SECONDS = 0.5


@dataclass
class Greeting:
    proof: str
    """That it has the token, which itself never crosses the link."""
    name: str
    platform: str
    memory: int


def proof_of(token: str, challenge: str) -> str:
    return auth.derive(token, f"tab {challenge}").hex()


def parse(kind: type[Record], text: str | bytes | bytearray) -> Record:
    with error_context("the browser's message is malformed"):
        if len(text) > _LONGEST_TEXT:
            raise ShoalError(f"its record has {len(text)} bytes, and the limit is {_LONGEST_TEXT}")
        return records.loads(kind, text)


class TabConnection:
    """One thread at a time may call `send` and `exchange`. Any may call the rest."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.lost: str | None = None
        self.on_loss: Callable[[str], None] = lambda reason: None
        """Called with the reason, before any exchange fails for it."""
        self._ended = threading.Event()
        self._replies: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._awaited_bytes, self._heard = 0, time.monotonic()

    def greet(self, token: str, edition: str) -> Greeting:
        """Have the tab prove that it holds the token, and from then on watch it."""
        challenge = secrets.token_hex(16)
        self.tell(challenge=challenge, edition=edition)
        greeting = parse(Greeting, self._next_frame(GREETING_SECONDS))
        if not hmac.compare_digest(
            greeting.proof.encode(errors="replace"), proof_of(token, challenge).encode()
        ):
            raise ShoalError("its token is wrong")
        for work in (self._listen, self._beat):
            threading.Thread(target=work, name="shoal tab", daemon=True).start()
        return greeting

    def tell(self, **news: object) -> None:
        with contextlib.suppress(ConnectionClosed):
            self._connection.send(json.dumps(news))

    def send(self, message: bytes) -> None:
        """Never raises: the next exchange does, if the tab is lost."""
        with contextlib.suppress(ConnectionClosed):
            for start in range(0, len(message), zmq_links.PIECE):
                # Nothing is received during a send, so an unbroken run of them would look like silence.
                while time.monotonic() - self._heard > 2 * _BEAT_SECONDS and not self._ended.wait(0.01):
                    pass
                end = start + zmq_links.PIECE
                self._connection.send(bytes([end < len(message)]) + memoryview(message)[start:end])

    def exchange(self, message: bytes, most: int) -> bytearray:
        """The reply, which may have `most` bytes besides its record."""
        self._awaited_bytes = most + _LONGEST_TEXT
        self.send(message)
        if (reply := self._replies.get()) is None:
            self._replies.put(None)
            raise ShoalError(self.lost)
        return reply

    def lose(self, reason: str) -> None:
        self._end(reason)
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self, state: str, detail: str) -> None:
        """Leave the page in this state."""
        self._end(detail)
        self.tell(state=state, detail=detail, last=True)
        self._connection.close()

    def _end(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self.on_loss(reason)
            self._replies.put(None)
            self._ended.set()

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            self.tell()

    def _listen(self) -> None:
        reply = bytearray()
        try:
            while True:
                if isinstance(frame := self._next_frame(zmq_links.SILENCE_SECONDS), str):
                    continue
                reply += memoryview(frame)[1:]
                if len(reply) > self._awaited_bytes or not self._awaited_bytes:
                    raise ShoalError("it sent more than it was asked for")
                if frame[:1] == b"\0":
                    self._awaited_bytes = 0
                    self._replies.put(reply)
                    reply = bytearray()
        except ShoalError as error:
            self.lose(str(error))

    def _next_frame(self, patience: float) -> str | bytes:
        try:
            frame, self._heard = self._connection.recv(patience), time.monotonic()
            return frame
        except TimeoutError:
            raise ShoalError(f"its tab was silent for {patience:.0f} s, as when a phone sleeps") from None
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                raise ShoalError(f"it sent a frame that is over the limit of {LARGEST_FRAME} bytes") from None
            reason = closed.rcvd.reason if closed.rcvd else ""
            raise ShoalError(plain(reason) or "its tab was closed") from None
