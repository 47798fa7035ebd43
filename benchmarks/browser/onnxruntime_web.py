"""The browser suite's baseline: installs onnxruntime-web from npm, and runs a model with it in a tab."""

from __future__ import annotations

import contextlib
import functools
import http.server
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Page

from benchmarks.browser.chromium_tab import executable_path
from benchmarks.onnx_runtimes import Inputs

VERSION = "1.31.1"
_FOLDER = Path(__file__).parents[2] / "build" / f"onnxruntime-web-{VERSION}"

_OPEN = """async () => {
    window.ort = await import("/dist/ort.wasm.min.mjs");
    ort.env.wasm.numThreads = 1;
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: "all" };
    window.session = await ort.InferenceSession.create("/model.onnx", options);
}"""
_RUN = """async (inputs) => {
    const tensor = ([shape, data]) => new ort.Tensor("int64", BigInt64Array.from(data, BigInt), shape);
    window.feeds = Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, tensor(input)]));
    return Object.values(await session.run(feeds)).map(({ dims, data }) => [dims, data.join(" ")]);
}"""
_TIME = """async () => {
    const started = performance.now();
    await session.run(feeds);
    return (performance.now() - started) / 1000;
}"""


class OrtWebTab:
    def __init__(self, page: Page) -> None:
        self._page = page
        page.evaluate(_OPEN)

    def run(self, inputs: Inputs) -> list[Any]:
        plain = {name: [list(array.shape), array.ravel().tolist()] for name, array in inputs.items()}
        outputs = self._page.evaluate(_RUN, plain)
        return [np.array(text.split(), np.float32).reshape(shape) for shape, text in outputs]

    def time_again(self) -> float:
        """Run the model again on the last inputs, and return the seconds by the browser's clock."""
        return float(self._page.evaluate(_TIME))


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def open_tab(browser: Browser, model: str) -> Iterator[OrtWebTab]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "dist").symlink_to(_installed())
        Path(folder, "model.onnx").symlink_to(model)
        files = functools.partial(_QuietHandler, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server, browser.new_page() as page:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                yield OrtWebTab(page)
            finally:
                server.shutdown()


def _installed() -> Path:
    dist = _FOLDER / "node_modules" / "onnxruntime-web" / "dist"
    if not dist.exists():
        options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={_FOLDER}"]
        subprocess.run(
            [executable_path("npm"), "install", *options, f"onnxruntime-web@{VERSION}"], check=True
        )
    return dist
