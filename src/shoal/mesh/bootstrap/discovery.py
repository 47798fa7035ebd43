"""Finding a coordinator on the local network, by multicast DNS."""

from __future__ import annotations

import contextlib
import queue
import secrets
from collections.abc import Callable, Iterator, Sequence

import zeroconf

from shoal.errors import ShoalError
from shoal.mesh.transport import auth
from shoal.mesh.transport.addresses import Address
from shoal.terminal import Say, rate_limited

_SERVICE = "_shoal._tcp.local."
_MESH = "mesh"


@contextlib.contextmanager
def advertising(addresses: Sequence[Address], token: str, say: Say) -> Iterator[None]:
    """Announce a coordinator for the length of the block, only on the networks where it listens."""
    name, hosts = f"shoal-{secrets.token_hex(6)}", [address.resolved().host for address in addresses]
    service = zeroconf.ServiceInfo(
        _SERVICE,
        f"{name}.{_SERVICE}",
        addresses[0].port,
        properties={_MESH: _label(token)},
        server=f"{name}.local.",
        parsed_addresses=hosts,
    )
    with contextlib.ExitStack() as stack:
        try:
            responder = stack.enter_context(zeroconf.Zeroconf(hosts))
            responder.register_service(service, cooperating_responders=True)  # a random name needs no probing
        except (OSError, RuntimeError, zeroconf.Error) as error:
            say(f"Discovery is off ({error}), so nodes must be given --peers")
        yield


def find(token: str, say: Say, waiting: Callable[[], None]) -> list[Address]:
    """The addresses of a coordinator that has this token. `waiting` is called often, and may raise."""
    names: queue.SimpleQueue[str] = queue.SimpleQueue()
    say = rate_limited(say)

    def note(name: str, state_change: zeroconf.ServiceStateChange, **_: object) -> None:
        if state_change is not zeroconf.ServiceStateChange.Removed:
            names.put(name)

    try:
        resolver = zeroconf.Zeroconf(ip_version=zeroconf.IPVersion.V4Only)
    except (OSError, RuntimeError) as error:
        raise ShoalError(
            f"discovery cannot start ({error}): give the coordinator's address as --peers"
        ) from None
    with resolver, zeroconf.ServiceBrowser(resolver, _SERVICE, [note]):
        while True:
            waiting()
            with contextlib.suppress(queue.Empty, zeroconf.Error):
                service = resolver.get_service_info(_SERVICE, names.get(timeout=0.5))
                if service and service.port and (hosts := service.parsed_addresses()):
                    if service.decoded_properties.get(_MESH) == _label(token):
                        return [Address(host, service.port) for host in hosts]
                    say(f"The coordinator at {hosts[0]} has another token: copy the command that it prints")


def _label(token: str) -> str:
    """Tells the meshes of one network apart, and gives nothing of the token away."""
    return auth.derive(token, "discovery")[:8].hex()
