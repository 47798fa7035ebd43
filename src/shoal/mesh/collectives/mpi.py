"""The MPI engine of `ProcessGroup`.

The MPI launcher ends the job when a rank dies. A heartbeat thread aborts it when a rank hangs.
"""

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
from shoal.mesh.transport.messages import MAX_NAME_LENGTH, Channel
from shoal.system.backoff import wait_for
from shoal.terminal import log

_OPS = {"sum": MPI.SUM, "mean": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN}
_MAX_CALL_BYTES = 1 << 30
"""The most bytes that one MPI call may move, since MPI before version 4 has 32-bit counts and offsets.

Longer messages are sent in chunks of this size, and a shorter chunk marks the end of a message.
"""
_HEARTBEAT_SECONDS, _SHUTDOWN_POLL_SECONDS = 0.5, 0.002
_MAX_MISSED_HEARTBEATS = 40
_HEARTBEAT_TAG, _SHUTDOWN_TAG = range(2)


class MpiGroup(ProcessGroup):
    """A process group of all the ranks in MPI_COMM_WORLD."""

    engine = "mpi"

    def __init__(self, name: str) -> None:
        # Heartbeats and bulk transfers have their own communicators, so that probing for messages skips them.
        self._comm, self._heartbeat_comm, self._bulk_comm = (MPI.COMM_WORLD.Dup() for _ in range(3))
        self._pending_sends: list[MPI.Request] = []
        names = np.zeros(self._comm.size, f"S{MAX_NAME_LENGTH}")
        self._comm.Allgather([np.array(name.encode(), names.dtype), MPI.BYTE], [names, MPI.BYTE])
        super().__init__(self._comm.rank, [each.decode(errors="replace") for each in names])
        self._stopping = threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._heartbeat_loop, name="shoal heartbeat", daemon=True
        )
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._heartbeat_thread.start()

    def _transmit(self, rank: int, channel: Channel, message: bytes | memoryview) -> None:
        self._pending_sends = [request for request in self._pending_sends if not request.Test()]
        for start in range(0, len(message) + 1, _MAX_CALL_BYTES):
            chunk = memoryview(message)[start : start + _MAX_CALL_BYTES]
            self._pending_sends.append(self._comm.Isend([chunk, MPI.BYTE], rank, channel))

    def _await_message(self, *, block: bool) -> bool:
        """Poll for the next message with back-off, since a blocking MPI receive would keep a core busy."""
        if delivery := wait_for(self._try_receive) if block else self._try_receive():
            self._accept(delivery)
        return delivery is not None

    def _try_receive(self) -> Delivery | None:
        if not self._comm.Iprobe(status=(status := MPI.Status())):
            return None
        chunks, channel = list[memoryview](), Channel(status.tag)
        while not chunks or len(chunks[-1]) == _MAX_CALL_BYTES:
            self._comm.Probe(status.source, channel, status)
            chunks.append(self._receive_buffer(channel, status.Get_count(MPI.BYTE)))
            self._comm.Recv([chunks[-1], MPI.BYTE], status.source, channel)
        return status.source, channel, np.concatenate(chunks).data if chunks[1:] else chunks[0]

    def _gather_signatures(self, signatures: Array, signature: Array) -> None:
        """All-gather the call hashes without blocking, and abort if a rank has left before this collective.

        Every collective begins with this step, so it is the only one that can wait for a rank that has left.
        """
        request = self._comm.Iallgather(signature, signatures)

        def gathered() -> Array | None:
            if request.Test():
                return signatures
            self.poll_messages()
            for rank, collectives in self._left.items():
                if collectives < self._collectives:
                    self._abort(str(self._left_error(rank)))  # MPI cannot cancel a pending collective
            return None

        wait_for(gathered)

    def _broadcast(self, message: bytes, root: int) -> memoryview:
        self._comm.Bcast(size := np.array([len(message)]), root)
        data = np.frombuffer(message, np.uint8) if self.rank == root else np.empty(size[0], np.uint8)
        for chunk in _chunks(data):
            self._comm.Bcast(chunk, root)
        return data.data

    def _all_reduce(self, vector: Array, op: Reduction) -> Array:
        total = np.empty_like(vector)
        for chunk, result in zip(_chunks(vector), _chunks(total)):
            self._comm.Allreduce(chunk, result, _OPS[op])
        if op in ("max", "min") and vector.dtype.kind == "f":
            # MPI's max and min keep or drop a NaN depending on its rank, so NaNs are propagated separately.
            total[self._all_reduce(np.isnan(vector).view(np.int8), "max") != 0] = np.nan
        return total

    def _all_to_all(self, vector: Array, counts: list[int]) -> list[Array]:
        """Exchange chunks with Alltoallv, leaving this rank's own chunk uncopied.

        Reduce-scatter is built on this, because Open MPI's Reduce_scatter copies the whole vector first.
        """
        count, is_peer = counts[self.rank], np.arange(self.world) != self.rank
        starts, chunks = np.cumsum([0, *counts[:-1]]), np.empty((self.world - 1, count), vector.dtype)
        parts = [*chunks[: self.rank], vector[starts[self.rank] :][:count], *chunks[self.rank :]]
        if max(vector.nbytes, chunks.nbytes) <= _MAX_CALL_BYTES:
            self._comm.Alltoallv([vector, (counts * is_peer, starts)], [chunks, count * is_peer])
        else:
            self._chunked_all_to_all(np.split(vector, starts[1:]), parts)
        return parts

    def _all_gather(self, gathered: Array, array: Array) -> None:
        local, result = array.ravel().view(np.uint8), gathered.ravel().view(np.uint8)
        if result.nbytes <= _MAX_CALL_BYTES:
            self._comm.Allgather(local, result)
        else:
            gathered[self.rank] = array
            self._chunked_all_to_all([local] * self.world, np.split(result, self.world))

    def _chunked_all_to_all(self, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Send `sent[r]` to each peer r and receive `received[r]`, in chunks within MPI's 32-bit limit."""
        requests = []
        for rank in self._peers:
            requests += [self._bulk_comm.Irecv(chunk, rank) for chunk in _chunks(received[rank])]
            requests += [self._bulk_comm.Isend(chunk, rank) for chunk in _chunks(sent[rank])]
        MPI.Request.Waitall(requests)

    def _shutdown(self) -> None:
        MPI.Request.Waitall(self._pending_sends)
        self._stopping.set()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()
        for comm in (self._comm, self._heartbeat_comm, self._bulk_comm):
            comm.Free()

    def _abort(self, reason: str) -> NoReturn:
        sys.stdout.flush()
        log(f"error: {reason}")
        MPI.COMM_WORLD.Abort(1)

    def _heartbeat_loop(self) -> None:
        """Send heartbeats to the next rank in a ring, and abort the job if the previous rank's stop.

        The timeout counts missed heartbeats rather than wall-clock time, so suspending the whole job is safe.
        """
        left, right = ((self.rank + step) % self.world for step in (-1, 1))
        empty, status, missed, left_done = [bytearray(), MPI.BYTE], MPI.Status(), 0.0, False

        def check_left() -> None:
            nonlocal missed, left_done
            while self._heartbeat_comm.Iprobe(left):
                self._heartbeat_comm.Recv(empty, left, status=status)
                missed, left_done = 0, status.tag == _SHUTDOWN_TAG
            if missed > _MAX_MISSED_HEARTBEATS and not left_done:
                seconds = missed * _HEARTBEAT_SECONDS
                self._abort(f"{self.name_of(left)} is lost: it was silent for {seconds:.0f} s")

        while not self._stopping.wait(_HEARTBEAT_SECONDS):
            self._heartbeat_comm.Isend(empty, right, _HEARTBEAT_TAG).Free()
            missed += 1
            check_left()
        request = self._heartbeat_comm.Isend(empty, right, _SHUTDOWN_TAG)
        while not left_done:
            time.sleep(_SHUTDOWN_POLL_SECONDS)
            missed += _SHUTDOWN_POLL_SECONDS / _HEARTBEAT_SECONDS
            check_left()
        request.Wait()


def _chunks(vector: Array) -> list[Array]:
    step = _MAX_CALL_BYTES // vector.itemsize
    return [vector[start : start + step] for start in range(0, len(vector), step)]
