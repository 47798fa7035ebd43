"""Advertising and discovering a coordinator on the local network by multicast DNS (zeroconf)."""

from __future__ import annotations

import contextlib
import queue
import secrets
from collections.abc import Callable, Iterator, Sequence

import zeroconf

from shoal.errors import ShoalError
from shoal.mesh.transport import auth
from shoal.mesh.transport.addresses import Address
from shoal.terminal import LogFn, rate_limited

_SERVICE = "_shoal._tcp.local."
_MESH_ID_KEY = "mesh"


@contextlib.contextmanager
def advertising(addresses: Sequence[Address], token: str, log: LogFn) -> Iterator[None]:
    """Advertise a coordinator by mDNS during the block, only on the networks where it listens."""
    name, hosts = f"shoal-{secrets.token_hex(6)}", [address.resolved().host for address in addresses]
    service = zeroconf.ServiceInfo(
        _SERVICE,
        f"{name}.{_SERVICE}",
        addresses[0].port,
        properties={_MESH_ID_KEY: _mesh_id(token)},
        server=f"{name}.local.",
        parsed_addresses=hosts,
    )
    with contextlib.ExitStack() as stack:
        try:
            # A random service name cannot conflict, so `cooperating_responders` skips the mDNS probing.
            responder = stack.enter_context(zeroconf.Zeroconf(hosts))
            responder.register_service(service, cooperating_responders=True)
        except (OSError, RuntimeError, zeroconf.Error) as error:
            log(f"Discovery is off ({error}), so nodes must be given --peers")
        yield


def find_coordinator(token: str, log: LogFn, on_wait: Callable[[], None]) -> list[Address]:
    """Block until a coordinator with this token is discovered, and return its addresses.

    `on_wait` is called regularly during the search, and may raise to end it.
    """
    names: queue.SimpleQueue[str] = queue.SimpleQueue()
    log = rate_limited(log)

    def on_change(name: str, state_change: zeroconf.ServiceStateChange, **_: object) -> None:
        if state_change is not zeroconf.ServiceStateChange.Removed:
            names.put(name)

    try:
        resolver = zeroconf.Zeroconf(ip_version=zeroconf.IPVersion.V4Only)
    except (OSError, RuntimeError) as error:
        raise ShoalError(f"discovery cannot start ({error}): name the coordinator with --peers") from None
    with resolver, zeroconf.ServiceBrowser(resolver, _SERVICE, [on_change]):
        while True:
            on_wait()
            with contextlib.suppress(queue.Empty, zeroconf.Error):
                service = resolver.get_service_info(_SERVICE, names.get(timeout=0.5))
                if service and service.port and (hosts := service.parsed_addresses()):
                    if service.decoded_properties.get(_MESH_ID_KEY) == _mesh_id(token):
                        return [Address(host, service.port) for host in hosts]
                    log(f"The coordinator at {hosts[0]} has another token: copy the command that it prints")


def _mesh_id(token: str) -> str:
    """Return a public id that tells the meshes on one network apart without revealing the token."""
    return auth.derive_key(token, "discovery")[:8].hex()
