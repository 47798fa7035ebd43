"""ZeroMQ connections that carry frames: authenticated and encrypted with CURVE, and watched by heartbeats.

Heartbeats are frames too, rather than ZeroMQ's own, since a listening socket does not tell which peer failed.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import zmq
from zmq.utils import z85

from shoal.errors import ShoalError
from shoal.mesh.transport import auth
from shoal.mesh.transport.addresses import Address, cannot_listen, parse_address
from shoal.mesh.transport.messages import PROTOCOL
from shoal.terminal import Say, plain_lines

Socket: TypeAlias = "zmq.Socket[bytes]"

PIECE = 256 << 10
"""The largest payload. A slow link delivers one often enough to show that it is alive."""
SILENCE_SECONDS = 7.0

_BEAT_SECONDS = 0.5
_LONGEST_DRAIN = 0.25
_MOST_BROKEN_HANDSHAKES = 5
"""A listener with another token hangs up on every handshake. One that is closing does so once or twice."""
_HARD_LIMIT = 16 << 20
"""Above this, ZeroMQ cuts the connection before it allocates anything, and so before we can say why."""
_HEADER = struct.Struct("<HBBHHIQ")
"""The protocol, then a frame's fields. The first two, and the value of REFUSE, never change."""
_HANDSHAKE_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
"""ZeroMQ does not dial again after these."""
_DIAL_EVENTS = (
    zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _HANDSHAKE_REJECTED
)


class Kind(enum.IntEnum):
    REFUSE = 0
    BEAT = 1
    HELLO = 2
    WELCOME = 3
    DATA = 4
    FAULT = 5
    GONE = 6
    """The sender is lost, and can still say why."""


class Frame(NamedTuple):
    kind: Kind
    payload: bytes | memoryview = b""
    channel: int = 0
    source: int = 0
    target: int = 0
    session: int = 0
    size: int = 0
    """Of the whole message that the payload is a piece of."""

    @property
    def text(self) -> str:
        """Another machine's words go into errors, where they must not drive a terminal."""
        return plain_lines(str(self.payload[:2000], errors="replace"))


@dataclass(eq=False)
class Link:
    socket: Socket
    heard: float | None
    """None while it waits, for however long, for someone to answer."""
    identity: bytes | None = None
    """What the listening socket knows it by. A link that was dialled has a socket to itself."""
    address: Address | None = None
    monitor: Socket | None = None
    lost: str | None = None
    broken_handshakes: int = 0
    """Since the last time that nobody was listening at its address."""


Event: TypeAlias = tuple[Link, Frame | str]
"""A frame, or else the reason that the link is gone."""


class Links:
    """One thread at a time may use it, and must keep calling `poll`. Any may call `wake` and `sever`."""

    def __init__(self, token: str, say: Say) -> None:
        self._say = say
        self._server_keys, self._client_keys = (_keys(token, side) for side in ("server", "client"))
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.linger = 0
        self._poller = zmq.Poller()
        self._readers: dict[object, Callable[[], None]] = {}
        self._links: dict[object, Link] = {}
        self._events: list[Event] = []
        self._next_beat = 0.0
        self._severed: str | None = None
        self.accepting = True
        """Once it is false, new callers get no answer, and so go on waiting for the next listener."""
        self.dependents = contextlib.ExitStack()
        """What is closed once the links are."""
        self._ringing = threading.Lock()
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self._poller.register(self._alarm, zmq.POLLIN)

    def listen(self, address: Address) -> Address:
        """Accept links, and return the address with the port that it got."""
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self._watch(gate, lambda: self._authenticate(gate))
        socket = self._socket(zmq.ROUTER, numeric := address.resolved())
        socket.curve_server, socket.curve_secretkey = True, self._server_keys[1]
        socket.router_mandatory = True
        monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        self._watch(monitor, lambda: self._report_stranger(monitor))
        self._watch(socket, lambda: self._read_listener(socket))
        try:
            socket.bind(f"tcp://{numeric}")
        except zmq.ZMQError as error:
            raise cannot_listen(address, zmq.strerror(error.errno or 0)) from None
        endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        return address._replace(port=parse_address(endpoint.removeprefix("tcp://")).port)

    def dial(self, address: Address, *, patient: bool) -> Link:
        """A link that holds frames until it is up. Unless it is patient, it is lost if that takes long."""
        socket = self._socket(zmq.DEALER, numeric := address.resolved())
        socket.curve_serverkey = self._server_keys[0]
        socket.curve_publickey, socket.curve_secretkey = self._client_keys
        socket.reconnect_ivl_max, socket.connect_timeout = 1000, 3000
        monitor = socket.get_monitor_socket(_DIAL_EVENTS)
        heard = None if patient else time.monotonic()
        link = self._links[socket] = Link(socket, heard, address=address, monitor=monitor)
        self._watch(socket, lambda: self._accept(link, _parts(socket)))
        self._watch(monitor, lambda: self._note_ending(link, monitor))
        socket.connect(f"tcp://{numeric}")
        return link

    def send(self, link: Link, frame: Frame) -> None:
        """Never waits, and never raises: `poll` reports a link that is gone."""
        if link.socket.closed or (self._severed and frame.kind is not Kind.GONE):
            return
        parts = [_HEADER.pack(PROTOCOL, frame.kind, *frame[2:]), frame.payload]
        try:
            link.socket.send_multipart([link.identity, *parts] if link.identity else parts, zmq.NOBLOCK)
        except zmq.ZMQError:
            link.lost = link.lost or "its connection closed"

    def send_to_all(self, frame: Frame) -> None:
        for link in self._links.values():
            if link.heard is not None:
                self.send(link, frame)

    def refuse(self, link: Link, reason: str) -> None:
        """Tell both ends why, and give the link up."""
        if link.lost is None:
            self.send(link, Frame(Kind.REFUSE, reason.encode()))
            self._say(f"Refused a peer: {reason}")
            link.lost = f"it was refused: {reason}"

    def poll(self) -> list[Event]:
        """Wait for frames, a `wake` or the next heartbeat. A link's loss comes after its last frames."""
        wait = max(self._next_beat - time.monotonic(), 0)
        ready, deadline = self._poller.poll(math.ceil(1000 * wait)), time.monotonic() + _LONGEST_DRAIN
        if any(source == self._alarm for source, _ in ready):
            os.read(self._alarm, 4096)
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_SECONDS
            self.send_to_all(Frame(Kind.BEAT))
        while readers := [self._readers[x] for x, _ in self._poller.poll(0) if x in self._readers]:
            for read in readers:
                read()
            if time.monotonic() > deadline:
                break
        if self._severed:
            for link in self._links.values():
                self.send(link, Frame(Kind.GONE, self._severed.encode()))
                link.lost = self._severed
        self._retire_lost()
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        with self._ringing, contextlib.suppress(BlockingIOError):
            if not self._context.closed:
                os.write(self._bell, b".")

    def sever(self, reason: str) -> None:
        """Send nothing more, and have every link lost, at both of its ends, for this reason."""
        self._severed = reason
        self.wake()

    def close(self) -> None:
        if self._context.closed:
            return
        for link in self._links.values():
            link.socket.linger = _linger(link)
        for socket in self._readers:
            assert isinstance(socket, zmq.Socket)
            socket.close()
        self._context.destroy()
        self._readers.clear()  # they refer back to this object
        with self._ringing:
            os.close(self._alarm)
            os.close(self._bell)
        self.dependents.close()

    def _socket(self, kind: int, address: Address) -> Socket:
        socket = self._context.socket(kind)
        socket.ipv6, socket.maxmsgsize = ":" in address.host, _HARD_LIMIT
        socket.sndhwm = 0  # so that no send waits. The layers above limit how much is under way
        return socket

    def _watch(self, socket: Socket, read: Callable[[], None]) -> None:
        self._readers[socket] = read
        self._poller.register(socket, zmq.POLLIN)

    def _authenticate(self, gate: Socket) -> None:
        """Answer a request of ZAP, ZeroMQ's RFC 27."""
        version, request, *_, key = gate.recv_multipart()
        known = key == z85.decode(self._client_keys[0])
        gate.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def _report_stranger(self, monitor: Socket) -> None:
        _event(monitor)
        self._say("Refused a peer: its token is wrong, or it is not Shoal")

    def _note_ending(self, link: Link, monitor: Socket) -> None:
        """Until somebody has answered, ZeroMQ dials again when a connection ends, and the link lives on."""
        event = _event(monitor)
        link.broken_handshakes += event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if event & _HANDSHAKE_REJECTED or link.broken_handshakes >= _MOST_BROKEN_HANDSHAKES:
            link.lost = link.lost or "it broke off the handshake, as it does when the token is wrong"
        elif event == zmq.EVENT_CLOSED:  # an attempt to connect failed
            link.broken_handshakes = 0
        elif link.heard is not None:
            link.lost = link.lost or "its connection closed"
        else:
            self.send(link, Frame(Kind.BEAT))  # the one that asked for an answer may have gone with it

    def _read_listener(self, socket: Socket) -> None:
        sender, *parts = _parts(socket)
        if (identity := bytes(sender)) not in self._links:
            if not self.accepting:
                return
            self._links[identity] = Link(socket, None, identity)
            self._next_beat = 0.0  # the caller waits to hear that someone is there
        self._accept(self._links[identity], parts)

    def _accept(self, link: Link, parts: list[memoryview]) -> None:
        link.heard = time.monotonic()
        try:
            frame = _parse(parts)
        except ShoalError as error:
            self.refuse(link, str(error))
            return
        if frame.kind is Kind.REFUSE:
            link.lost = f"it refused this node: {frame.text}"
        elif frame.kind is Kind.GONE:
            link.lost = frame.text
        elif frame.kind is not Kind.BEAT:
            self._events.append((link, frame))

    def _retire_lost(self) -> None:
        for key, link in list(self._links.items()):
            if link.heard is not None and time.monotonic() - link.heard > SILENCE_SECONDS:
                link.lost = link.lost or f"it was silent for {SILENCE_SECONDS:.0f} s"
            if link.lost:
                del self._links[key]
                self._events.append((link, link.lost))
            if link.lost and link.monitor:
                link.socket.disable_monitor()
                for socket in (link.socket, link.monitor):
                    self._poller.unregister(socket)
                    del self._readers[socket]
                    socket.close(_linger(link))


def _linger(link: Link) -> int:
    """The milliseconds that its last frames get to leave."""
    return 0 if link.heard is None else 500


def _keys(token: str, side: str) -> tuple[bytes, bytes]:
    secret = z85.encode(auth.derive(token, side))
    return zmq.curve_public(secret), secret


def _event(monitor: Socket) -> int:
    """pyzmq's own reader would import asyncio."""
    return int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)


def _parts(socket: Socket) -> list[memoryview]:
    """The next message, still in ZeroMQ's own memory."""
    return [part.buffer for part in socket.recv_multipart(copy=False)]


def _parse(parts: list[memoryview]) -> Frame:
    header, payload = parts if len(parts) == 2 else (b"", b"")
    if header[2:3] == bytes([Kind.REFUSE]):
        return Frame(Kind.REFUSE, payload)
    if len(header) >= 3 and (version := int.from_bytes(header[:2], "little")) != PROTOCOL:
        raise ShoalError(
            f"protocol version {version} cannot talk to version {PROTOCOL}: install the same Shoal on both"
        )
    if len(header) != _HEADER.size or header[2] > max(Kind):
        raise ShoalError("a frame is malformed")
    if len(payload) > PIECE:
        raise ShoalError(f"a frame of {len(payload)} bytes is over the limit of {PIECE}")
    _, kind, *fields = _HEADER.unpack(header)
    return Frame(Kind(kind), payload, *fields)
