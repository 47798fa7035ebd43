"""Describes the benchmark machine, pins the process to cores, and measures the cores' peak FLOP/s."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import THREADS
from shoal.backends.cpu.runtime_codegen import native
from shoal.backends.cpu.target_machine import host_machine
from shoal.ir import DType
from shoal.kernels.lang.builder import Builder
from shoal.kernels.lang.expr import fma

_PACKAGES = {
    "shoal": "Shoal",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "jax": "JAX",
    "llama-cpp-python": "llama-cpp-python",
}
_FMA_STEPS = 100_000_000
"""The iterations of the FMA loop: enough that the time to wake the threads is negligible."""


def description() -> str:
    versions = []
    for package, name in _PACKAGES.items():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(package)}")
    machine = host_machine()
    processor = f"{_processor_name()} ({machine.cpu}, {machine.target.name.upper()})"
    return f"{processor}, {THREADS} threads, float32 unless stated. {', '.join(versions)}."


def pin_to_cores() -> None:
    """Pin this process to `THREADS` cores. CPU affinity is the only limit on threads that JAX obeys."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        distinct = list({_siblings(cpu): cpu for cpu in allowed}.values())
        os.sched_setaffinity(0, (distinct if len(distinct) >= THREADS else allowed)[:THREADS])


class FmaLoop:
    """The compute roofline: a call runs `flops` operations as register-only FMAs, across all threads."""

    def __init__(self) -> None:
        target = host_machine().target
        # To saturate the FMA units, the independent accumulators must outnumber FMA latency times FMA units.
        lanes, chains = target.lanes(), target.registers * 3 // 4

        def fma_loop(k: Builder) -> None:
            memory, steps = k.array_parameter(DType.float32), k.scalar_parameter()
            scale, offset, *starts = (k.load(memory, row * lanes, lanes) for row in range(chains + 2))
            sums = list(map(k.variable, starts))
            with k.loop(0, steps):
                for total in sums:
                    total.set(fma(total.get(), scale, offset))
            for row, total in enumerate(sums, 2):
                k.store(memory, row * lanes, total.get())
            k.ret()

        self.flops = 2 * lanes * chains * _FMA_STEPS * THREADS
        self._loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(native(fma_loop))
        self._memory = np.full((THREADS, chains + 2, lanes), 0.5, np.float32)
        self._threads = ThreadPoolExecutor(THREADS)

    def __call__(self) -> None:
        list(self._threads.map(lambda rows: self._loop(rows.ctypes.data, _FMA_STEPS), self._memory))


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _siblings(cpu: int) -> str:
    """Return a key for a logical CPU's physical core, which the core's hardware threads all share."""
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
