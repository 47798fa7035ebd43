"""Measures the peak memory read bandwidth of the benchmark's threads, the roofline for decoding."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import THREADS
from shoal.backends.cpu.runtime_codegen import native
from shoal.backends.cpu.target_machine import host_machine
from shoal.ir import DType
from shoal.kernels.lang.builder import Builder

_STREAMS = 4
"""The sequential streams that each thread reads. A core keeps more loads in flight with several than one."""
_STREAM_LENGTH = (1 << 24) + 1040
"""The floats in a stream: far more than fit in cache, and padded so streams map to different cache sets."""


class ReadLoop:
    """A callable that reads and sums `nbytes` of memory in total, split across the threads."""

    def __init__(self) -> None:
        lanes = host_machine().target.lanes()

        def read_loop(k: Builder) -> None:
            memory, result = k.array_parameter(DType.float32), k.array_parameter(DType.float32)
            sums = [k.variable(k.load(result, stream * lanes, lanes)) for stream in range(_STREAMS)]
            with k.loop(0, _STREAM_LENGTH, lanes) as offset:
                for stream, total in enumerate(sums):
                    total.set(total.get() + k.load(memory, offset + stream * _STREAM_LENGTH, lanes))
            for stream, total in enumerate(sums):
                k.store(result, stream * lanes, total.get())
            k.ret()

        self._loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(native(read_loop))
        self._memory = np.ones((THREADS, _STREAMS, _STREAM_LENGTH), np.float32)
        self._sums = np.zeros((THREADS, _STREAMS, lanes), np.float32)
        self._threads = ThreadPoolExecutor(THREADS)
        self.nbytes = self._memory.nbytes

    def __call__(self) -> None:
        addresses = ([rows.ctypes.data for rows in array] for array in (self._memory, self._sums))
        list(self._threads.map(self._loop, *addresses))
