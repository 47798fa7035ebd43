"""The ZeroMQ engine. A thread tends the links, so heartbeats and relaying go on while the rank computes."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Iterable, Mapping

from shoal.errors import ShoalError
from shoal.mesh.collectives.all_to_all import ExchangeGroup
from shoal.mesh.collectives.process_group import Delivery, explanation
from shoal.mesh.transport.messages import Channel, Loss, Welcome, pack
from shoal.mesh.transport.zmq_links import PIECE, Event, Frame, Kind, Link, Links
from shoal.system import format_bytes, usable_memory


class ZmqGroup(ExchangeGroup):
    """`routes` has a link for each rank that this one reaches directly. Rank 0 relays to the rest."""

    engine = "zmq"

    def __init__(
        self, links: Links, welcome: Welcome, routes: Mapping[int, Link], early: Iterable[Event] = ()
    ) -> None:
        super().__init__(welcome.rank, welcome.names)
        self._links, self._routes, self._session = links, dict(routes), welcome.session
        self._ranks = {link: rank for rank, link in routes.items()}
        self._outgoing: deque[tuple[int, Channel, bytes | memoryview]] = deque()
        self._incoming: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        self._partial: dict[int, tuple[memoryview, int]] = {}
        """The message that is arriving from each rank, and how much of it has."""
        self._fault: str | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._tend, args=[early], name="shoal links", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A node that has left may dial again before rank 0 has closed, and should wait for the next."""
        if self.rank == 0:
            self._links.accepting = False
        super().close()

    def _transmit(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        if self._fault:
            raise ShoalError(self._fault)
        self._outgoing.append((rank, channel, message))
        self._links.wake()

    def _receive(self) -> Delivery:
        if delivery := self._incoming.get():
            return delivery
        self._incoming.put(None)
        raise ShoalError(self._fault)

    def _arrival(self) -> Delivery | None:
        return None if self._incoming.empty() else self._receive()

    def _shut(self) -> None:
        self._stopping = True
        self._links.wake()
        self._thread.join()
        self._links.close()
        self._outboxes, self._partial = {}, {}

    def _abort(self, reason: str) -> None:
        self._fault = self._fault or reason
        self._shut()

    def _tend(self, events: Iterable[Event]) -> None:
        try:
            while True:
                for link, event in events:
                    self._handle(link, event)
                stopping = self._stopping
                while self._outgoing:
                    self._dispatch(*self._outgoing.popleft())
                if stopping:
                    break
                events = self._links.poll()
        except Exception as error:
            self._fault = self._fault or explanation(error)
        if self._fault:
            self._links.send_to_all(
                Frame(Kind.FAULT, self._fault.encode(errors="replace"), session=self._session)
            )
        self.alarm[0] += 1
        self._incoming.put(None)

    def _dispatch(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        if not (link := self._routes.get(rank) or self._routes.get(0)):
            return  # the coordinator has lost that rank
        for start in range(0, len(message), PIECE):
            piece = memoryview(message)[start : start + PIECE]
            self._links.send(
                link, Frame(Kind.DATA, piece, channel, self.rank, rank, self._session, len(message))
            )

    def _handle(self, link: Link, event: Frame | str) -> None:
        if isinstance(event, str):
            if link in self._ranks:
                where = f", at {link.address}" if link.address else ""
                self._lose(link, f"{self.name_of(self._ranks[link])} is lost: {event}{where}")
        elif event.kind is Kind.HELLO:
            self._links.refuse(link, f"the mesh already has its {self.world} ranks")
        elif event.session != self._session:
            self._links.refuse(link, "a frame is not of this mesh")
        elif event.kind is Kind.FAULT:
            self._lose(link, event.text)
        elif problem := self._objection(link, event):
            self._links.refuse(link, problem)
        elif event.target != self.rank:
            if onward := self._routes.get(event.target):
                self._links.send(onward, event)
        else:
            self._collect(event)

    def _lose(self, link: Link, reason: str) -> None:
        """The others hear of it before anything that this rank does about it."""
        if not self.outlives_losses:
            raise ShoalError(reason)
        if (rank := self._ranks.pop(link, None)) is not None:
            del self._routes[rank]
            self._partial.pop(rank, None)
            link.lost, notice = link.lost or reason, pack(Loss(rank, reason))
            for other in self._routes:
                self._dispatch(other, Channel.LOSS, notice)
            self._deliver(0, Channel.LOSS, memoryview(notice))

    def _objection(self, link: Link, frame: Frame) -> str | None:
        if self.rank == 0:
            routed = frame.source == self._ranks.get(link) and frame.target < self.world
        else:
            routed = frame.source in self._others and frame.target == self.rank
        routed &= frame.channel != Channel.LOSS or frame.source == 0
        if frame.kind is not Kind.DATA or not routed or frame.channel > max(Channel):
            return "a frame is malformed"
        if frame.target != self.rank:
            return None
        if frame.size > usable_memory():
            return f"a message of {format_bytes(frame.size)} is too large for this machine's memory"
        message, filled = self._partial.get(frame.source, (None, 0))
        if filled + len(frame.payload) > frame.size or (message is not None and len(message) != frame.size):
            return "a frame is malformed: it does not fit its message"
        return None

    def _collect(self, frame: Frame) -> None:
        channel = Channel(frame.channel)
        begun = self._partial.pop(frame.source, None)
        message, start = begun or (self._room_for(channel, frame.size), 0)
        message[start : (end := start + len(frame.payload))] = frame.payload
        if end < frame.size:
            self._partial[frame.source] = message, end
        else:
            self._deliver(frame.source, channel, message)

    def _deliver(self, sender: int, channel: Channel, message: memoryview) -> None:
        if channel is Channel.LOSS:
            self.alarm[0] += 1
        self._incoming.put((sender, channel, message))
