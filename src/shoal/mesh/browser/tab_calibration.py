"""Benchmarking a browser tab as it joins: its matmul rate, its memory bandwidth and its link.

Kernels are timed by the tab's clock, and the link by the coordinator's. The benchmarks take under a second,
and create their data in the tab, since a phone may be on a slow link.
"""

from __future__ import annotations

import time

import numpy as np

from shoal.backends.wasm import WasmBackend
from shoal.ir import Graph
from shoal.mesh.browser.wasm_host import Tab
from shoal.plan.cost.calibration import measure_link
from shoal.plan.cost.hardware import GIGA, DeviceProfile

_DIM = 240
_STREAMED_BYTES = 32 << 20
_MIN_RUNS = 6
"""Each benchmark runs at least this often, since a browser's JIT optimises only code that is hot."""
_MIN_SECONDS = 0.15
_CLOCK_RESOLUTION = 1e-4
"""Browsers coarsen their timers to this many seconds, or more."""


def measure(tab: Tab) -> DeviceProfile:
    backend, rows = WasmBackend(tab), min(_STREAMED_BYTES, tab.memory // 4) // (4 * _DIM) + 1
    matmuls, stream = Graph("matmuls"), Graph("stream")
    x = (square := matmuls.state("x", (_DIM, _DIM))) + matmuls.input("step", ())
    matmuls.update(square, x @ x @ x @ x @ x)
    buffer = stream.state("x", (rows, _DIM))
    stream.update(buffer, buffer + stream.input("step", ()))
    gflops = 8 * _DIM**3 / GIGA / _time_graph(backend, matmuls)
    bandwidth = 4 * _DIM * rows / GIGA / _time_graph(backend, stream)
    link = measure_link(lambda size: tab.request("ping", None, bytes(size)))
    return DeviceProfile(
        backend.device().name,
        "measured",
        gflops,
        bandwidth,
        round_trip_seconds=2 * link.latency_seconds,
        copy_gigabytes_per_second=link.gigabytes_per_second,
    )


def _time_graph(backend: WasmBackend, graph: Graph) -> float:
    """Return the mean seconds of the faster half of a graph's runs, which averages out a coarse timer."""
    executable, times = backend.compile(graph), list[float]()
    deadline = time.monotonic() + _MIN_SECONDS
    while len(times) < _MIN_RUNS or time.monotonic() < deadline:
        executable.run([np.zeros((), np.float32)], {})
        times.append(executable.seconds)
    return max(_CLOCK_RESOLUTION, float(np.mean(sorted(times)[: len(times) // 2])))
