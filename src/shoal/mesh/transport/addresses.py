"""Addresses as people write them: HOST:PORT, with an IPv6 host in brackets."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal.errors import ShoalError

DEFAULT_PORT = 7461
"""It is fixed, so that a node finds the next coordinator where it found the last."""

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> Address:
        """With a numeric host, of IPv4 if there is a choice."""
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise ShoalError(
                f"cannot find the host {self.host!r}: check it, or give its IP address"
            ) from None
        return Address(str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolved().host).is_loopback

    def as_others_see_it(self) -> list[Address]:
        """Itself, or for a wildcard each of this machine's addresses."""
        if not ipaddress.ip_address(self.resolved().host).is_unspecified:
            return [self]
        import ifaddr

        hosts = [x.ip for adapter in ifaddr.get_adapters() for x in adapter.ips if isinstance(x.ip, str)]
        found = [Address(host, self.port) for host in hosts]
        return [address for address in found if not address.is_loopback] or found or [self]


EVERYWHERE = Address("0.0.0.0", DEFAULT_PORT)


def parse_address(text: str) -> Address:
    parts = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if parts is None or int(parts[3] or 0) >= 2**16:
        raise ShoalError(f"{text!r} is not an address: write HOST:PORT, such as 192.168.1.20:{DEFAULT_PORT}")
    return Address(parts[1] or parts[2], int(parts[3] or DEFAULT_PORT))


def parse_peers(peers: str | Sequence[str] | None, world: int | None = None) -> list[Address]:
    """None, the coordinator's address for a star, or an address for each rank."""
    listed = peers.split(",") if isinstance(peers, str) else peers or ()
    if not isinstance(listed, Iterable):
        raise ShoalError(f"peers are addresses, as text or in a list, and they are {peers!r}")
    addresses = list(map(parse_address, listed))
    if world is not None and len(addresses) not in (0, 1, world):
        raise ShoalError(
            f"a world of {world} takes one peer, the coordinator of a star, or {world}, one for each rank, "
            f"and there are {len(addresses)}"
        )
    if len(set(addresses)) != len(addresses):
        raise ShoalError("two peers have the same address: give each rank a port of its own")
    return addresses


def cannot_listen(address: Address, reason: str) -> ShoalError:
    return ShoalError(
        f"cannot listen on {address}: {reason.lower()}. "
        "Give --listen an address of this machine, with a free port"
    )
