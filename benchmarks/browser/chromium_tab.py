"""Launches headless Chromium, restricted to loopback, and opens a tab of it as a Shoal back end."""

from __future__ import annotations

import contextlib
import queue
import shutil
import socket
import threading
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

from shoal.backends.wasm import WasmBackend
from shoal.mesh.browser import http_server
from shoal.mesh.browser.connection import TabConnection
from shoal.mesh.browser.wasm_host import Tab
from shoal.mesh.transport import auth
from shoal.terminal import null_log

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def executable_path(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise SystemExit(f"the browser suite needs {name} on PATH")
    return found


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path("chromium"), args=_FLAGS)


@contextlib.contextmanager
def shoal_tab(browser: Browser) -> Iterator[WasmBackend]:
    """Open Shoal's browser page as a back end without a mesh, so that the tab's own timings can be read."""
    token, connections, done = auth.new_token(), queue.SimpleQueue[TabConnection](), threading.Event()

    def on_connect(connection: TabConnection) -> None:
        connections.put(connection)
        done.wait()

    listener = socket.create_server(("127.0.0.1", 0))
    with http_server.server(listener, on_connect, print) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/#{token}")
            connection = connections.get(timeout=60)
            yield WasmBackend(
                Tab(connection, connection.handshake(token, http_server.page_hash()).memory, null_log)
            )
        finally:
            done.set()
