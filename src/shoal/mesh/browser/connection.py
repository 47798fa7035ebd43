"""The coordinator's end of the WebSocket to one browser tab: authentication, heartbeats and chunked messages.

Text frames carry JSON status updates for the page. Binary frames carry chunks of the messages to and from the
page's web worker, and a frame's first byte says whether more chunks follow.

The page answers incoming frames with an empty text frame as its heartbeat, which proves that its own code is
running. WebSocket pings would not prove that, because a browser answers them even for a frozen tab.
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
from shoal.formats import json_structs
from shoal.formats.file_io import error_context
from shoal.mesh.transport import auth
from shoal.mesh.transport.zmq_links import HEARTBEAT_TIMEOUT_SECONDS, MAX_CHUNK_BYTES
from shoal.terminal import escape

MAX_FRAME_BYTES = MAX_CHUNK_BYTES + 1
HANDSHAKE_SECONDS = 10.0

_MAX_JSON_BYTES = 2048
_HEARTBEAT_SECONDS = 0.5


@dataclass
class TabHello:
    """A tab's reply to the coordinator's challenge, with the tab's description of itself."""

    proof: str
    """An HMAC of the challenge, which proves that the tab has the token without sending the token."""
    name: str
    platform: str
    memory: int


def token_proof(token: str, challenge: str) -> str:
    return auth.derive_key(token, f"tab {challenge}").hex()


def parse_record(cls: type[json_structs.Record], text: str | bytes | bytearray) -> json_structs.Record:
    """Decode a JSON record from a tab, after checking its size."""
    with error_context("the browser's message is malformed"):
        if len(text) > _MAX_JSON_BYTES:
            raise ShoalError(f"its record has {len(text)} bytes, and the limit is {_MAX_JSON_BYTES}")
        return json_structs.loads(cls, text)


def shutdown_socket(sock: socket.socket) -> None:
    """Shut a socket down in both directions, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class TabConnection:
    """The WebSocket to one browser tab.

    Only one thread at a time may call `send` and `exchange`. The other methods are thread-safe.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.lost: str | None = None
        self.on_loss: Callable[[str], None] = lambda reason: None
        """A callback that gets the reason when the connection ends, before any pending `exchange` fails."""
        self._ended = threading.Event()
        self._replies: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        self._max_reply_bytes, self._last_seen = 0, time.monotonic()

    def handshake(self, token: str, page_version: str) -> TabHello:
        """Authenticate the tab by challenge and response, then start the receive and heartbeat threads."""
        challenge = secrets.token_hex(16)
        # Never rename the key `edition`: open pages of every version read it to decide whether to reload.
        self.notify(challenge=challenge, edition=page_version)
        hello = parse_record(TabHello, self._next_frame(HANDSHAKE_SECONDS))
        expected = token_proof(token, challenge).encode()
        if not hmac.compare_digest(hello.proof.encode(errors="replace"), expected):
            raise ShoalError("its token is wrong")
        for loop in (self._receive_loop, self._send_heartbeats):
            threading.Thread(target=loop, name="shoal tab", daemon=True).start()
        return hello

    def notify(self, **status: object) -> None:
        """Send the page a JSON status update. With no fields, the update serves as a heartbeat."""
        with contextlib.suppress(ConnectionClosed):
            self._connection.send(json.dumps(status))

    def send(self, message: bytes) -> None:
        """Send a message to the tab's web worker. If the tab is lost, the next `exchange` raises instead."""
        with contextlib.suppress(ConnectionClosed):
            for start in range(0, len(message), MAX_CHUNK_BYTES):
                # The WebSocket cannot receive while it sends, so a long send pauses to let heartbeats in.
                while time.monotonic() - self._last_seen > 2 * _HEARTBEAT_SECONDS and self.lost is None:
                    time.sleep(0.01)
                end = start + MAX_CHUNK_BYTES
                self._connection.send(bytes([end < len(message)]) + memoryview(message)[start:end])

    def exchange(self, message: bytes, max_payload: int) -> bytearray:
        """Send a request and wait for the reply, which may hold `max_payload` bytes besides its header."""
        self._max_reply_bytes = max_payload + _MAX_JSON_BYTES
        self.send(message)
        if (reply := self._replies.get()) is None:
            self._replies.put(None)
            raise ShoalError(self.lost)
        return reply

    def drop(self, reason: str) -> None:
        """Mark the tab as lost, and cut the connection without a closing handshake."""
        self._end(reason)
        shutdown_socket(self._connection.socket)

    def close(self, state: str, detail: str) -> None:
        """Close the connection gracefully, after telling the page which final state and detail to show."""
        self._end(detail)
        self.notify(state=state, detail=detail, final=True)
        self._connection.close()

    def _end(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self.on_loss(reason)
            self._replies.put(None)
            self._ended.set()

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            self.notify()

    def _receive_loop(self) -> None:
        reply = bytearray()
        try:
            while True:
                if isinstance(frame := self._next_frame(HEARTBEAT_TIMEOUT_SECONDS), str):
                    continue
                reply += memoryview(frame)[1:]
                if len(reply) > self._max_reply_bytes or not self._max_reply_bytes:
                    raise ShoalError("it sent more than it was asked for")
                if frame[:1] == b"\0":
                    self._max_reply_bytes = 0
                    self._replies.put(reply)
                    reply = bytearray()
        except ShoalError as error:
            self.drop(str(error))

    def _next_frame(self, timeout: float) -> str | bytes:
        try:
            frame, self._last_seen = self._connection.recv(timeout), time.monotonic()
            return frame
        except TimeoutError:
            raise ShoalError(f"its tab was silent for {timeout:.0f} s, as when a phone sleeps") from None
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                raise ShoalError(f"it sent a frame over the limit of {MAX_FRAME_BYTES} bytes") from None
            reason = closed.rcvd.reason if closed.rcvd else ""
            raise ShoalError(escape(reason) or "its tab was closed") from None
