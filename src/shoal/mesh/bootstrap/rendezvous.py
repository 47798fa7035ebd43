"""The ZeroMQ rendezvous protocol: the coordinator admits nodes until all have joined, then assigns ranks."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence

from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.mesh.collectives.zeromq import ZmqGroup
from shoal.mesh.transport.addresses import Address, parse_address
from shoal.mesh.transport.messages import MAX_WORLD, Hello, Welcome, is_valid_name, pack, unpack, unpack_hello
from shoal.mesh.transport.zmq_links import FrameKind, Link, LinkEvent, LinkManager, WireFrame
from shoal.terminal import LogFn


@contextlib.contextmanager
def open_links(token: str, log: LogFn) -> Iterator[LinkManager]:
    """Yield a new `LinkManager` for a process group to take over, and close it only if the block raises."""
    links = LinkManager(token, log)
    try:
        yield links
    except BaseException:
        links.close()
        raise


def admit(links: LinkManager, name: str, world: int, log: LogFn, on_wait: Callable[[int], None]) -> ZmqGroup:
    """Run the coordinator's side of the rendezvous on links that are listening, and return rank 0's group.

    `on_wait` is called regularly with the number of ranks so far, and may raise to end the wait.
    """
    joined: dict[Link, Hello] = {}
    while len(joined) < world - 1:
        on_wait(1 + len(joined))
        for link, event in links.poll():
            if isinstance(event, str):
                if link in joined:
                    log(f"{joined.pop(link).name} left before all ranks had joined: {event}")
            elif link.lost is None:
                try:
                    joined[link] = _check_hello(event, list(joined.values()), world)
                    log(f"{joined[link].name} joined: {1 + len(joined)} of {world}")
                except ShoalError as error:
                    links.refuse(link, str(error))
    free_ranks = (rank for rank in range(1, world) if all(hello.rank != rank for hello in joined.values()))
    routes = {hello.rank or next(free_ranks): link for link, hello in joined.items()}
    hellos = [Hello(name, 0, None), *(joined[routes[rank]] for rank in range(1, world))]
    membership = secrets.randbits(32), tuple(x.name for x in hellos), tuple(x.address for x in hellos)
    for rank, link in routes.items():
        links.send(link, WireFrame(FrameKind.WELCOME, pack(Welcome(rank, *membership))))
    return ZmqGroup(links, Welcome(0, *membership), routes)


def join(
    links: LinkManager, hello: Hello, addresses: Sequence[Address], on_wait: Callable[[bool], None]
) -> ZmqGroup:
    """Run a node's side of the rendezvous: use the first coordinator address that answers, and await a rank.

    `on_wait` is called regularly with whether the coordinator has answered, and may raise to end the wait.
    """
    candidates = [links.connect(address, wait_forever=True) for address in addresses]
    for link in candidates:
        links.send(link, WireFrame(FrameKind.HEARTBEAT))
    coordinator: Link | None = None
    early_events: list[LinkEvent] = []
    while True:
        on_wait(coordinator is not None)
        events = links.poll()
        for index, (link, event) in enumerate(events):
            if link not in candidates:
                # Another node may be welcomed first and connect to this one, so keep its frames for later.
                early_events.append((link, event))
            elif isinstance(event, str):
                candidates.remove(link)
                if link is coordinator or not candidates:
                    raise ShoalError(f"cannot join the coordinator at {link.address}: {event}")
            elif link is coordinator and event.kind is FrameKind.WELCOME:
                return _group_from_welcome(links, link, event, early_events + events[index + 1 :])
        if not coordinator and (answered := [x for x in candidates if x.last_seen is not None]):
            links.send(coordinator := answered[0], WireFrame(FrameKind.HELLO, pack(hello)))


def _check_hello(frame: WireFrame, others: Sequence[Hello], world: int) -> Hello:
    """Decode a node's request to join, and raise if it is invalid or conflicts with the nodes so far."""
    if frame.kind is not FrameKind.HELLO:
        raise ShoalError("a node must begin by asking to join")
    hello = unpack_hello(frame.payload)
    if len(others) == world - 1:
        raise ShoalError(f"the mesh already has its {world} ranks")
    if hello.rank is not None and not 0 < hello.rank < world:
        raise ShoalError(f"there is no rank {hello.rank} for a node: give --rank from 1 to {world - 1}")
    if hello.rank is not None and any(other.rank == hello.rank for other in others):
        raise ShoalError(f"another node is rank {hello.rank}: change --rank")
    if hello.address is not None:
        parse_address(hello.address)
    return hello


def _group_from_welcome(
    links: LinkManager, coordinator: Link, frame: WireFrame, early_events: list[LinkEvent]
) -> ZmqGroup:
    """Validate the coordinator's `Welcome`, connect to the nodes that listen, and return the group."""
    with error_context("cannot join the coordinator"):
        welcome, _ = unpack(frame.payload, Welcome)
        valid = 0 < welcome.rank < len(welcome.names) == len(welcome.addresses) <= MAX_WORLD
        if not valid or welcome.session >> 32 or not all(map(is_valid_name, welcome.names)):
            raise ShoalError("its Welcome message is malformed")
        routes = {0: coordinator} | {
            rank: links.connect(parse_address(address), wait_forever=False)
            for rank, address in enumerate(welcome.addresses)
            if address is not None and rank not in (0, welcome.rank)
        }
    return ZmqGroup(links, welcome, routes, early_events)
