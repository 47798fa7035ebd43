"""A link with delay between processes of one machine, and a `shoal node` that seems to be on another."""

from __future__ import annotations

import contextlib
import queue
import socket
import sys
import threading
import time
from collections.abc import Iterator
from unittest import mock

_CHUNK_BYTES, _CHUNKS_IN_FLIGHT = 1 << 18, 16


@contextlib.contextmanager
def delayed(port: int, seconds: float) -> Iterator[int]:
    """Yield a loopback port that leads to another, with this delay in each direction."""

    def accept(listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
                near = unless_connected.enter_context(listener.accept()[0])
                far = socket.create_connection(("127.0.0.1", port))
                unless_connected.pop_all()
                _forward(near, far, seconds)
                _forward(far, near, seconds)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield listener.getsockname()[1]


def _forward(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    on_the_wire: queue.Queue[tuple[float, bytes]] = queue.Queue(_CHUNKS_IN_FLIGHT)

    def receive() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                on_the_wire.put((time.monotonic() + seconds, data))
        on_the_wire.put((0, b""))

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (item := on_the_wire.get())[1]:
                time.sleep(max(item[0] - time.monotonic(), 0))
                sink.sendall(item[1])
            sink.shutdown(socket.SHUT_RDWR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for work in (receive, deliver):
        threading.Thread(target=work, daemon=True).start()


if __name__ == "__main__":
    from shoal.cli import main

    # Ranks on one host would all-reduce through shared memory, and so avoid the link.
    with mock.patch("shoal.mesh.control.node_resources.host_identity", lambda: "elsewhere"):
        main(["node", *sys.argv[1:]])
