"""ProcessGroup: what every engine offers. It checks each call, and the engine moves the bytes."""

from __future__ import annotations

import abc
import atexit
import contextlib
import hashlib
import numbers
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from shoal.backends.dlpack import gpu_index_of
from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.ir import Array
from shoal.ir.dtypes import as_array, as_dtype
from shoal.mesh.transport.messages import Channel, Leave, Loss, Payload, only_array, pack, unpack

if TYPE_CHECKING:
    from shoal.mesh.collectives.nccl import CardCollectives

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]
Delivery: TypeAlias = tuple[int, Channel, memoryview]

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


class Departure(ShoalError):
    """The rank that was waited for has closed its end of the group."""


class Lost(ShoalError):
    """A rank is gone, and the others can still reach one another."""


class ProcessGroup(abc.ABC):
    """`world` processes that exchange arrays. Use it from one thread, and in a `with` block.

    Every rank makes the same collective calls in the same order, with arrays of one type and shape.
    """

    engine: str

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        self.rank, self.world, self.names = rank, len(names), list(names)
        self._others = [other for other in range(self.world) if other != rank]
        self._inbox: dict[Channel, deque[tuple[int, memoryview]]] = {x: deque() for x in Channel}
        self._spare: deque[memoryview] = deque()
        self._left: dict[int, int] = {}
        """The ranks that have closed, each with the number of collectives that it took part in."""
        self.lost: dict[int, str] = {}
        """The ranks that the group has gone on without, each with the reason."""
        self.outlives_losses = False
        """Rank 0 sets it to have a lost rank raise `Lost` once on every other, and not end the group."""
        self.alarm = np.zeros(2, np.int64)
        """The faults and losses that have come, and the losses that were raised. Native code watches it."""
        self._cards: CardCollectives | None = None
        self._collectives = 0
        self.closed = False
        atexit.register(self._at_exit)

    def send(self, array: Any, rank: int) -> None:
        """Send a copy of `array`, without waiting for it to be received."""
        self.post(self._other(rank), Channel.DIRECT, Payload(), {"x": as_array(array, None, "what is sent")})

    def recv(self, rank: int) -> Array:
        """The next array that `rank` sent."""
        message = self.next_message(Channel.DIRECT, self._other(rank))[1]
        with error_context(self.name_of(rank)):
            return only_array(unpack(message, Payload)[1]).copy()

    def broadcast(self, array: Any = None, root: int = 0) -> Array:
        """The root's array. The other ranks need not give one."""
        self.agree(f"broadcast from rank {self._member(root)}")
        message = pack(Payload(), {"x": as_array(array, None, "a broadcast")}) if self.rank == root else b""
        return only_array(unpack(self._broadcast(message, root), Payload)[1]).copy()

    def all_reduce(self, array: Any, op: Reduction = "sum") -> Array:
        """The ranks' arrays, combined element by element."""
        if cards := self._cards_for(array):
            return cards.all_reduce(array, op, self.all_reduce)
        given, operand = self._operand("all_reduce", array, op)
        return self._finished(self._all_reduce(operand.ravel(), op).reshape(given.shape), given, op)

    def reduce_scatter(self, array: Any, op: Reduction = "sum") -> Array:
        """This rank's rows of what `all_reduce` would give, as `numpy.array_split` deals them."""
        if cards := self._cards_for(array):
            return cards.reduce_scatter(array, op, self.reduce_scatter)
        given, operand = self._operand("reduce_scatter", array, op)
        if not given.ndim:
            raise ShoalError("reduce_scatter deals out rows, and a scalar has none: use all_reduce")
        parts = np.array_split(operand, self.world)
        own = self._reduce_scatter(operand.ravel(), [part.size for part in parts], op)
        return self._finished(own.reshape(parts[self.rank].shape), given, op)

    def all_gather(self, array: Any) -> Array:
        """The ranks' arrays, stacked in order along a new first axis."""
        if cards := self._cards_for(array):
            return cards.all_gather(array, self.all_gather)
        given = as_array(array, None, "what is gathered")
        self.gather_into(gathered := np.empty((self.world, *given.shape), given.dtype), given)
        return gathered

    def gather_into(self, gathered: Array, array: Array) -> None:
        """`all_gather`, with the result in a row-major array that the caller keeps."""
        if cards := self._cards_for(array):
            gathered[...] = cards.all_gather(array, self.all_gather)
            return
        self.agree(f"all_gather of {array.dtype}{list(array.shape)}")
        self._all_gather(gathered, array)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.agree("barrier")

    def close(self) -> None:
        """Leave, once every rank has. Until then this rank may still have messages to deliver or relay."""
        if self.closed:
            return
        try:
            with contextlib.suppress(ShoalError):
                for other in self._others:
                    self.post(other, Channel.LEAVE, Leave(self._collectives))
                while len(self._left) < len(self._others):
                    with contextlib.suppress(Lost):
                        self._file(self._receive())
        finally:
            self._mark_closed()
            self._shut()

    def abort(self, reason: str) -> None:
        """Leave at once, and make the other ranks fail with this reason. Under MPI it ends the job."""
        if not self.closed:
            self._mark_closed()
            self._abort(f"{self.name_of(self.rank)} stopped: {reason}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort(explanation(error))

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self.names[rank]})"

    def post(
        self, rank: int, channel: Channel, record: object, tensors: Mapping[str, Array] | None = None
    ) -> None:
        self.post_to_all([rank], channel, record, tensors)

    def post_to_all(
        self,
        ranks: Sequence[int],
        channel: Channel,
        record: object,
        tensors: Mapping[str, Array] | None = None,
    ) -> None:
        self.post_bytes(ranks, channel, pack(record, tensors))

    def post_bytes(self, ranks: Sequence[int], channel: Channel, message: bytes | memoryview) -> None:
        """The bytes are not copied, so they must stay as they are until each rank has them."""
        self._require_open()
        for rank in ranks:
            self._transmit(rank, channel, message)

    def agree(self, call: str) -> None:
        """Calls that do not match would hang, or combine unrelated bytes. This makes every rank raise."""
        self._require_open()
        if self.lost:
            raise Lost(next(iter(self.lost.values())))
        self._collectives += 1
        signature = np.frombuffer(hashlib.sha256(call.encode()).digest(), np.int64, 1)
        self._gather_signatures(signatures := np.empty((self.world, 1), np.int64), signature)
        if (others := np.flatnonzero(signatures != signature)).size:
            raise ShoalError(
                f"{self.name_of(self.rank)} called {call}, and {self.name_of(int(others[0]))} something "
                "else: every rank must make the same calls, with arrays of one type and shape"
            )

    def heed_alarm(self) -> None:
        """Raise the fault or the loss that has come, if one has."""
        while self.alarm[0] != self.alarm[1]:
            self._file(self._receive())

    def next_message(self, channel: Channel, rank: int | None = None) -> tuple[int, memoryview]:
        """The sender and the next message. With no rank it is from any, for as long as rank 0 stays."""
        self._require_open()
        waiting, needed = self._inbox[channel], rank or 0
        while True:
            for place, (sender, message) in enumerate(waiting):
                if rank in (None, sender):
                    del waiting[place]
                    return sender, message
            self.require_present(needed)
            self._file(self._receive())

    def recycle(self, message: memoryview) -> None:
        """Give back a message of a join, so that a later one can arrive in its memory."""
        self._spare.append(memoryview(message.obj))

    def require_present(self, rank: int) -> None:
        if rank in self.lost:
            raise Lost(self.lost[rank])
        if rank in self._left:
            raise self._departure(rank)

    def file_arrivals(self) -> None:
        """Take in the messages that have come, without waiting. It raises a fault or a loss among them."""
        while delivery := self._arrival():
            self._file(delivery)

    @abc.abstractmethod
    def _transmit(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        """Never waits for the receiver."""

    @abc.abstractmethod
    def _receive(self) -> Delivery:
        """The next message from any rank. It raises, or ends the process, once a rank is lost."""

    @abc.abstractmethod
    def _arrival(self) -> Delivery | None:
        """The same, if one has come."""

    @abc.abstractmethod
    def _all_reduce(self, vector: Array, op: Reduction) -> Array: ...

    @abc.abstractmethod
    def _deal(self, vector: Array, counts: list[int]) -> list[Array]:
        """This rank's piece of each rank's vector."""

    @abc.abstractmethod
    def _all_gather(self, gathered: Array, array: Array) -> None: ...

    @abc.abstractmethod
    def _shut(self) -> None: ...

    @abc.abstractmethod
    def _abort(self, reason: str) -> None: ...

    def _room_for(self, channel: Channel, size: int) -> memoryview:
        """Where an engine puts a message as it arrives."""
        if channel == Channel.JOIN and self._spare and len(spare := self._spare.pop()) >= size:
            return spare[:size]
        return np.empty(size, np.uint8).data

    def _broadcast(self, message: bytes, root: int) -> bytes | memoryview:
        if self.rank != root:
            return self.next_message(Channel.COLLECTIVE, root)[1]
        for other in self._others:
            self._transmit(other, Channel.COLLECTIVE, message)
        return message

    def _reduce_scatter(self, vector: Array, counts: list[int], op: Reduction) -> Array:
        """In the order of the ranks, so the engines give the same bits."""
        first, *rest = self._deal(vector, counts)
        with np.errstate(all="ignore"):
            total: Array = _COMBINE[op](first, rest[0]) if rest else first.copy()
            for part in rest[1:]:
                _COMBINE[op](total, part, out=total)
        return total

    def _gather_signatures(self, signatures: Array, signature: Array) -> None:
        self._all_gather(signatures, signature)

    def _cards_for(self, array: Any) -> CardCollectives | None:
        """What combines an array that is on a card, and leaves the result there."""
        if type(array) is np.ndarray or (index := gpu_index_of(array)) is None:
            return None
        if self._cards is None:
            try:
                from shoal.mesh.collectives.nccl import CardCollectives
            except ImportError as error:
                raise ShoalError(
                    f'an array on a card needs CuPy ({error}). Run pip install ".[cuda]"'
                ) from None
            self._cards = CardCollectives(index, self.rank, self.world, self.agree, self.heed_alarm)
            self._cards.connect(self.all_gather, self.broadcast, across_hosts=self.engine == "mpi")
        return self._cards

    def _operand(self, call: str, array: Any, op: str) -> tuple[Array, Array]:
        """The array, and the same in a type that every engine can combine."""
        given = as_array(array, None, "what is reduced")
        dtype = as_dtype(given.dtype)
        self.agree(f"{call} ({op}) of {dtype}{list(given.shape)}")
        if op not in _COMBINE:
            raise ShoalError(f"{call}: op must be one of {', '.join(_COMBINE)}, and it is {op!r}")
        if dtype.kind == "b" or (op == "mean" and dtype.kind != "f"):
            raise ShoalError(f"{call} cannot take the {op} of {dtype}: convert the array first")
        working = dtype.widened.numpy if dtype.kind == "f" or dtype.itemsize >= 4 else np.dtype(np.int32)
        return given, np.require(given, working, ["C", "A"])

    def _finished(self, total: Array, given: Array, op: Reduction) -> Array:
        if op == "mean":
            total /= self.world
        with np.errstate(all="ignore"):
            return total.astype(given.dtype, copy=False)

    def _file(self, delivery: Delivery) -> None:
        sender, channel, message = delivery
        if channel is Channel.LEAVE:
            self._left[sender] = unpack(message, Leave)[0].collectives
        elif channel is Channel.LOSS:
            self.alarm[1] += 1
            loss = unpack(message, Loss)[0]
            self.lost[self._other(loss.rank)], self._left[loss.rank] = loss.reason, 0
            raise Lost(loss.reason)
        else:
            self._inbox[channel].append((sender, message))

    def _departure(self, rank: int) -> Departure:
        return Departure(f"{self.name_of(rank)} has left, and {self.name_of(self.rank)} still waits for it")

    def _at_exit(self) -> None:
        """A program that never closed its group must neither strand the others nor lose its last messages."""
        if error := getattr(sys, "last_value", None):
            self.abort(explanation(error))
        self.close()

    def _mark_closed(self) -> None:
        self.closed = True
        atexit.unregister(self._at_exit)
        if self._cards:
            self._cards.close()
        self._cards, self._spare, self._inbox = None, deque(), {x: deque() for x in Channel}

    def _require_open(self) -> None:
        if self.closed:
            raise ShoalError("the mesh is closed: connect again")

    def _member(self, rank: int) -> int:
        if not isinstance(rank, numbers.Integral) or not 0 <= rank < self.world:
            raise ShoalError(f"there is no rank {rank!r}: they run from 0 to {self.world - 1}")
        return int(rank)

    def _other(self, rank: int) -> int:
        if self._member(rank) == self.rank:
            raise ShoalError(f"rank {rank} cannot exchange messages with itself")
        return int(rank)


def explanation(error: BaseException) -> str:
    """An error of any kind, in words for another rank."""
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    return str(error) if isinstance(error, ShoalError) else f"{type(error).__name__}: {error}"
