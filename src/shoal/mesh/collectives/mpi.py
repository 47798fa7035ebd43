"""The MPI engine. The launcher ends the job when a rank dies, and a heartbeat does when one falls silent."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from shoal.ir import Array
from shoal.mesh.collectives.process_group import Delivery, ProcessGroup, Reduction
from shoal.mesh.transport.messages import LONGEST_NAME, Channel
from shoal.system.polling import wait_for
from shoal.terminal import say

_OPS = {"sum": MPI.SUM, "mean": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN}
_PIECE = 1 << 30
"""The most bytes in one call, since MPI before version 4 has 32-bit counts and offsets.

A message ends with its first piece that is shorter than this.
"""
_BEAT_SECONDS, _PARTING_NAP = 0.5, 0.002
_MOST_MISSED_BEATS = 40
_BEAT, _LAST_BEAT = range(2)


class MpiGroup(ProcessGroup):
    engine = "mpi"

    def __init__(self, name: str) -> None:
        # Each kind of traffic has a communicator, so that a probe for messages finds no other kind.
        self._ranks, self._beats, self._bulk = (MPI.COMM_WORLD.Dup() for _ in range(3))
        self._sending: list[MPI.Request] = []
        names = np.zeros(self._ranks.size, f"S{LONGEST_NAME}")
        self._ranks.Allgather([np.array(name.encode(), names.dtype), MPI.BYTE], [names, MPI.BYTE])
        super().__init__(self._ranks.rank, [each.decode(errors="replace") for each in names])
        self._stopping = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="shoal heartbeat", daemon=True)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._heart.start()

    def _transmit(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        for start in range(0, len(message) + 1, _PIECE):
            piece = memoryview(message)[start : start + _PIECE]
            self._sending.append(self._ranks.Isend([piece, MPI.BYTE], rank, channel))

    def _receive(self) -> Delivery:
        """MPI's own waits would spin without end."""
        return wait_for(self._arrival)

    def _arrival(self) -> Delivery | None:
        if not self._ranks.Iprobe(status=(status := MPI.Status())):
            return None
        pieces, channel = list[memoryview](), Channel(status.tag)
        while not pieces or len(pieces[-1]) == _PIECE:
            self._ranks.Probe(status.source, channel, status)
            pieces.append(self._room_for(channel, status.Get_count(MPI.BYTE)))
            self._ranks.Recv([pieces[-1], MPI.BYTE], status.source, channel)
        return status.source, channel, np.concatenate(pieces).data if pieces[1:] else pieces[0]

    def _gather_signatures(self, signatures: Array, signature: Array) -> None:
        """Every collective begins with this, so only here can a rank wait for one that has left."""
        request = self._ranks.Iallgather(signature, signatures)

        def gathered() -> Array | None:
            if request.Test():
                return signatures
            self.file_arrivals()
            for rank, collectives in self._left.items():
                if collectives < self._collectives:
                    self._abort(str(self._departure(rank)))  # a collective cannot be cancelled
            return None

        wait_for(gathered)

    def _broadcast(self, message: bytes, root: int) -> memoryview:
        self._ranks.Bcast(size := np.array([len(message)]), root)
        data = np.frombuffer(message, np.uint8) if self.rank == root else np.empty(size[0], np.uint8)
        for piece in _pieces(data):
            self._ranks.Bcast(piece, root)
        return data.data

    def _all_reduce(self, vector: Array, op: Reduction) -> Array:
        total = np.empty_like(vector)
        for piece, result in zip(_pieces(vector), _pieces(total)):
            self._ranks.Allreduce(piece, result, _OPS[op])
        if op in ("max", "min") and vector.dtype.kind == "f":
            # MPI compares with `>`, so whether a NaN survives would depend on which rank had it.
            total[self._all_reduce(np.isnan(vector).view(np.int8), "max") != 0] = np.nan
        return total

    def _deal(self, vector: Array, counts: list[int]) -> list[Array]:
        """Open MPI's Reduce_scatter copies the whole vector first. Here a rank's own piece is not copied."""
        own, is_other = counts[self.rank], np.arange(self.world) != self.rank
        starts, pieces = np.cumsum([0, *counts[:-1]]), np.empty((self.world - 1, own), vector.dtype)
        dealt = [*pieces[: self.rank], vector[starts[self.rank] :][:own], *pieces[self.rank :]]
        if max(vector.nbytes, pieces.nbytes) <= _PIECE:
            self._ranks.Alltoallv([vector, (counts * is_other, starts)], [pieces, own * is_other])
        else:
            self._all_to_all_in_pieces(np.split(vector, starts[1:]), dealt)
        return dealt

    def _all_gather(self, gathered: Array, array: Array) -> None:
        own, everyones = array.ravel().view(np.uint8), gathered.ravel().view(np.uint8)
        if everyones.nbytes <= _PIECE:
            self._ranks.Allgather(own, everyones)
        else:
            gathered[self.rank] = array
            self._all_to_all_in_pieces([own] * self.world, np.split(everyones, self.world))

    def _all_to_all_in_pieces(self, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Send each other rank its vector, and receive that rank's in place."""
        requests = []
        for rank in self._others:
            requests += [self._bulk.Irecv(piece, rank) for piece in _pieces(received[rank])]
            requests += [self._bulk.Isend(piece, rank) for piece in _pieces(sent[rank])]
        MPI.Request.Waitall(requests)

    def _shut(self) -> None:
        MPI.Request.Waitall(self._sending)
        self._stopping.set()
        if self._heart.is_alive():
            self._heart.join()
        for communicator in (self._ranks, self._beats, self._bulk):
            communicator.Free()

    def _abort(self, reason: str) -> NoReturn:
        sys.stdout.flush()
        say(f"error: {reason}")
        MPI.COMM_WORLD.Abort(1)

    def _beat(self) -> None:
        """Each rank watches the one before it. It counts beats, so suspending the whole job does no harm."""
        before, after = ((self.rank + step) % self.world for step in (-1, 1))
        nothing, status, missed, ended = [bytearray(), MPI.BYTE], MPI.Status(), 0.0, False

        def listen() -> None:
            nonlocal missed, ended
            while self._beats.Iprobe(before):
                self._beats.Recv(nothing, before, status=status)
                missed, ended = 0, status.tag == _LAST_BEAT
            if missed > _MOST_MISSED_BEATS and not ended:
                self._abort(
                    f"{self.name_of(before)} is lost: it was silent for {missed * _BEAT_SECONDS:.0f} s"
                )

        while not self._stopping.wait(_BEAT_SECONDS):
            self._beats.Isend(nothing, after, _BEAT).Free()
            missed += 1
            listen()
        farewell = self._beats.Isend(nothing, after, _LAST_BEAT)
        while not ended:
            time.sleep(_PARTING_NAP)
            missed += _PARTING_NAP / _BEAT_SECONDS
            listen()
        farewell.Wait()


def _pieces(vector: Array) -> list[Array]:
    step = _PIECE // vector.itemsize
    return [vector[start : start + step] for start in range(0, len(vector), step)]
