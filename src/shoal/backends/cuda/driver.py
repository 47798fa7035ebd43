"""An NVIDIA or AMD card, through CuPy. It has a stream of its own, and a run replays as a captured graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from shoal.backends.cuda import codegen
from shoal.backends.cuda.blas import WORKSPACE_BYTES, Blas
from shoal.backends.gpu.driver import BlasCall, DeviceBuffer, Dispatch, GpuDriver
from shoal.backends.kernel_cache import DiskCache
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.kernels.gpu.builder import THREADS, Built, Gpu
from shoal.kernels.gpu.schedule_selection import BlasGemm
from shoal.system import format_bytes

runtime = cupy.cuda.runtime
DRIVER_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

Start = Callable[[Any], None]
"""Puts some work on a stream."""


def installed_family() -> str:
    return "rocm" if runtime.is_hip else "cuda"


class CudaDriver(GpuDriver):
    """A block's handle is a CuPy `MemoryPointer`, and its key the address. Threads may share a card."""

    def __init__(self, index: int, *, tf32: bool = False) -> None:
        properties = runtime.getDeviceProperties(index)
        super().__init__(f"{installed_family()}:{index}", Gpu(subgroup=properties["warpSize"], has_blas=True))
        self.index, self._tf32 = index, tf32
        self._architecture = properties.get("gcnArchName") or (properties["major"], properties["minor"])
        self._lock, self.reentrant = threading.RLock(), True
        self._blas: Blas | None = None
        with self.active():
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self._capturing = cupy.cuda.Stream(non_blocking=True)
            """Work that another thread starts during a capture must stay out of the graph."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's current card. The driver's errors become Shoal's."""
        self.refuse_a_fork()
        try:
            with cupy.cuda.Device(self.index):
                yield
        except DRIVER_ERRORS as error:
            raise ShoalError(f"{self.name} failed: {error}") from error

    @contextlib.contextmanager
    def needing(self, nbytes: int, purpose: str) -> Iterator[None]:
        """Around an allocation by CuPy, while the card is active."""
        try:
            yield
        except MemoryError:
            free, total = map(format_bytes, runtime.memGetInfo())
            raise ShoalError(
                f"{self.name} has too little memory: {purpose} needs {format_bytes(nbytes)}, "
                f"and {free} of its {total} are free"
            ) from None

    def allocate(self, nbytes: int, purpose: str) -> DeviceBuffer:
        """CuPy's pool reuses memory in the order of the stream that was current when it gave it out."""
        with self.active(), self.needing(nbytes, purpose):
            callers = cupy.cuda.get_current_stream()
            self.stream.use()
            try:
                pointer = cupy.cuda.alloc(size := max(nbytes, 1))
            finally:
                callers.use()
            runtime.memsetAsync(pointer.ptr, 0, size, self.stream.ptr)
        return DeviceBuffer(pointer, nbytes, pointer.ptr)

    def upload(self, block: DeviceBuffer, array: Array) -> None:
        """The driver has read pageable memory by the time that it returns."""
        data = np.ascontiguousarray(array)
        with self.active():
            self._copy(block.handle.ptr, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice)

    def download(self, parts: Sequence[tuple[DeviceBuffer, Array]]) -> None:
        with self.active():
            for block, array in parts:
                self._copy(array.ctypes.data, block.handle.ptr, array.nbytes, runtime.memcpyDeviceToHost)
            self.stream.synchronize()

    def source(self, kernel: Built) -> str:
        return codegen.source(kernel)

    def compile(self, kernel: Built) -> Any:
        """Not through `cupy.RawKernel`, which has the compiler flush subnormal numbers to zero."""
        text = codegen.PRELUDE + self.source(kernel)
        options = codegen.HIP_OPTIONS if runtime.is_hip else codegen.NVRTC_OPTIONS
        with self.active():
            try:
                identity = repr((text, options, self._architecture, cupy.cuda.nvrtc.getVersion()))
                cache, key = DiskCache(), hashlib.blake2b(identity.encode(), digest_size=20).hexdigest()
                if (binary := cache.read(key)) is None:
                    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(text, options, cache_in_memory=True)
                    cache.write(key, binary)
            except (cupy.cuda.compiler.CompileException, RuntimeError) as error:
                raise ShoalError(f"cannot compile a kernel for {self.name}: {error}") from error
            module = cupy.cuda.Module()
            module.load(binary)
            return module.get_function(codegen.entry_name(kernel))

    def record(self, commands: Sequence[Dispatch | BlasCall], arguments: DeviceBuffer) -> Callable[[], None]:
        """It keeps addresses and no block, so the pool can give an output's memory to a later run."""
        starts: list[Start] = []
        for command in commands:
            addresses = [block.handle.ptr for block in command.blocks]
            if isinstance(command, Dispatch):
                given = tuple(map(np.uint64, [arguments.handle.ptr + command.arguments, *addresses]))
                starts.append(functools.partial(_launch, command.code, command.groups, given))
            else:
                starts.append(functools.partial(_multiply, self._library(), command.gemm, addresses))
        return _Recording(self, starts)

    def start(self, starts: Sequence[Start]) -> None:
        with self._lock, self.active():
            for start in starts:
                start(self.stream)

    def capture(self, starts: Sequence[Start]) -> Start:
        """The same work as one graph."""
        with self._lock, self.active():
            self._capturing.begin_capture()
            try:
                for start in starts:
                    start(self._capturing)
            finally:
                graph = self._capturing.end_capture()
        launch: Start = graph.launch
        return launch

    def _library(self) -> Blas:
        with self._lock, self.active():
            if self._blas is None:
                self._workspace = self.allocate(WORKSPACE_BYTES, "the workspace for matrix products")
                self._blas = Blas(self._workspace.handle.ptr, tf32=self._tf32)
            return self._blas

    def _copy(self, destination: int, source: int, nbytes: int, direction: int) -> None:
        if nbytes:
            runtime.memcpyAsync(destination, source, nbytes, direction, self.stream.ptr)


class _Recording:
    """The first run is launched piece by piece: it may be the only one, and libraries set themselves up in
    it. The second is captured."""

    def __init__(self, card: CudaDriver, starts: list[Start]) -> None:
        self._card, self._starts, self._runs = card, starts, 0

    def __call__(self) -> None:
        self._runs += 1
        if self._runs == 2 and len(self._starts) > 1:
            try:
                self._starts = [self._card.capture(self._starts)]
            except ShoalError as error:
                warnings.warn(f"kernels are launched one by one, and not as a graph: {error}", stacklevel=1)
        self._card.start(self._starts)


def _launch(function: Any, groups: int, addresses: tuple[np.uint64, ...], stream: Any) -> None:
    function((groups,), (THREADS,), addresses, stream=stream)


def _multiply(blas: Blas, gemm: BlasGemm, addresses: list[int], stream: Any) -> None:
    blas.multiply(gemm, addresses, stream.ptr)
