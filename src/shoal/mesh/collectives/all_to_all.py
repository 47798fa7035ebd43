"""The collectives of an engine that has only messages. In each step, every rank gives every other an array.

From a group's first large collective on, the ranks of one host do that through shared memory instead.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Sequence

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.ir import Array
from shoal.kernels.lang.target import CACHE_LINE
from shoal.mesh.collectives.process_group import Delivery, ProcessGroup, Reduction
from shoal.mesh.transport import messages as m
from shoal.mesh.transport.doorbell import swap_function
from shoal.system.polling import SPIN_SECONDS, pause
from shoal.system.shared_memory import SharedMemory, host_identity

_LEAST_SHARED_BYTES = 64 << 10
_SILENT = 1
"""Or a bell holds minus the offset of an array."""


class Outbox:
    """Where one rank leaves arrays for others. Each half begins with a bell for each rank, on its own line.

    The halves take turns. A rank begins an exchange only when it has all the parts of the one before, and by
    giving those the others showed that they had finished with the one before that.
    """

    def __init__(self, memory: SharedMemory, world: int) -> None:
        self.memory, self._swap, self._bell_bytes = memory, swap_function(), world * CACHE_LINE
        self._halves = memory.bytes.reshape(2, -1)
        self._addresses = [half.ctypes.data for half in self._halves]
        if self._halves.shape[1] < self._bell_bytes:
            raise ShoalError(f"the shared memory is too small for {world} ranks")

    @classmethod
    def create(cls, room: int, world: int) -> Outbox:
        outbox = cls(SharedMemory.create(2 * (room + 2 * world * CACHE_LINE)), world)
        outbox._halves[:, : outbox._bell_bytes].view(np.int64)[:] = _SILENT
        return outbox

    def leave(self, half: int, parts: Sequence[Array], ranks: Iterable[int]) -> None:
        """A part that several ranks get is copied once."""
        end, offsets = self._bell_bytes, dict[int, int]()
        for rank in ranks:
            if id(part := parts[rank]) not in offsets:
                np.ndarray(part.shape, part.dtype, self._halves[half], end)[...] = part
                offsets[id(part)], end = end, end + part.nbytes + -part.nbytes % CACHE_LINE
            self._swap(self._addresses[half] + rank * CACHE_LINE, -offsets[id(part)], 0)

    def take(self, half: int, rank: int, like: Array, patience: float) -> Array | None:
        """The array for a rank, unless it is not there within so many seconds."""
        rung = self._swap(self._addresses[half] + rank * CACHE_LINE, _SILENT, int(patience * 1e9))
        return None if rung == _SILENT else np.ndarray(like.shape, like.dtype, self._halves[half], -rung)


class ExchangeGroup(ProcessGroup):
    """Builds each collective from all-to-all exchanges."""

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        super().__init__(rank, names)
        self._room = self._half = 0
        self._outboxes: dict[int, Outbox] = {}
        """This rank's own, and those that it can read."""
        self._readers: set[int] = set()
        """The ranks that can read this one's."""

    def _all_reduce(self, vector: Array, op: Reduction) -> Array:
        """Each element is combined by one rank alone, so all get the same bits."""
        parts = np.array_split(vector, self.world)
        own = self._reduce_scatter(vector, [part.size for part in parts], op)
        return np.concatenate(self._exchange([own] * self.world, parts))

    def _deal(self, vector: Array, counts: list[int]) -> list[Array]:
        self._make_room(vector.nbytes)
        parts = np.split(vector, list(itertools.accumulate(counts[:-1])))
        return self._exchange(parts, [parts[self.rank]] * self.world)

    def _all_gather(self, gathered: Array, array: Array) -> None:
        self._make_room(array.nbytes)
        alike = [array] * self.world
        for rank, part in enumerate(self._exchange(alike, alike)):
            gathered[rank] = part

    def _exchange(self, parts: Sequence[Array], expected: Sequence[Array]) -> list[Array]:
        """Give each rank its part. Those that come, shaped as `expected`, last until the next exchange."""
        self._half ^= 1
        for rank in self._others:
            if rank not in self._readers:
                self.post(rank, m.Channel.COLLECTIVE, m.Payload(), {"x": parts[rank]})
        if self._readers:
            self._outboxes[self.rank].leave(self._half, parts, self._readers)
        return [
            parts[rank] if rank == self.rank else self._part_from(rank, like)
            for rank, like in enumerate(expected)
        ]

    def _make_room(self, nbytes: int) -> None:
        """For parts that have so many bytes together. Where the system refuses, they go as messages."""
        if nbytes < _LEAST_SHARED_BYTES or nbytes <= self._room or not self._others:
            return
        self._outboxes, self._room, handle = {}, 1 << (nbytes - 1).bit_length(), None
        with contextlib.suppress(ShoalError):
            self._outboxes[self.rank] = Outbox.create(self._room, self.world)
            handle = m.Handle(*self._outboxes[self.rank].memory.handle)
        self.post_to_all(self._others, m.Channel.COLLECTIVE, m.Sharing(host_identity(), handle))
        for rank in self._others:
            theirs = self._message_from(rank, m.Sharing)[0]
            if theirs.handle and theirs.host == host_identity():
                with contextlib.suppress(ShoalError):
                    memory = SharedMemory.attach(
                        theirs.handle.process, theirs.handle.descriptor, theirs.handle.secret
                    )
                    self._outboxes[rank] = Outbox(memory, self.world)
            self.post(rank, m.Channel.COLLECTIVE, m.Reading(rank in self._outboxes))
        reading = {rank for rank in self._others if self._message_from(rank, m.Reading)[0].mapped}
        self._readers = reading if handle else set()

    def _part_from(self, rank: int, like: Array) -> Array:
        if rank in self._outboxes:
            return self._await(rank, like)
        part = self._message_from(rank, m.Payload)[1].get("x")
        if part is None or (part.dtype, part.shape) != (like.dtype, like.shape):
            raise ShoalError(f"{self.name_of(rank)} sent another array than the call takes")
        return part

    def _await(self, rank: int, like: Array) -> Array:
        """A rank may leave right after its part, so word of that counts only after one more look."""
        started, patience = time.monotonic(), SPIN_SECONDS
        while (part := self._outboxes[rank].take(self._half, self.rank, like, patience)) is None:
            self.require_present(rank)
            self.file_arrivals()
            pause(started)
            patience = 0
        return part

    def _message_from(self, rank: int, kind: type[m.Record]) -> tuple[m.Record, m.Tensors]:
        message = self.next_message(m.Channel.COLLECTIVE, rank)[1]
        with error_context(self.name_of(rank)):
            return m.unpack(message, kind)


class LoneGroup(ExchangeGroup):
    """A world of one, so that a program for a mesh also runs by itself."""

    engine = "none"

    def _transmit(self, rank: int, channel: m.Channel, message: bytes | memoryview) -> None:
        raise AssertionError("there is no other rank")

    def _receive(self) -> Delivery:
        raise AssertionError("there is no other rank")

    def _arrival(self) -> None:
        return None

    def _shut(self) -> None:
        pass

    def _abort(self, reason: str) -> None:
        pass
