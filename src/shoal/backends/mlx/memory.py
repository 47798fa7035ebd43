"""Arrays on the device: moving them there and back, the room that they have, and the stream that they use."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.system import format_bytes, usable_memory
from shoal.system.process_limits import spare_address_space

LONGEST_AXIS = 2**31 - 1
DTYPES = {dtype: getattr(mx, "bool_" if dtype is DType.bool else dtype) for dtype in DType}


@functools.cache
def has_gpu() -> bool:
    return mx.is_available(mx.gpu)


def capacity() -> int:
    """The bytes that the device's arrays may take in all, within any `ulimit -v`."""
    if has_gpu() or (spare := spare_address_space()) is None:
        return _total_memory()
    return min(_total_memory(), spare + mx.get_active_memory())


@functools.cache
def _total_memory() -> int:
    facts = mx.device_info(mx.gpu) if has_gpu() else {}
    return int(facts.get("total_memory") or usable_memory())


def require_room(size: int, purpose: str) -> None:
    if size > capacity():
        raise ShoalError(
            f"{purpose} needs {format_bytes(size)} of memory, "
            f"and this machine has {format_bytes(capacity())} for device 'mlx'"
        )


def to_device(array: Array) -> mx.array:
    """A copy that is complete, and so waits on no stream."""
    array = np.asarray(array, order="C")
    if array.dtype.name != "bfloat16":
        return mx.array(array)
    mx.eval(copy := mx.array(array.view(np.uint16)).view(mx.bfloat16))
    return copy


def to_host(array: mx.array) -> Array:
    """A copy that the caller owns."""
    if array.dtype == mx.bfloat16:
        return np.array(array.view(mx.uint16), order="C").view(DType.bfloat16.numpy)
    return np.array(array, order="C")


class _Streams:
    """MLX's own streams belong to one thread. These serve any thread that holds the lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.host = mx.new_thread_unsafe_stream(mx.cpu)
        self.device = mx.new_thread_unsafe_stream(mx.gpu) if has_gpu() else self.host


_streams = functools.cache(_Streams)
os.register_at_fork(after_in_child=_streams.cache_clear)  # a fork copies no stream's thread


@contextlib.contextmanager
def on_device() -> Iterator[None]:
    """Every use of MLX stands in such a block, and they take turns."""
    streams = _streams()
    with streams.lock, mx.stream(streams.device):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not re.search("alloc|memory", str(error), re.IGNORECASE):
                raise
            raise ShoalError(f"device 'mlx' is out of memory: {error}") from None


def on_host() -> mx.StreamContext:
    """Within `on_device`, for the ops that Metal has no kernel for."""
    return mx.stream(_streams().host)
