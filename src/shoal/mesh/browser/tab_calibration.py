"""How fast a tab is: its kernels by its own clock, and its link by the coordinator's.

It takes under a second, and the probes make their own data, since a phone may be on a slow link.
"""

from __future__ import annotations

import time

import numpy as np

from shoal.backends.wasm import WasmBackend
from shoal.ir import Graph
from shoal.mesh.browser.wasm_host import Tab
from shoal.plan.cost.calibration import measure_link
from shoal.plan.cost.hardware import GIGA, DeviceProfile

_SIDE = 240
_STREAMED_BYTES = 32 << 20
_LEAST_RUNS = 6
"""A browser optimises a kernel only once it has run for a while."""
_SECONDS = 0.15
_TICK = 1e-4
"""Browsers coarsen their clocks to this, or further."""


def measure(tab: Tab) -> DeviceProfile:
    backend, rows = WasmBackend(tab), min(_STREAMED_BYTES, tab.memory // 4) // (4 * _SIDE) + 1
    products, stream = Graph("products"), Graph("stream")
    x = (square := products.state("x", (_SIDE, _SIDE))) + products.input("step", ())
    products.update(square, x @ x @ x @ x @ x)
    held = stream.state("x", (rows, _SIDE))
    stream.update(held, held + stream.input("step", ()))
    gflops = 8 * _SIDE**3 / GIGA / _seconds(backend, products)
    bandwidth = 4 * _SIDE * rows / GIGA / _seconds(backend, stream)
    link = measure_link(lambda size: tab.ask("ping", None, bytes(size)))
    return DeviceProfile(
        backend.device().name,
        "measured",
        gflops,
        bandwidth,
        round_trip_seconds=2 * link.latency_seconds,
        copy_gigabytes_per_second=link.gigabytes_per_second,
    )


def _seconds(backend: WasmBackend, graph: Graph) -> float:
    """The mean of the faster half of the runs, which evens out a coarse clock."""
    executable, times = backend.compile(graph), list[float]()
    deadline = time.monotonic() + _SECONDS
    while len(times) < _LEAST_RUNS or time.monotonic() < deadline:
        executable.run([np.zeros((), np.float32)], {})
        times.append(executable.seconds)
    return max(_TICK, float(np.mean(sorted(times)[: len(times) // 2])))
