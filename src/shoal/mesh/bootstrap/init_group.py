"""From what a user gives, such as a world, peers and a token, to a ProcessGroup on the right engine."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from shoal import terminal
from shoal.errors import ShoalError
from shoal.mesh.bootstrap.launch import MPI_ADVICE, under_mpi
from shoal.mesh.collectives.all_to_all import LoneGroup
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.transport import auth
from shoal.mesh.transport.addresses import EVERYWHERE, Address, parse_address, parse_peers
from shoal.mesh.transport.messages import LONGEST_NAME, MAX_WORLD, Hello, require_name
from shoal.ops.operands import argument_error, real
from shoal.system.polling import deadline_after
from shoal.terminal import Say, deduplicated
from shoal.train.validation import checked_int

if TYPE_CHECKING:
    from shoal.mesh.transport.zmq_links import Links

Engine: TypeAlias = Literal["zmq", "mpi"]

WAIT_SECONDS = 300.0

_PATIENCE_SECONDS = 10.0
"""After this long with nobody there, a person is told what may be wrong."""
_WHY_UNDISCOVERED = (
    "Discovery is multicast, which does not cross routers or VPNs, and which guest Wi-Fi, containers and "
    "firewalls (UDP port 5353) often block."
)


def own_name() -> str:
    return socket.gethostname()[:LONGEST_NAME] or "node"


def chosen_engine(engine: str | None) -> Engine:
    if engine not in (None, "zmq", "mpi"):
        raise ShoalError(f"the engine is zmq or mpi, and {engine!r} is neither")
    return "mpi" if engine == "mpi" or (engine is None and under_mpi()) else "zmq"


def check_wait(wait: float | None) -> None:
    if wait is not None and not real("a mesh", "wait", wait) >= 0:
        raise argument_error("a mesh", f"wait must be 0 seconds or more, and it is {wait}")


def process_group(
    world: int | None = None,
    rank: int = 0,
    *,
    engine: Engine | None = None,
    peers: str | Sequence[str] | None = None,
    listen: str | None = None,
    token: str | None = None,
    wait: float = WAIT_SECONDS,
) -> ProcessGroup:
    """Join a group whose ranks all run a program of yours. Under MPI's launcher it needs no arguments."""
    if chosen_engine(engine) == "mpi":
        return mpi_group(world)
    check_wait(wait)
    addresses = parse_peers(peers, world)
    if checked_int("process_group", "rank", rank) == 0:
        return Host(world, addresses, listen, token, wait, terminal.say).gather()
    return Guest(addresses, rank, listen, auth.required_token(token), own_name(), terminal.say).join(wait)


def mpi_group(world: int | None) -> ProcessGroup:
    try:
        from shoal.mesh.collectives.mpi import MpiGroup
    except (ImportError, RuntimeError) as error:  # the second is how mpi4py says that it found no MPI library
        raise ShoalError(f"MPI is not available ({str(error).splitlines()[0]}): {MPI_ADVICE}") from None
    group = MpiGroup(own_name())
    if world not in (None, group.world):
        group.close()
        raise ShoalError(f"the world is {world}, and MPI started {group.world}: use `mpiexec -n {world}`")
    return group


class Gateway(Protocol):
    """A listener in front of the links, through which ranks that do not speak ZeroMQ join too."""

    address: Address

    def invitation(self, addresses: Sequence[Address]) -> str: ...

    def stop_gathering(self) -> None: ...


@dataclass
class Host:
    """Rank 0 of a ZeroMQ group."""

    world: int | None
    peers: Sequence[Address]
    listen: str | None
    token: str | None
    wait: float
    say: Say
    browsers: Callable[[Links, Address, int, str, Say], Gateway] | None = None
    """If they may join, it opens their gateway, given the address, the world and the token."""

    def gather(
        self, start: Callable[[int, Address], None] | None = None, watch: Callable[[], None] = lambda: None
    ) -> ProcessGroup:
        """Wait for the nodes. People are told how to start them, unless `start` does it.

        `start` is given the number of ranks that are not left for a browser.
        """
        world = checked_int(
            "a mesh", "world", max(len(self.peers), 1) if self.world is None else self.world, 1
        )
        if world > MAX_WORLD:
            raise ShoalError(f"ZeroMQ joins at most {MAX_WORLD} ranks: use MPI for {world}")
        if world == 1:
            return LoneGroup(0, [own_name()])
        from shoal.mesh.bootstrap import rendezvous

        token, say = auth.given_token(self.token) or auth.kept_token(), deduplicated(self.say)
        wanted = parse_address(self.listen) if self.listen else self.peers[0] if self.peers else EVERYWHERE
        discoverable = not (start or self.peers or wanted.is_loopback)
        with rendezvous.opening(token, say) as links, contextlib.ExitStack() as stack:
            if door := self.browsers and self.browsers(links, wanted, world, token, say):
                stack.callback(door.stop_gathering)
            bound = door.address if door else links.listen(wanted)
            reachable = [self.peers[0]] if self.peers and self.peers[0].port else bound.as_others_see_it()
            if start:
                start(world - bool(self.browsers), reachable[0])
            else:
                self.say(self._invitation(world, reachable[0], token, discoverable))
            if door:
                self.say(door.invitation(reachable))
            if discoverable:
                from shoal.mesh.bootstrap.discovery import advertising

                stack.enter_context(advertising(reachable, token, say))
            advice = f"{_WHY_UNDISCOVERED} " * discoverable + (
                f"Give each node --peers {' or '.join(map(str, reachable))}, "
                f"and let TCP port {bound.port} through this machine's firewall."
            )
            slow, late = map(deadline_after, (_PATIENCE_SECONDS, self.wait))

            def waiting(present: int) -> None:
                watch()
                if late():
                    raise ShoalError(f"only {present} of {world} ranks came in {self.wait:g} s. {advice}")
                if slow() and discoverable:
                    say(f"Still waiting. {advice}")

            return rendezvous.admit(links, own_name(), world, say, waiting)

    def _invitation(self, world: int, address: Address, token: str, discoverable: bool) -> str:
        if len(self.peers) > 1:
            listed = ",".join(map(str, self.peers))
            commands = [f"  shoal node --peers {listed} --rank {n} --token {token}" for n in range(1, world)]
        else:
            commands = [f"  shoal node --peers {address} --token {token}"]
        heading = f"Waiting for {world - 1} more of {world} ranks. On each other machine, run:"
        footing = ["On this network, --peers may be left out."] * discoverable
        return "\n".join([heading, *commands, *footing])


@dataclass
class Guest:
    """Any other rank of a ZeroMQ group. With no peers it finds the coordinator by discovery."""

    peers: Sequence[Address]
    rank: int | None
    listen: str | None
    token: str
    name: str
    say: Say

    def __post_init__(self) -> None:
        if len(self.peers) > 1 and not (self.rank and 0 < self.rank < len(self.peers)):
            raise ShoalError(f"with a peer for each rank, give --rank from 1 to {len(self.peers) - 1}")
        if self.listen and len(self.peers) < 2:
            raise ShoalError(
                "a node of a star only dials out: leave out --listen, or give a peer for each rank"
            )
        require_name(self.name)
        if self.listen:
            parse_address(self.listen)

    def join(self, wait: float | None, *, quiet: bool = False) -> ProcessGroup:
        """Unless it is `quiet`, a long wait brings advice on what may be wrong."""
        from shoal.mesh.bootstrap import rendezvous

        slow, late = map(deadline_after, (_PATIENCE_SECONDS, wait))

        def complain(problem: str) -> None:
            if late():
                raise ShoalError(problem)
            if slow() and not quiet:
                self.say(problem)

        addresses = self.peers[:1]
        if not addresses:
            from shoal.mesh.bootstrap.discovery import find

            advice = "Add --peers HOST:PORT, as in the command that the coordinator prints"
            problem = f"Discovery has found no coordinator. {_WHY_UNDISCOVERED} {advice}"
            addresses = find(self.token, self.say, lambda: complain(problem))
        stale = deadline_after(None if self.peers else _PATIENCE_SECONDS)

        def waiting(answered: bool) -> None:
            silence = f"Nobody answers at {addresses[0]}: start the coordinator, or check its firewall"
            if not answered and stale():
                raise ShoalError(silence)
            complain("The coordinator is waiting for other nodes" if answered else silence)

        own = self.peers[self.rank] if self.rank and len(self.peers) > 1 else None
        with rendezvous.opening(self.token, self.say) as links:
            if own:
                links.listen(parse_address(self.listen) if self.listen else own)
            return rendezvous.join(links, Hello(self.name, self.rank, own and str(own)), addresses, waiting)
