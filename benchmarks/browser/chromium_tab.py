"""Headless Chromium, which can reach only loopback, and a tab of it as a Shoal device."""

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
from shoal.terminal import silently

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


def program(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise SystemExit(f"the browser suite needs {name} on PATH")
    return found


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=_FLAGS)


@contextlib.contextmanager
def shoal_tab(browser: Browser) -> Iterator[WasmBackend]:
    """The page that a coordinator serves, with no mesh around it, so that the tab's own times can be read."""
    token, lines, done = auth.new_token(), queue.SimpleQueue[TabConnection](), threading.Event()

    def welcome(line: TabConnection) -> None:
        lines.put(line)
        done.wait()

    listener = socket.create_server(("127.0.0.1", 0))
    with http_server.server(listener, welcome, print) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/#{token}")
            line = lines.get(timeout=60)
            yield WasmBackend(Tab(line, line.greet(token, http_server.edition()).memory, silently))
        finally:
            done.set()
