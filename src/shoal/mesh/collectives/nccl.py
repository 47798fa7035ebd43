"""A process group's collectives on arrays that are on cards. It is imported for the first of them."""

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

CardArray: TypeAlias = Array
"""CuPy's array has the interface of NumPy's."""
OnHosts: TypeAlias = Callable[..., Array]
"""A collective of the process group, on arrays in host memory."""

_TYPES = {"uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}
_SUM, _MEAN = 0, 4
_NOT_READY = 600
_SPIN_SECONDS, _NAP_SECONDS = 2e-3, 2e-4


class CardCollectives:
    """Every rank makes one at the same call. Results are CuPy arrays on the rank's own card.

    NCCL has links of its own, which are not encrypted, and needs a card for each rank. So it is used on one
    host or under MPI. Otherwise, and where it would round or compare in another way, the hosts do the work.
    """

    def __init__(
        self, index: int, rank: int, world: int, agree: Callable[[str], None], check_peers: Callable[[], None]
    ) -> None:
        """`agree` raises unless all ranks describe the same call, and `check_peers` if a rank is lost."""
        self._index, self._rank, self._world = index, rank, world
        self._agree, self._check_peers, self._arrays = agree, check_peers, arrays_on(index, False)
        self._nccl: Any = importlib.import_module("cupy.cuda.nccl")
        self._communicator: Any = None

    def connect(self, all_gather: OnHosts, broadcast: OnHosts, *, across_hosts: bool) -> None:
        """Start NCCL, if every rank can use it."""
        with self._arrays.card.active():
            own = [_number(host_identity()), _number(runtime.deviceGetPCIBusId(self._index))]
        ranks = all_gather(np.array([*own, self._nccl.available], np.int64))
        hosts, cards = (len(np.unique(ranks[:, :count], axis=0)) for count in (1, 2))
        if ranks[:, 2].all() and cards == self._world > 1 and (hosts == 1 or across_hosts):
            if hosts == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._start(broadcast)

    def all_reduce(self, array: Any, op: str, on_hosts: OnHosts) -> CardArray:
        given = self._arrays.adopt(array, None, "what is reduced")
        if (kinds := self._kinds(given, op)) is None:
            return self._through(on_hosts, given, op)
        return self._run("allReduce", given, given.shape, given.size, *kinds)

    def reduce_scatter(self, array: Any, op: str, on_hosts: OnHosts) -> CardArray:
        given, world = self._arrays.adopt(array, None, "what is reduced"), self._world
        if (kinds := self._kinds(given, op)) is None or not given.ndim:
            return self._through(on_hosts, given, op)
        rows, longer = divmod(given.shape[0], world)
        if not longer:
            return self._run("reduceScatter", given, (rows, *given.shape[1:]), given.size // world, *kinds)
        first, end = (rows * place + min(place, longer) for place in (self._rank, self._rank + 1))
        return self._run("allReduce", given, given.shape, given.size, *kinds)[first:end]

    def all_gather(self, array: Any, on_hosts: OnHosts) -> CardArray:
        given = self._arrays.adopt(array, None, "what is gathered")
        if not self._communicator:
            return self._through(on_hosts, given)
        return self._run("allGather", given, (self._world, *given.shape), given.nbytes, _TYPES["uint8"])

    def close(self) -> None:
        """Every collective was waited for, so an abort loses nothing. Unlike `destroy` it never hangs."""
        communicator, self._communicator = self._communicator, None
        if communicator is not None:
            with contextlib.suppress(ShoalError), self._arrays.card.active():
                communicator.abort()

    def _start(self, broadcast: OnHosts) -> None:
        """NCCL waits for ever for a rank that is lost, so another thread does the waiting."""
        joined = Future[Any]()
        with self._errors():
            made = None if self._rank else np.frombuffer(self._nccl.get_unique_id(), np.uint8)
        name = broadcast(made).tobytes()

        def join() -> None:
            try:
                with self._arrays.card.active(), self._errors():
                    joined.set_result(self._nccl.NcclCommunicator(self._world, name, self._rank))
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()
        self._wait_until(joined.done)
        self._communicator = joined.result()

    def _kinds(self, array: Any, op: str) -> tuple[int, int] | None:
        """NCCL's numbers for the dtype and the op. Its `max` drops NaNs, and it adds halves as halves."""
        known = op == "sum" or (op == "mean" and array.dtype.kind == "f")
        if self._communicator and known and array.dtype.itemsize >= 4 and array.dtype.name in _TYPES:
            return _TYPES[array.dtype.name], _MEAN if op == "mean" else _SUM
        return None

    def _through(self, on_hosts: OnHosts, array: Any, *op: str) -> CardArray:
        result: CardArray = self._arrays.put(on_hosts(self._arrays.get(array), *op), "a collective's result")
        return result

    def _run(self, name: str, given: Any, shape: tuple[int, ...], count: int, *kinds: int) -> CardArray:
        (result,) = self._arrays.empty([(shape, given.dtype)], "a collective's result")
        self._agree(f"NCCL's {name} {list(kinds)} of {given.dtype}{list(given.shape)}")
        stream = self._arrays.card.stream.ptr

        def finished() -> bool:
            self._communicator.check_async_error()
            return bool(runtime.streamQuery(stream) != _NOT_READY)

        with self._arrays.in_order():
            try:
                with self._errors():
                    getattr(self._communicator, name)(given.data.ptr, result.data.ptr, count, *kinds, stream)
                    self._wait_until(finished)
            except BaseException:
                self.close()  # which frees the stream
                raise
        return cast(CardArray, result)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not done():
            self._check_peers()
            time.sleep(_NAP_SECONDS * (time.monotonic() - started > _SPIN_SECONDS))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            raise ShoalError(f"NCCL failed on {self._arrays.card.name}: {error}") from error


def _number(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
