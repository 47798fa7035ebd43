"""Headless Chromium for the tests of tabs. It can reach nothing but loopback."""

import concurrent.futures
import contextlib
import queue
import re
import shutil
import socket
import threading
from urllib.parse import urlencode

from meshes import PATIENCE, TOKEN
from playwright.sync_api import expect, sync_playwright
from support import require_program

from shoal import mesh
from shoal.backends.wasm import WasmBackend
from shoal.mesh.browser import http_server
from shoal.mesh.browser.wasm_host import Tab

PLAIN_HOST = "phone.test"
"""A name for loopback under which a page is no secure context, as on a home network."""
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium():
    require_program("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def lone_tab(browser):
    """A tab as a back end, with no mesh around it."""
    lines, done = queue.SimpleQueue(), threading.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    with http_server.server(listener, lambda line: (lines.put(line), done.wait()), print) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with browser.new_page() as page:
                page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/#{TOKEN}")
                line = lines.get(timeout=PATIENCE)
                yield WasmBackend(Tab(line, line.greet(TOKEN, http_server.edition()).memory, print))
        finally:
            done.set()


def url_in(text):
    return re.search(r"^https?://\S+$", text, re.MULTILINE)[0]


def with_options(url, **options):
    return url.replace("/#", f"/?{urlencode(options)}#")


class Coordinator:
    """Gathers a mesh in a thread, since the test must meanwhile open its tabs."""

    def __init__(self, world=2, **options):
        self.said, self._lines = [], queue.SimpleQueue()
        settings = {"listen": "127.0.0.1:0", "token": TOKEN, "threads": 1, "wait": PATIENCE} | options
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._gathering = pool.submit(mesh.connect, world, browser=True, say=self._say, **settings)
        pool.shutdown(wait=False)
        self.url = url_in(self.expect("scan this code"))

    def mesh(self):
        return self._gathering.result()

    def expect(self, text):
        while text not in (line := self._lines.get(timeout=PATIENCE)):
            pass
        return line

    def _say(self, line):
        self.said.append(line)
        self._lines.put(line)
