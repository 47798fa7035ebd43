"""Collectives on GPU arrays, through NCCL where possible. The module is imported on first use."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias, cast

import numpy as np

from shoal.backends.cuda import arrays_on
from shoal.backends.cuda.driver import runtime
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.system.shared_memory import host_identity

HostCollective: TypeAlias = Callable[..., Array]
"""A `ProcessGroup` collective on arrays in host memory, which is the fallback when NCCL is not usable."""

_NCCL_DTYPES = {"uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}
_NCCL_SUM, _NCCL_AVG = 0, 4
_CUDA_ERROR_NOT_READY = 600
_SPIN_SECONDS, _SLEEP_SECONDS = 2e-3, 2e-4


class GpuCollectives:
    """Runs collectives on GPU arrays, and returns CuPy arrays (typed as `Array`) on the rank's own GPU.

    NCCL opens its own unencrypted connections and needs a separate GPU for each rank, so it is used only
    within one host or under MPI. Otherwise, and for reductions that NCCL would round or compare differently,
    the arrays are staged through host memory. All ranks create this object in the same collective call.
    """

    def __init__(
        self,
        index: int,
        rank: int,
        world: int,
        check_call: Callable[[str], None],
        check_peers: Callable[[], None],
    ) -> None:
        """`check_call` raises unless all ranks make the same call. `check_peers` raises if one is lost."""
        self._index, self._rank, self._world = index, rank, world
        self._check_call, self._check_peers, self._arrays = check_call, check_peers, arrays_on(index, False)
        self._nccl: Any = importlib.import_module("cupy.cuda.nccl")
        self._comm: Any = None

    def connect(self, all_gather: HostCollective, broadcast: HostCollective, *, across_hosts: bool) -> None:
        """Create the NCCL communicator, if every rank has NCCL and a separate GPU."""
        with self._arrays.driver.active():
            identity = [_hash_to_int(host_identity()), _hash_to_int(runtime.deviceGetPCIBusId(self._index))]
        ranks = all_gather(np.array([*identity, self._nccl.available], np.int64))
        hosts, gpus = (len(np.unique(ranks[:, :count], axis=0)) for count in (1, 2))
        if ranks[:, 2].all() and gpus == self._world > 1 and (hosts == 1 or across_hosts):
            if hosts == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._start(broadcast)

    def all_reduce(self, array: Any, op: str, fallback: HostCollective) -> Array:
        array = self._arrays.import_array(array, None, "the array to reduce")
        if (enums := self._nccl_enums(array, op)) is None:
            return self._via_host(fallback, array, op)
        return self._run("allReduce", array, array.shape, array.size, *enums)

    def reduce_scatter(self, array: Any, op: str, fallback: HostCollective) -> Array:
        array, world = self._arrays.import_array(array, None, "the array to reduce"), self._world
        if (enums := self._nccl_enums(array, op)) is None or not array.ndim:
            return self._via_host(fallback, array, op)
        rows, extra = divmod(array.shape[0], world)
        if not extra:
            return self._run("reduceScatter", array, (rows, *array.shape[1:]), array.size // world, *enums)
        first, end = (rows * rank + min(rank, extra) for rank in (self._rank, self._rank + 1))
        return self._run("allReduce", array, array.shape, array.size, *enums)[first:end]

    def all_gather(self, array: Any, fallback: HostCollective) -> Array:
        array = self._arrays.import_array(array, None, "the array to gather")
        if not self._comm:
            return self._via_host(fallback, array)
        return self._run("allGather", array, (self._world, *array.shape), array.nbytes, _NCCL_DTYPES["uint8"])

    def close(self) -> None:
        """Free the NCCL communicator with `abort`, which unlike `destroy` never hangs on a lost rank.

        Aborting loses no data, because every collective was waited for.
        """
        comm, self._comm = self._comm, None
        if comm is not None:
            with contextlib.suppress(ShoalError), self._arrays.driver.active():
                comm.abort()

    def _start(self, broadcast: HostCollective) -> None:
        """Initialise NCCL in a background thread, because its set-up blocks for ever if a rank is lost."""
        future = Future[Any]()
        with self._translate_errors():
            root_id = None if self._rank else np.frombuffer(self._nccl.get_unique_id(), np.uint8)
        unique_id = broadcast(root_id).tobytes()

        def init() -> None:
            try:
                with self._arrays.driver.active(), self._translate_errors():
                    future.set_result(self._nccl.NcclCommunicator(self._world, unique_id, self._rank))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=init, daemon=True).start()
        self._wait_until(future.done)
        self._comm = future.result()

    def _nccl_enums(self, array: Any, op: str) -> tuple[int, int] | None:
        """Return NCCL's enum values for the dtype and the op, or None if the host must do the reduction.

        NCCL's `max` and `min` drop NaNs, and NCCL accumulates 16-bit floats in 16 bits.
        """
        supported = op == "sum" or (op == "mean" and array.dtype.kind == "f")
        if self._comm and supported and array.dtype.itemsize >= 4 and array.dtype.name in _NCCL_DTYPES:
            return _NCCL_DTYPES[array.dtype.name], _NCCL_AVG if op == "mean" else _NCCL_SUM
        return None

    def _via_host(self, fallback: HostCollective, array: Any, *op: str) -> Array:
        """Run a collective by copying the operand to host memory, and the result back to the GPU."""
        return cast(Array, self._arrays.put(fallback(self._arrays.get(array), *op), "a collective's result"))

    def _run(self, name: str, array: Any, shape: tuple[int, ...], count: int, *enums: int) -> Array:
        """Launch the NCCL collective `name` on the GPU's stream, and wait for it while checking for lost
        ranks.
        """
        (result,) = self._arrays.empty([(shape, array.dtype)], "a collective's result")
        self._check_call(f"NCCL's {name} {list(enums)} of {array.dtype}{list(array.shape)}")
        stream = self._arrays.driver.stream.ptr

        def finished() -> bool:
            self._comm.check_async_error()
            return bool(runtime.streamQuery(stream) != _CUDA_ERROR_NOT_READY)

        with self._arrays.on_current_stream():
            try:
                with self._translate_errors():
                    getattr(self._comm, name)(array.data.ptr, result.data.ptr, count, *enums, stream)
                    self._wait_until(finished)
            except BaseException:
                self.close()  # Aborting the NCCL communicator unblocks the CUDA stream.
                raise
        return cast(Array, result)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not done():
            self._check_peers()
            time.sleep(_SLEEP_SECONDS * (time.monotonic() - started > _SPIN_SECONDS))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            raise ShoalError(f"NCCL failed on {self._arrays.driver.name}: {error}") from error


def _hash_to_int(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
