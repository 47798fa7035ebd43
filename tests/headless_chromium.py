"""Headless Chromium for the tests of browser ranks. The browser can reach only loopback."""

import concurrent.futures
import contextlib
import queue
import re
import shutil
import socket
import threading
from urllib.parse import urlencode

from mesh_processes import TIMEOUT, TOKEN
from playwright.sync_api import expect, sync_playwright
from testing_utils import require_program

from shoal import mesh
from shoal.backends.wasm import WasmBackend
from shoal.mesh.browser import http_server
from shoal.mesh.browser.wasm_host import Tab

PLAIN_HOST = "phone.test"
"""A host name for loopback under which a page is not a secure context, as on a home network."""
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium(server="127.0.0.1"):
    """`server` is the address of `PLAIN_HOST`, for a test that runs in a network namespace."""
    rules = f"--host-resolver-rules=MAP {PLAIN_HOST} {server}, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    require_program("chromium")
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*FLAGS, rules])
        yield browser
        browser.close()


@contextlib.contextmanager
def standalone_tab(browser):
    """Yield a WebAssembly back end that runs in a browser tab, with no mesh around it."""
    connections, done = queue.SimpleQueue(), threading.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    with http_server.server(
        listener, lambda connection: (connections.put(connection), done.wait()), print
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with browser.new_page() as page:
                page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/#{TOKEN}")
                connection = connections.get(timeout=TIMEOUT)
                yield WasmBackend(
                    Tab(connection, connection.handshake(TOKEN, http_server.page_hash()).memory, print)
                )
        finally:
            done.set()


def url_in(text):
    return re.search(r"^https?://\S+$", text, re.MULTILINE)[0]


def with_options(url, **options):
    return url.replace("/#", f"/?{urlencode(options)}#")


class Coordinator:
    """A coordinator that connects in a background thread, so that the test can open tabs meanwhile."""

    def __init__(self, world=2, **options):
        self._lines = queue.SimpleQueue()
        settings = {"listen": "127.0.0.1:0", "token": TOKEN, "threads": 1, "wait": TIMEOUT} | options
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._connecting = pool.submit(mesh.connect, world, browser=True, say=self._lines.put, **settings)
        pool.shutdown(wait=False)
        self.url = url_in(self.expect("scan this code"))

    def mesh(self):
        return self._connecting.result()

    def mesh_with(self, page, **options):
        """Open the coordinator's URL in `page`, with these query options, and return the mesh."""
        page.goto(with_options(self.url, **options))
        return self.mesh()

    def expect(self, text):
        while text not in (line := self._lines.get(timeout=TIMEOUT)):
            pass
        return line
