"""The coordinator's one port, when browsers may join. The first byte of a connection tells whose it is.

A node's is passed through, still encrypted, to the ZeroMQ listener on loopback. Any other is for the site.
"""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
import threading
import time
from collections.abc import Sequence

from shoal.mesh.browser import http_server, tab_node
from shoal.mesh.browser.connection import GREETING_SECONDS, TabConnection
from shoal.mesh.browser.qr import invitation
from shoal.mesh.transport.addresses import Address, cannot_listen
from shoal.mesh.transport.zmq_links import PIECE, Links
from shoal.terminal import Say, rate_limited

_ZEROMQ = b"\xff"
_SPARE_CONNECTIONS = 64
"""It holds so many at once, besides eight for each rank."""
_PARTING_SECONDS = 2.0


class PortMux:
    """It closes with the links."""

    def __init__(
        self, tls: ssl.SSLContext | None, links: Links, address: Address, world: int, token: str, say: Say
    ) -> None:
        self._token, self._tls, self._say, self._refused = token, tls, say, rate_limited(say)
        self._inner, listener = links.listen(Address("127.0.0.1", 0)), _listen(address)
        self.address = address._replace(port=listener.getsockname()[1])
        self._room, self._gathering = 8 * world + _SPARE_CONNECTIONS, True
        self._clients: set[socket.socket] = set()
        self._ranks: set[threading.Thread] = set()
        """The threads that may have a rank's last words to pass on."""
        self._server = http_server.server(listener, self._welcome, self._refused)
        self._serve_site, self._server.handler = self._server.handler, self._visit
        threading.Thread(target=self._server.serve_forever, name="shoal door", daemon=True).start()
        links.dependents.callback(self._close)

    def invitation(self, addresses: Sequence[Address]) -> str:
        return invitation(addresses, self._token, encrypted=self._tls is not None)

    def stop_gathering(self) -> None:
        """Tabs that come later are not measured, only to be turned away."""
        self._gathering = False

    def _close(self) -> None:
        _hang_up(self._server.socket)  # or a node that dials again would take the hang-ups for a wrong token
        self._room, deadline = 0, time.monotonic() + _PARTING_SECONDS
        for thread in list(self._ranks):
            thread.join(max(deadline - time.monotonic(), 0))
        for client in list(self._clients):
            _hang_up(client)
        # This waits for the proxies, since LLVM must not be compiling for one when the process ends.
        self._server.shutdown(close_connections=False)

    def _visit(self, client: socket.socket, address: object) -> None:
        self._clients.add(client)
        with client, contextlib.suppress(OSError):
            if len(self._clients) <= self._room:
                client.settimeout(GREETING_SECONDS)
                if client.recv(1, socket.MSG_PEEK) == _ZEROMQ:
                    self._pass_through(client)
                else:
                    # These take over the socket that they are given, and the door must keep one to hang up.
                    stream = (
                        self._tls.wrap_socket(client.dup(), server_side=True) if self._tls else client.dup()
                    )
                    stream.settimeout(None)
                    self._serve_site(stream, address)
        self._clients.discard(client)
        self._ranks.discard(threading.current_thread())

    def _welcome(self, line: TabConnection) -> None:
        self._ranks.add(threading.current_thread())
        tab_node.stand_in(
            line, self._inner if self._gathering else None, self._token, self._say, self._refused
        )

    def _pass_through(self, client: socket.socket) -> None:
        self._ranks.add(threading.current_thread())
        client.settimeout(None)
        with socket.create_connection(self._inner) as inner:
            inward = threading.Thread(target=_copy, args=[client, inner], name="shoal visit", daemon=True)
            inward.start()
            _copy(inner, client)
            inward.join()


def _listen(address: Address) -> socket.socket:
    numeric = address.resolved()
    family = socket.AF_INET6 if ":" in numeric.host else socket.AF_INET
    both = numeric.host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(numeric, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise cannot_listen(address, os.strerror(error.errno or 0)) from None


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := source.recv(PIECE):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
