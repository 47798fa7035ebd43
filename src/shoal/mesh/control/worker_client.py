"""The coordinator's side of the conversation with its workers."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.mesh.collectives.all_reduce import LONGEST_ROW_BYTES, SharedMemoryAllReduce
from shoal.mesh.collectives.process_group import Lost, ProcessGroup
from shoal.mesh.control.graph_bundle import GraphBundle
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.transport import messages as m
from shoal.plan.cost.calibration import measure_link
from shoal.plan.cost.hardware import Cluster, LinkProfile, Machine
from shoal.system.shared_memory import SharedMemory
from shoal.terminal import Say, plain_lines


class WorkerClient:
    def __init__(self, group: ProcessGroup, equipment: NodeResources, say: Say, *, local: bool) -> None:
        """With `local`, the nodes are the coordinator's own children, or else tabs, which name no host."""
        self.group, self.equipment, self.say = group, equipment, say
        self.workers = range(1, group.world)
        self.pushed = [0] * group.world
        """The bytes of weights that each rank has been sent."""
        self.ring = 0
        """The number of the pipeline whose stages the workers hold."""
        self._unload: weakref.WeakMethod[Callable[[], None]] | None = None
        self.memory: SharedMemory | None = None
        """The staging of the last team that the coordinator was in."""
        self.tickets = self.collected = 0
        """The last run that was sent round any ring, and the last that came back."""
        self.training = False
        """Whether the workers are in the middle of a job, and so answer no requests."""
        self._local, self._unlisted = local, set(range(group.world))
        self._unanswered = [0] * group.world
        self._links: dict[int, LinkProfile] = {}
        for rank in self.workers:
            self.ask(rank, m.Describe())
        own = equipment.capabilities(group)
        self.nodes = [own, *(self.answer(rank, m.Capabilities) for rank in self.workers)]
        group.outlives_losses = True

    @property
    def present(self) -> list[int]:
        """The ranks that are not lost."""
        return [rank for rank in range(self.group.world) if rank not in self.group.lost]

    def list_devices(self) -> None:
        """Complete each node's devices, if the nodes can be asked. It is slow, so joining leaves it out."""
        if self.training or self.group.closed:
            return
        ranks = self._unlisted & set(self.present)
        asked = [x for x in ranks if x and not (self._local and self.nodes[x].figures.host)]
        for rank in asked:
            self.ask(rank, m.ListDevices())
        own = self.equipment.devices() if ranks else ()
        for rank in ranks:
            self.nodes[rank].devices = self.answer(rank, m.Devices).names if rank in asked else own
            self._unlisted.remove(rank)

    def cluster(self, *, measure: bool) -> Cluster:
        """The ranks that are present, in order. Devices and links are measured once, and one at a time."""
        ranks = self.present
        if measure and len(ranks) > 1:
            self._calibrate([x for x in ranks if self.nodes[x].figures.device.calibration != "measured"])
            for rank in (rank for rank in ranks[1:] if rank not in self._links):
                self._links[rank] = measure_link(functools.partial(self._echo, rank))
        links = {(0, place): self._links[rank] for place, rank in enumerate(ranks) if rank in self._links}
        return Cluster(self._machines(ranks), links)

    def form_team(self, ranks: Sequence[int], row_bytes: int = LONGEST_ROW_BYTES) -> m.Team:
        """Ranks on one host are given memory to share, unless the system refuses one of them."""
        machines = self._machines(ranks)
        shared = bool(machines[0].host) and all(x.host == machines[0].host for x in machines)
        try:
            if shared:
                self._share_memory(ranks, SharedMemoryAllReduce.memory_for(len(ranks), row_bytes))
        except Lost:
            raise
        except ShoalError:
            shared = False
        threads = sum(self.nodes[rank].threads for rank in ranks)
        return m.Team(tuple(ranks), shared, crowded=threads > max(x.cores for x in machines))

    def replace_pipeline(self, ranks: Collection[int], unload: Callable[[], None]) -> None:
        """Free the last pipeline's stages, here and on the workers that are not about to load another.

        `unload` is the method by which the new pipeline frees the coordinator's stage in its turn.
        """
        if earlier := self._unload and self._unload():
            earlier()
        self.ring, self._unload = self.ring + 1, weakref.WeakMethod(unload)
        idle = [rank for rank in self.present[1:] if rank not in ranks]
        self.group.post_to_all(idle, m.Channel.REQUEST, m.Cue(self.ring, 0))

    def ask(self, rank: int, request: object, tensors: m.Tensors | None = None) -> None:
        self.group.post(rank, m.Channel.REQUEST, request, tensors)
        self._unanswered[rank] += 1

    def answer(self, rank: int, kind: type[m.Record]) -> m.Record:
        """To the last request. Earlier ones are unanswered only if an error cut their exchange short."""
        while self._unanswered[rank]:
            message = self.group.next_message(m.Channel.REPLY, rank)[1]
            self._unanswered[rank] -= 1
        with error_context(self.group.name_of(rank)):
            reply: m.Record | m.Refusal = m.unpack(message, kind, m.Refusal)[0]  # type: ignore[assignment]
        if isinstance(reply, m.Refusal):
            raise ShoalError(f"{self.group.name_of(rank)} refuses: {plain_lines(reply.reason)}")
        return reply

    def deliver(self, offers: Mapping[int, tuple[GraphBundle, m.Offer]]) -> None:
        """Once every rank has accepted its offer, push each the tensors that it lacks."""
        for rank, (_, offer) in offers.items():
            self.ask(rank, offer)
        missing = {rank: self.answer(rank, m.Acceptance).missing for rank in offers}
        total = sum(parcel.size_of(missing[rank]) for rank, (parcel, _) in offers.items())
        with progress.task("Sending weights", total, "B") as advance:
            for rank, (parcel, _) in offers.items():
                for lot in parcel.pushes(missing[rank]):
                    self.ask(rank, m.Push(), lot)
                    self.answer(rank, m.Done)
                    self.pushed[rank] += (size := sum(array.nbytes for array in lot.values()))
                    advance(size)

    def _machines(self, ranks: Sequence[int]) -> tuple[Machine, ...]:
        """A launcher may bind each rank to cores of its own, and their host then has all of those."""
        nodes, cores = [self.nodes[rank] for rank in ranks], defaultdict[str, set[int]](set)
        for node in (node for node in nodes if node.figures.host):
            cores[node.figures.host].update(node.affinity)
        figures = (node.figures for node in nodes)
        return tuple(dataclasses.replace(x, cores=max(x.cores, len(cores[x.host]))) for x in figures)

    def _calibrate(self, ranks: list[int]) -> None:
        """Hosts measure side by side, and the ranks of one host in turn."""
        while ranks:
            now = list({self.nodes[rank].figures.host or rank: rank for rank in reversed(ranks)}.values())
            for rank in filter(None, now):
                self.ask(rank, m.Describe(measure=True))
            if 0 in now:
                self.equipment.calibrate()
                self.nodes[0].figures = self.equipment.figures(self.nodes[0].name)
            for rank in filter(None, now):
                self.nodes[rank].figures = self.answer(rank, m.Capabilities).figures
            ranks = [rank for rank in ranks if rank not in now]

    def _echo(self, rank: int, size: int) -> None:
        self.ask(rank, m.Echo(), {"ballast": np.zeros(size, np.uint8)})
        self.answer(rank, m.Done)

    def _share_memory(self, ranks: Sequence[int], size: int) -> None:
        if ranks[0] == 0:
            self.memory = SharedMemory.create(size)
            handle = m.Handle(*self.memory.handle)
        else:
            self.ask(ranks[0], m.ShareMemory(size))
            handle = self.answer(ranks[0], m.Handle)
        for rank in ranks[1:]:
            self.ask(rank, handle)
            self.answer(rank, m.Done)
