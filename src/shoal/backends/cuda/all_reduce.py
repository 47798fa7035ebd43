"""The persistent join between the cards of one process: peer copies, reusable events and a sum on each.

The host only queues work. Turns alternate between two stagings: a card pushes a turn's row after it has
waited for the others' rows of the turn before, which they pushed after their sums of the turn before that.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import cupy

from shoal.backends.cuda.driver import CudaDriver, runtime
from shoal.backends.gpu import CAPABILITIES
from shoal.backends.gpu.driver import DeviceBuffer
from shoal.backends.gpu.executable import GpuExecutable
from shoal.compiler.pipeline import make_launch_plan
from shoal.ir import DType, Graph

_ALREADY_ENABLED = 704


def executable_on(card: CudaDriver, graph: Graph) -> GpuExecutable:
    executable = GpuExecutable(make_launch_plan(graph, CAPABILITIES), card)
    for name, array in graph.arrays.items():
        executable.write(name, array)
    return executable


class _Seat:
    """All that one rank holds."""

    def __init__(self, card: CudaDriver, summing: Graph, world: int, row_bytes: int) -> None:
        self.card, self.sum = card, executable_on(card, summing)
        self.stagings = [card.allocate(world * row_bytes, "the staging of a join") for _ in range(2)]
        with card.active():
            self.pushed = cupy.cuda.Event(disable_timing=True)


class PeerCopyAllReduce:
    """Sums rows of `width` float32 numbers, in the order of the cards. Two may be streams of the same one."""

    def __init__(self, cards: Sequence[CudaDriver], width: int) -> None:
        summing = Graph("join")
        with summing.building("join"):
            rows = summing.input("rows", (len(cards), width))
            summing.set_outputs(functools.reduce(operator.add, (rows[rank] for rank in range(len(cards)))))
        self.row_bytes, self._turn = width * DType.float32.itemsize, 0
        self._seats = [_Seat(card, summing, len(cards), self.row_bytes) for card in cards]
        for card in cards:
            _reach_directly(card, {other.index for other in cards} - {card.index})
        self.wait()  # no card may push before the others have cleared their stagings

    def __call__(self, sources: Sequence[DeviceBuffer], targets: Sequence[DeviceBuffer]) -> None:
        """Queue the join of each card's source into its target, in order with the card's other work."""
        self._turn = turn = 1 - self._turn
        for rank, (seat, source) in enumerate(zip(self._seats, sources, strict=True)):
            card, place = seat.card, rank * self.row_bytes
            with card.active():
                for other in self._seats:
                    destination = other.stagings[turn].handle.ptr + place, other.card.index
                    origin = source.handle.ptr, card.index
                    runtime.memcpyPeerAsync(*destination, *origin, self.row_bytes, card.stream.ptr)
                card.stream.record(seat.pushed)
        for seat, target in zip(self._seats, targets, strict=True):
            with seat.card.active():
                for other in self._seats:
                    if other is not seat:
                        seat.card.stream.wait_event(other.pushed)
            seat.sum.start([seat.stagings[turn]], [target], {})

    def wait(self) -> None:
        """Until all that is queued has run. Call it before the join or its operands are freed."""
        for seat in self._seats:
            with seat.card.active():
                seat.card.stream.synchronize()


def _reach_directly(card: CudaDriver, peers: set[int]) -> None:
    """Without this the driver copies through the host, as it must where no bus joins the cards."""
    with card.active():
        for peer in (peer for peer in peers if runtime.deviceCanAccessPeer(card.index, peer)):
            try:
                runtime.deviceEnablePeerAccess(peer)
            except runtime.CUDARuntimeError as error:
                if error.status != _ALREADY_ENABLED:
                    raise
