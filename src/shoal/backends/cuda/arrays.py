"""Arrays that stay on a card: any library's come in through DLPack, and CuPy's go out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from shoal.backends.base import DeviceArrays, Executable
from shoal.backends.cuda.driver import CudaDriver
from shoal.backends.dlpack import gpu_index_of
from shoal.backends.gpu.driver import DeviceBuffer
from shoal.backends.gpu.executable import GpuExecutable
from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.ir.dtypes import as_array
from shoal.kernels.gpu.builder import WIDEST

_SMALL_BYTES = 1 << 16


class CudaArrays(DeviceArrays):
    """Work on such arrays takes its place in CuPy's current stream, as a CuPy function's would."""

    def __init__(self, card: CudaDriver) -> None:
        self.card = card

    def adopt(self, data: Any, dtype: DType | None, what: str) -> Any:
        """An array of another dtype comes to the host, where the rules for converting it are."""
        if (array := self._imported(data, what)) is None:
            return None
        if array.data.device_id != self.card.index:
            raise ShoalError(f"{what} is on card {array.data.device_id}, and is needed on {self.card.name}")
        converts = dtype is not None and array.dtype != dtype.numpy
        if not converts and array.flags.c_contiguous and array.data.ptr % WIDEST == 0:
            return array
        with self.card.active():
            if converts:
                return np.asarray(as_array(array.get(), dtype, what), order="C")
            with self.card.needing(array.nbytes, what):
                copy = array.copy(order="C")
            if not _can_be_left(array):
                cupy.cuda.get_current_stream().synchronize()
            return copy

    def run(
        self, executable: Executable, inputs: Sequence[Any], sizes: Mapping[str, int], *, fetch: bool
    ) -> list[Any]:
        if fetch and all(isinstance(x, np.ndarray) for x in inputs):
            return executable.run(inputs, sizes)
        if not isinstance(executable, GpuExecutable):
            return self._through_host(executable, inputs, sizes, fetch)
        types = [(x.type.shape_at(sizes), x.dtype.numpy) for x in executable.graph.outputs.values()]
        outputs = self.empty(types, "holding the outputs")
        fetched = [np.empty(x.shape, x.dtype) for x in outputs] if fetch else []
        with self.in_order(wait=not all(map(_can_be_left, inputs))):
            given = [
                _staged(executable, n, x) if isinstance(x, np.ndarray) else block_of(x)
                for n, x in enumerate(inputs)
            ]
            executable.start(given, blocks := list(map(block_of, outputs)), sizes)
            executable.finish(list(zip(blocks, fetched)))
        return fetched if fetch else outputs

    def empty(self, types: Sequence[tuple[tuple[int, ...], np.dtype[Any]]], purpose: str) -> list[Any]:
        """An array of each shape and dtype. Given the memory, CuPy takes any dtype."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in types]
        with self.card.active(), self.card.needing(sum(sizes), purpose):
            return [cupy.ndarray(*each, cupy.cuda.alloc(nbytes)) for each, nbytes in zip(types, sizes)]

    def put(self, array: Array, purpose: str) -> Any:
        (placed,) = self.empty([(array.shape, array.dtype)], purpose)
        with self.in_order(wait=True):
            self.card.upload(block_of(placed), array)
        return placed

    def get(self, array: Any) -> Array:
        with self.card.active():
            fetched: Array = array.get()
        return fetched

    @contextlib.contextmanager
    def in_order(self, *, wait: bool = False) -> Iterator[None]:
        """What the block starts on the card takes its place in the order of the current stream."""
        with self.card.active():
            callers, own = cupy.cuda.get_current_stream(), self.card.stream
            own.wait_event(callers.record(cupy.cuda.Event(disable_timing=True)))
            try:
                yield
            finally:
                callers.wait_event(own.record(cupy.cuda.Event(disable_timing=True)))
                if wait:
                    own.synchronize()

    def _imported(self, data: Any, what: str) -> Any:
        if isinstance(data, cupy.ndarray):
            return data
        if type(data) is np.ndarray or gpu_index_of(data) is None:
            return None
        try:
            with self.card.active():
                return cupy.from_dlpack(data)
        except (AssertionError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ShoalError(f"{what} cannot be shared through DLPack: {error}") from None

    def _through_host(
        self, executable: Executable, inputs: Sequence[Any], sizes: Mapping[str, int], fetch: bool
    ) -> list[Any]:
        """The values that pass between a graph's host ops are on the host."""
        outputs = executable.run([x if isinstance(x, np.ndarray) else self.get(x) for x in inputs], sizes)
        return outputs if fetch else [self.put(x, "an output") for x in outputs]


def block_of(array: Any) -> DeviceBuffer:
    return DeviceBuffer(array.data, array.nbytes, array.data.ptr)


def _staged(executable: GpuExecutable, position: int, array: Array) -> DeviceBuffer:
    """The driver reads pinned memory late, and a copy is never pinned."""
    return executable.staged(position, array.copy() if _can_be_left(array) else array)


def _can_be_left(array: Any) -> bool:
    """Whether a call may return before the card has read this. Another library might reuse it."""
    if isinstance(array, np.ndarray):
        return array.nbytes <= _SMALL_BYTES
    return isinstance(array.data.mem, cupy.cuda.memory.PooledMemory)
