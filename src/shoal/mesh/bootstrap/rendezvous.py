"""Forming a ZeroMQ group: the coordinator admits nodes until the world is whole, and deals out the ranks."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence

from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.mesh.collectives.zeromq import ZmqGroup
from shoal.mesh.transport.addresses import Address, parse_address
from shoal.mesh.transport.messages import MAX_WORLD, Hello, Welcome, is_name, pack, require_name, unpack
from shoal.mesh.transport.zmq_links import Event, Frame, Kind, Link, Links
from shoal.terminal import Say


@contextlib.contextmanager
def opening(token: str, say: Say) -> Iterator[Links]:
    """Links for a group to take over. They are closed only if the block fails."""
    links = Links(token, say)
    try:
        yield links
    except BaseException:
        links.close()
        raise


def admit(links: Links, name: str, world: int, say: Say, waiting: Callable[[int], None]) -> ZmqGroup:
    """Be rank 0, on links that listen. `waiting` is told often how many ranks there are, and may raise."""
    guests: dict[Link, Hello] = {}
    while len(guests) < world - 1:
        waiting(1 + len(guests))
        for link, event in links.poll():
            if isinstance(event, str):
                if link in guests:
                    say(f"{guests.pop(link).name} left before the mesh was whole: {event}")
            elif link.lost is None:
                try:
                    guests[link] = _vetted(event, list(guests.values()), world)
                    say(f"{guests[link].name} joined: {1 + len(guests)} of {world}")
                except ShoalError as error:
                    links.refuse(link, str(error))
    free = (rank for rank in range(1, world) if all(hello.rank != rank for hello in guests.values()))
    routes = {hello.rank or next(free): link for link, hello in guests.items()}
    hellos = [Hello(name, 0, None), *(guests[routes[rank]] for rank in range(1, world))]
    roll = secrets.randbits(32), tuple(x.name for x in hellos), tuple(x.address for x in hellos)
    for rank, link in routes.items():
        links.send(link, Frame(Kind.WELCOME, pack(Welcome(rank, *roll))))
    return ZmqGroup(links, Welcome(0, *roll), routes)


def join(
    links: Links, hello: Hello, addresses: Sequence[Address], waiting: Callable[[bool], None]
) -> ZmqGroup:
    """Dial the coordinator, at the first of its addresses that answers, and wait for a rank.

    `waiting` is told often whether the coordinator has answered, and may raise.
    """
    dialled = [links.dial(address, patient=True) for address in addresses]
    for link in dialled:
        links.send(link, Frame(Kind.BEAT))
    chosen: Link | None = None
    early: list[Event] = []
    while True:
        waiting(chosen is not None)
        events = links.poll()
        for place, (link, event) in enumerate(events):
            if link not in dialled:
                early.append((link, event))  # another node may have had its welcome first
            elif isinstance(event, str):
                dialled.remove(link)
                if link is chosen or not dialled:
                    raise ShoalError(f"cannot join the coordinator at {link.address}: {event}")
            elif link is chosen and event.kind is Kind.WELCOME:
                return _welcomed(links, link, event, early + events[place + 1 :])
        if not chosen and (chosen := next((x for x in dialled if x.heard is not None), None)):
            links.send(chosen, Frame(Kind.HELLO, pack(hello)))


def _vetted(frame: Frame, others: Sequence[Hello], world: int) -> Hello:
    if frame.kind is not Kind.HELLO:
        raise ShoalError("a node must begin by asking to join")
    hello, _ = unpack(frame.payload, Hello)
    require_name(hello.name)
    if len(others) == world - 1:
        raise ShoalError(f"the mesh already has its {world} ranks")
    if hello.rank is not None and not 0 < hello.rank < world:
        raise ShoalError(f"there is no rank {hello.rank} for a node: give --rank from 1 to {world - 1}")
    if hello.rank is not None and any(other.rank == hello.rank for other in others):
        raise ShoalError(f"another node is rank {hello.rank}: change --rank")
    if hello.address is not None:
        parse_address(hello.address)
    return hello


def _welcomed(links: Links, coordinator: Link, frame: Frame, early: list[Event]) -> ZmqGroup:
    with error_context("cannot join the coordinator"):
        welcome, _ = unpack(frame.payload, Welcome)
        sound = 0 < welcome.rank < len(welcome.names) == len(welcome.addresses) <= MAX_WORLD
        if not sound or welcome.session >> 32 or not all(map(is_name, welcome.names)):
            raise ShoalError("its welcome is malformed")
        routes = {0: coordinator} | {
            rank: links.dial(parse_address(address), patient=False)
            for rank, address in enumerate(welcome.addresses)
            if address is not None and rank not in (0, welcome.rank)
        }
    return ZmqGroup(links, welcome, routes, early)
