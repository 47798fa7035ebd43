"""`ProcessGroup`, the base class of all engines: collectives and point-to-point messages between ranks.

The base class validates each call and queues incoming messages. An engine's subclass moves the bytes.
"""

from __future__ import annotations

import abc
import atexit
import contextlib
import hashlib
import numbers
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import numpy as np

from shoal.backends.dlpack import gpu_index_of
from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.ir import Array, DType
from shoal.ir.dtypes import as_array, as_dtype
from shoal.mesh.transport import messages as m
from shoal.mesh.transport.messages import Channel, pack

if TYPE_CHECKING:
    from shoal.mesh.collectives.nccl import GpuCollectives

T = TypeVar("T")
Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]
Delivery: TypeAlias = tuple[int, Channel, memoryview]
"""A received message: the sender's rank, the channel and the bytes."""

_REDUCE_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


class RankLeftError(ShoalError):
    """Raised when a rank waits for a peer that has already closed its process group."""


class RankLostError(ShoalError):
    """Raised when a rank has failed, but the remaining ranks can still communicate."""


class ProcessGroup(abc.ABC):
    """A group of `world` processes that exchange arrays. Use it from one thread, and in a `with` block.

    Every rank must make the same collective calls in the same order, with arrays of the same dtype and shape.
    """

    engine: str

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        self.rank, self.world, self.names = rank, len(names), list(names)
        self._peers = [peer for peer in range(self.world) if peer != rank]
        self._inbox: dict[Channel, deque[tuple[int, memoryview]]] = defaultdict(deque)
        self._recycled: deque[memoryview] = deque()
        self._left: dict[int, int] = {}
        """Maps each rank that has closed its group to the number of collectives that it took part in."""
        self.lost: dict[int, str] = {}
        """Maps each rank that has failed, and that the group continues without, to the reason."""
        self.losses = [0] * self.world
        """How often each rank has been lost. A node that returns may take the same rank again."""
        self.last_loss: str | None = None
        self.membership_changes = 0
        self.max_world = 0
        """On rank 0 of a ZeroMQ group, nodes may join at any time while fewer ranks than this are present."""
        self._unreported_losses: deque[str] = deque()
        self.on_membership_change: Callable[[], object] = lambda: None
        self._changed = threading.Condition()
        """This guards the inbox and the membership, and is notified when they change."""
        self.fault_tolerant = False
        """When rank 0 sets this, a failed rank raises `RankLostError` once on every other rank, instead of
        aborting the whole group.
        """
        self.failure_counts = np.zeros(2, np.int64)
        """Two counters: failure notices received, and lost ranks reported to the caller.

        The native all-reduce polls the counters while it waits, and gives up as soon as they differ.
        """
        self._gpu: GpuCollectives | None = None
        self._collectives = 0
        self.closed = False
        atexit.register(self._at_exit)

    def send(self, array: Any, rank: int) -> None:
        """Send a copy of `array` to `rank`, without waiting for it to be received."""
        peer, tensors = self._check_peer(rank), {"x": as_array(array, None, "the array to send")}
        self.send_message([peer], Channel.POINT_TO_POINT, m.Payload(), tensors)

    def recv(self, rank: int) -> Array:
        """Wait for the next array that `rank` sent with `send`, and return it."""
        _, tensors = self.recv_message(self._check_peer(rank), Channel.POINT_TO_POINT, m.Payload)
        return m.payload_array(tensors).copy()

    def broadcast(self, array: Any = None, root: int = 0) -> Array:
        """Return the array of rank `root` on every rank. The other ranks may pass None."""
        self.check_same_call(f"broadcast from rank {self._check_rank(root)}")
        data = pack(m.Payload(), {"x": as_array(array, None, "a broadcast")}) if self.rank == root else b""
        return m.payload_array(m.unpack(self._broadcast(data, root), m.Payload)[1]).copy()

    def all_reduce(self, array: Any, op: Reduction = "sum") -> Array:
        """Reduce all ranks' arrays element by element, and return the result on every rank."""
        if gpu := self._gpu_for(array):
            return gpu.all_reduce(array, op, self.all_reduce)
        operand, dtype = self._begin_reduction("all_reduce", array, op)
        return self._end_reduction(self._all_reduce(operand.ravel(), op).reshape(operand.shape), dtype, op)

    def reduce_scatter(self, array: Any, op: Reduction = "sum") -> Array:
        """Reduce all ranks' arrays, and return this rank's rows of the result, as in `numpy.array_split`."""
        if gpu := self._gpu_for(array):
            return gpu.reduce_scatter(array, op, self.reduce_scatter)
        operand, dtype = self._begin_reduction("reduce_scatter", array, op)
        if not operand.ndim:
            raise ShoalError("reduce_scatter splits by rows, and a scalar has none: use all_reduce")
        parts = np.array_split(operand, self.world)
        shard = self._reduce_scatter(operand.ravel(), [part.size for part in parts], op)
        return self._end_reduction(shard.reshape(parts[self.rank].shape), dtype, op)

    def all_gather(self, array: Any) -> Array:
        """Return all ranks' arrays, stacked in rank order along a new first axis."""
        if gpu := self._gpu_for(array):
            return gpu.all_gather(array, self.all_gather)
        array = as_array(array, None, "the array to gather")
        self.gather_into(gathered := np.empty((self.world, *array.shape), array.dtype), array)
        return gathered

    def gather_into(self, gathered: Array, array: Array) -> None:
        """Perform `all_gather` into `gathered`, a preallocated row-major array."""
        if gpu := self._gpu_for(array):
            gathered[...] = gpu.all_gather(array, self.all_gather)
            return
        self.check_same_call(f"all_gather of {array.dtype}{list(array.shape)}")
        self._all_gather(gathered, array)

    def barrier(self) -> None:
        """Block until every rank has reached this barrier."""
        self.check_same_call("barrier")

    def close(self) -> None:
        """Leave the group, blocking until every other rank has closed it too.

        The wait is needed because until then this rank may still have messages to deliver or relay.
        """
        if self.closed:
            return
        try:
            with contextlib.suppress(ShoalError):
                while not self._leave():  # a node may have joined just before rank 0 closed
                    pass
        finally:
            self._mark_closed()
            self._shutdown()

    def abort(self, reason: str) -> None:
        """Leave the group at once, and make the other ranks fail with this reason. Under MPI the job ends."""
        if not self.closed:
            self._mark_closed()
            self._abort(f"{self.name_of(self.rank)} stopped: {reason}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort(describe_error(error))

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self.names[rank]})"

    def send_message(
        self,
        ranks: Sequence[int],
        channel: Channel,
        message: m.WireMessage,
        tensors: m.TensorDict | None = None,
    ) -> None:
        """Encode a message with its tensors once, and send it to each of `ranks` without blocking."""
        self.send_bytes(ranks, channel, pack(message, tensors))

    def recv_message(
        self, rank: int, channel: Channel, cls: type[m.MessageT]
    ) -> tuple[m.MessageT, m.TensorDict]:
        """Wait for the next message from `rank` on a channel, and decode it as a `cls` with its tensors."""
        _, data = self.recv_bytes(channel, rank)
        with error_context(self.name_of(rank)):
            return m.unpack(data, cls)

    def send_bytes(self, ranks: Sequence[int], channel: Channel, message: bytes | memoryview) -> None:
        """Send a buffer without copying it. The caller must not change it until every receiver has it."""
        self._require_open()
        for rank in ranks:
            self._transmit(rank, channel, message)

    def check_same_call(self, call: str) -> None:
        """Check that all ranks are entering the same collective, and raise on every rank if they are not.

        Mismatched collectives would otherwise hang, or reduce unrelated bytes. The check is also a barrier.
        """
        self._require_open()
        if self.last_loss:
            raise RankLostError(self.last_loss)
        self._collectives += 1
        signature = np.frombuffer(hashlib.sha256(call.encode()).digest(), np.int64, 1)
        self._gather_signatures(signatures := np.empty((self.world, 1), np.int64), signature)
        if (mismatched := np.flatnonzero(signatures != signature)).size:
            raise ShoalError(
                f"{self.name_of(self.rank)} called {call}, but {self.name_of(int(mismatched[0]))} did not: "
                "every rank must make the same calls, with arrays of the same dtype and shape"
            )

    def raise_pending_failure(self) -> None:
        """Raise an error if another rank has aborted or been lost, and this rank has not yet reported it."""
        with self._changed:
            while self.failure_counts[0] != self.failure_counts[1]:
                self._report_loss()
                self._await_message(block=True)

    def acknowledge_losses(self) -> None:
        """Count the losses so far as reported, so that they interrupt no later call."""
        with self._changed:
            self.failure_counts[1] += len(self._unreported_losses)
            self._unreported_losses.clear()

    def wait_until(self, find: Callable[[], T | None]) -> T:
        """Call `find` whenever messages arrive or the membership changes, until it returns a true value.

        On ZeroMQ several threads may wait at once, and a lost rank does not interrupt them. `find` runs under
        the inbox's lock.
        """
        with self._changed:
            while not (found := find()):
                self._require_open()
                self._await_message(block=True)
            return found

    def look(self, find: Callable[[], T]) -> T:
        """Call `find` once, as `wait_until` would, on the messages that have arrived so far."""
        with self._changed:
            while self._await_message(block=False):
                pass
            return find()

    def wake_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def take_message(self, channel: Channel, rank: int | None = None) -> tuple[int, memoryview] | None:
        """Within `wait_until`, take the oldest queued message from a rank, or any rank, with its sender."""
        inbox = self._inbox[channel]
        for index, (sender, message) in enumerate(inbox):
            if rank in (None, sender):
                del inbox[index]
                return sender, message
        return None

    def recv_bytes(self, channel: Channel, rank: int | None = None) -> tuple[int, memoryview]:
        """Wait for the next message from `rank` on a channel, and return the sender and the raw bytes.

        If `rank` is None, any sender is accepted, and the wait fails once rank 0 has left.
        """

        def find() -> tuple[int, memoryview] | None:
            if not (found := self.take_message(channel, rank)):
                self._report_loss()
                self.require_connected(rank or 0)
            return found

        self._require_open()
        return self.wait_until(find)

    def recycle(self, message: memoryview) -> None:
        """Return a received all-reduce buffer to the pool, so that a later message can reuse its memory."""
        self._recycled.append(memoryview(message.obj))

    def require_connected(self, rank: int) -> None:
        """Raise an error if `rank` has been lost or has closed its group."""
        if rank in self.lost:
            raise RankLostError(self.lost[rank])
        if rank in self._left:
            raise self._left_error(rank)

    def poll_messages(self) -> None:
        """Queue the messages that have arrived, without blocking. Raise if one reports a failed rank."""
        self.look(self._report_loss)

    @abc.abstractmethod
    def _transmit(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        """Start sending a message to one rank, without waiting for the receiver."""

    @abc.abstractmethod
    def _await_message(self, *, block: bool) -> bool:
        """Let `_accept` have another message, and return whether there was one. The caller has the lock.

        If the group has failed, raise or end the process.
        """

    @abc.abstractmethod
    def _all_reduce(self, vector: Array, op: Reduction) -> Array:
        """Return the elementwise reduction of all ranks' flat vectors."""

    @abc.abstractmethod
    def _all_to_all(self, vector: Array, counts: list[int]) -> list[Array]:
        """Split each rank's vector into chunks of `counts` elements, and return this rank's chunk of each."""

    @abc.abstractmethod
    def _all_gather(self, gathered: Array, array: Array) -> None:
        """Write every rank's array into that rank's row of `gathered`."""

    @abc.abstractmethod
    def _shutdown(self) -> None:
        """Flush pending sends and release the engine's resources, after all ranks have closed the group."""

    @abc.abstractmethod
    def _abort(self, reason: str) -> None:
        """Release the engine's resources at once, and make the other ranks fail with `reason`."""

    def _receive_buffer(self, channel: Channel, size: int) -> memoryview:
        """Return a buffer for an incoming message. All-reduce messages reuse a recycled one if it fits."""
        if channel == Channel.ALL_REDUCE and self._recycled and len(buffer := self._recycled.pop()) >= size:
            return buffer[:size]
        return np.empty(size, np.uint8).data

    def _broadcast(self, message: bytes, root: int) -> bytes | memoryview:
        if self.rank != root:
            return self.recv_bytes(Channel.COLLECTIVE, root)[1]
        self.send_bytes(self._peers, Channel.COLLECTIVE, message)
        return message

    def _reduce_scatter(self, vector: Array, counts: list[int], op: Reduction) -> Array:
        """Reduce this rank's chunk of all vectors in rank order, so that every engine gives the same bits."""
        first, *rest = self._all_to_all(vector, counts)
        with np.errstate(all="ignore"):
            total: Array = _REDUCE_UFUNCS[op](first, rest[0]) if rest else first.copy()
            for part in rest[1:]:
                _REDUCE_UFUNCS[op](total, part, out=total)
        return total

    def _gather_signatures(self, signatures: Array, signature: Array) -> None:
        """All-gather the hashes that `check_same_call` compares. MPI overrides this to poll as it waits."""
        self._all_gather(signatures, signature)

    def _gpu_for(self, array: Any) -> GpuCollectives | None:
        """Return the GPU collectives, created on first use, if `array` is on a GPU, and None otherwise."""
        if type(array) is np.ndarray or (index := gpu_index_of(array)) is None:
            return None
        if self._gpu is None:
            try:
                from shoal.mesh.collectives.nccl import GpuCollectives
            except ImportError as error:
                raise ShoalError(f'an array on a GPU needs CuPy ({error}): pip install ".[cuda]"') from None
            checks = self.check_same_call, self.raise_pending_failure
            self._gpu = GpuCollectives(index, self.rank, self.world, *checks)
            self._gpu.connect(self.all_gather, self.broadcast, across_hosts=self.engine == "mpi")
        return self._gpu

    def _begin_reduction(self, call: str, array: Any, op: str) -> tuple[Array, DType]:
        """Validate a reduction.

        Return its operand in a dtype that all engines can reduce, and its own dtype.
        """
        array = as_array(array, None, "the array to reduce")
        dtype = as_dtype(array.dtype)
        self.check_same_call(f"{call} ({op}) of {dtype}{list(array.shape)}")
        if op not in _REDUCE_UFUNCS:
            raise ShoalError(f"{call}: op must be one of {', '.join(_REDUCE_UFUNCS)}, and it is {op!r}")
        if dtype.kind == "b" or (op == "mean" and dtype.kind != "f"):
            raise ShoalError(f"{call} cannot take the {op} of {dtype}: convert the array first")
        wide = dtype.widened.numpy if dtype.kind == "f" or dtype.itemsize >= 4 else np.dtype(np.int32)
        return np.require(array, wide, ["C", "A"]), dtype

    def _end_reduction(self, total: Array, dtype: DType, op: Reduction) -> Array:
        """Turn a sum into a mean if that was asked for, and cast the result back to the operand's dtype."""
        if op == "mean":
            total /= self.world
        with np.errstate(all="ignore"):
            return total.astype(dtype.numpy, copy=False)

    def _accept(self, delivery: Delivery) -> None:
        """Process a received message: record a change of membership, or queue it. The caller has the lock."""
        sender, channel, message = delivery
        if channel is Channel.LEAVE:
            self._left[sender] = m.unpack(message, m.Leave)[0].collectives
        elif channel is Channel.RANK_LOST:
            notice = m.unpack(message, m.RankLost)[0]
            self._mark_lost(self._check_peer(notice.rank), notice.reason)
            self._unreported_losses.append(notice.reason)
            self.failure_counts[0] += 1
        elif channel is Channel.RANK_JOINED:
            self._mark_joined(m.unpack(message, m.RankJoined)[0])
        else:
            self._inbox[channel].append((sender, message))

    def _mark_lost(self, rank: int, reason: str) -> None:
        # Other threads read `lost` without the lock, so it is replaced rather than changed.
        self.lost, self._left[rank], self.last_loss = self.lost | {rank: reason}, 0, reason
        self.losses[rank] += 1
        self.membership_changes += 1
        self.on_membership_change()

    def _mark_joined(self, notice: m.RankJoined) -> None:
        rank = notice.rank
        if not (rank in self.lost or rank == self.world) or not m.is_valid_name(notice.name):
            raise ShoalError("a notice of a new rank is malformed")
        if rank == self.world:
            self.names, self.losses, self._peers = [*self.names, ""], [*self.losses, 0], [*self._peers, rank]
        self.names[rank], self.world = notice.name, len(self.names)
        self.lost = {other: reason for other, reason in self.lost.items() if other != rank}
        self._left.pop(rank, None)
        while self.take_message(Channel.REPLY, rank):  # these are from the node that had the rank before
            pass
        self.membership_changes += 1
        self.on_membership_change()

    def _report_loss(self) -> None:
        if self._unreported_losses:
            self.failure_counts[1] += 1
            raise RankLostError(self._unreported_losses.popleft())

    def _leave(self) -> bool:
        """Tell the peers that this rank leaves, and wait for them all to. False if the peers change first."""
        changes = self.membership_changes
        self.send_message(self._peers, Channel.LEAVE, m.Leave(self._collectives))
        self.wait_until(lambda: len(self._left) == len(self._peers) or changes != self.membership_changes)
        return len(self._left) == len(self._peers)

    def _left_error(self, rank: int) -> RankLeftError:
        return RankLeftError(f"{self.name_of(rank)} has left while {self.name_of(self.rank)} waits for it")

    def _at_exit(self) -> None:
        """Close a group that is still open at exit, so that its last messages arrive and no peer hangs.

        If the program is ending with an uncaught exception, the group is aborted instead.
        """
        if error := getattr(sys, "last_value", None):
            self.abort(describe_error(error))
        self.close()

    def _mark_closed(self) -> None:
        self.closed = True
        atexit.unregister(self._at_exit)
        if self._gpu:
            self._gpu.close()
        self._gpu, self._recycled, self._inbox = None, deque(), defaultdict(deque)
        self.wake_waiters()

    def _require_open(self) -> None:
        if self.closed:
            raise ShoalError("the mesh is closed: connect again")

    def _check_rank(self, rank: int) -> int:
        if not isinstance(rank, numbers.Integral) or not 0 <= rank < self.world:
            raise ShoalError(f"there is no rank {rank!r}: ranks run from 0 to {self.world - 1}")
        return int(rank)

    def _check_peer(self, rank: int) -> int:
        if self._check_rank(rank) == self.rank:
            raise ShoalError(f"rank {rank} cannot exchange messages with itself")
        return int(rank)


def describe_error(error: BaseException) -> str:
    """Return a message for any exception, in a form that can be sent to another rank."""
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    return str(error) if isinstance(error, ShoalError) else f"{type(error).__name__}: {error}"
