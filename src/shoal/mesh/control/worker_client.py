"""The coordinator's RPC client, which sends requests to its workers and tracks their state."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.mesh.collectives.all_reduce import MAX_ROW_BYTES, SharedMemoryAllReduce
from shoal.mesh.collectives.process_group import ProcessGroup, RankLostError
from shoal.mesh.control.graph_serialization import GraphBundle, push_batches, total_bytes
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.transport import messages as m
from shoal.plan.cost.calibration import measure_link
from shoal.plan.cost.hardware import Cluster, LinkProfile, Machine
from shoal.system.shared_memory import SharedMemory
from shoal.terminal import LogFn, escape_lines


class WorkerClient:
    """The coordinator's interface to its workers: requests and replies, weight transfer and calibration.

    `local` means that the nodes are the coordinator's child processes, apart from any browser tabs.
    """

    def __init__(self, group: ProcessGroup, resources: NodeResources, log: LogFn, *, local: bool) -> None:
        self.group, self.resources, self.log = group, resources, log
        self.workers = range(1, group.world)
        self.pipeline_id = 0
        """The id of the pipeline whose stages the workers have loaded."""
        self._unload: weakref.WeakMethod[Callable[[], None]] | None = None
        self.shared_memory: SharedMemory | None = None
        """The all-reduce staging buffer of the last tensor-parallel group that the coordinator led."""
        self.last_sent_run = self.last_received_run = 0
        """The ids of the last run sent and of the last result received. Ids span all pipelines."""
        self.training = False
        """Whether the workers are running a training job, during which they answer no requests."""
        self._local, self._unlisted = local, set(range(group.world))
        self._pending = [0] * group.world
        self._links: dict[int, LinkProfile] = {}
        for rank in self.workers:
            self.request(rank, m.GetNodeInfo())
        self.nodes = [resources.node_info(group), *(self.wait_reply(x, m.NodeInfo) for x in self.workers)]
        group.fault_tolerant = True

    @property
    def live_ranks(self) -> list[int]:
        """The ranks that have not been lost, including the coordinator."""
        return [rank for rank in range(self.group.world) if rank not in self.group.lost]

    def list_devices(self) -> None:
        """Fill in each node's full device list, unless the workers are training or the mesh is closed.

        Listing devices is slow, so it is not done when nodes join. Local child processes are not asked, since
        they have the coordinator's devices.
        """
        if self.training or self.group.closed:
            return
        ranks = self._unlisted & set(self.live_ranks)
        remote = [x for x in ranks if x and not (self._local and self.nodes[x].figures.host)]
        for rank in remote:
            self.request(rank, m.ListDevices())
        local = self.resources.devices() if ranks else ()
        for rank in ranks:
            self.nodes[rank].devices = self.wait_reply(rank, m.DeviceList).names if rank in remote else local
            self._unlisted.remove(rank)

    def cluster(self, *, measure: bool) -> Cluster:
        """Describe the live ranks to the planner, in rank order.

        With `measure`, uncalibrated devices and unmeasured links are benchmarked first. Each is measured only
        once, and never at the same time as another that could disturb it.
        """
        ranks = self.live_ranks
        if measure and len(ranks) > 1:
            self._calibrate([x for x in ranks if self.nodes[x].figures.device.calibration != "measured"])
            for rank in ranks[1:]:
                if rank not in self._links:
                    self._links[rank] = measure_link(functools.partial(self._ping, rank))
        links = {(0, index): self._links[rank] for index, rank in enumerate(ranks) if rank in self._links}
        return Cluster(self._machines(ranks), links)

    def create_tp_group(self, ranks: Sequence[int], row_bytes: int = MAX_ROW_BYTES) -> m.TensorParallelGroup:
        """Create a tensor-parallel group of these ranks.

        Ranks on one host get shared memory for their all-reduce. If any cannot map it, all use messages.
        """
        machines = self._machines(ranks)
        shared = bool(machines[0].host) and all(x.host == machines[0].host for x in machines)
        try:
            if shared:
                self._share_memory(ranks, SharedMemoryAllReduce.required_bytes(len(ranks), row_bytes))
        except RankLostError:
            raise
        except ShoalError:
            shared = False
        threads = sum(self.nodes[rank].threads for rank in ranks)
        return m.TensorParallelGroup(tuple(ranks), shared, threads > max(x.cores for x in machines))

    def replace_pipeline(self, ranks: Collection[int], unload: Callable[[], None]) -> None:
        """Start a new pipeline id, and unload the previous pipeline's stages.

        The workers in `ranks` are skipped, since they are about to load a new stage. `unload` is the bound
        method that frees the coordinator's stage when the new pipeline is itself replaced.
        """
        if previous := self._unload and self._unload():
            previous()
        self.pipeline_id, self._unload = self.pipeline_id + 1, weakref.WeakMethod(unload)
        idle = [rank for rank in self.live_ranks[1:] if rank not in ranks]
        self.group.send_message(idle, m.Channel.REQUEST, m.RunRequest(self.pipeline_id, 0))

    def request(self, rank: int, message: m.WireMessage, tensors: m.TensorDict | None = None) -> None:
        """Send a request to a worker, without waiting for its reply."""
        self.group.send_message([rank], m.Channel.REQUEST, message, tensors)
        self._pending[rank] += 1

    def wait_reply(self, rank: int, cls: type[m.MessageT]) -> m.MessageT:
        """Return a worker's reply to the latest request, or raise the error that the worker reports.

        Replies to earlier requests are discarded. They remain only if an error interrupted their caller.
        """
        while self._pending[rank]:
            _, data = self.group.recv_bytes(m.Channel.REPLY, rank)
            self._pending[rank] -= 1
        with error_context(self.group.name_of(rank)):
            reply: m.MessageT | m.ErrorReply = m.unpack(data, cls, m.ErrorReply)[0]  # type: ignore[assignment]
        if isinstance(reply, m.ErrorReply):
            raise ShoalError(f"{self.group.name_of(rank)} refuses: {escape_lines(reply.reason)}")
        return reply

    def call(self, rank: int, message: m.WireMessage, tensors: m.TensorDict | None = None) -> None:
        """Send a request that has no result to a worker, and wait for the acknowledgement."""
        self.request(rank, message, tensors)
        self.wait_reply(rank, m.Ack)

    def send_graphs(self, offers: Mapping[int, tuple[GraphBundle, m.GraphOffer]]) -> dict[int, int]:
        """Offer each rank its graph and, once all have accepted, push the tensors that each one lacks.

        Returns the number of bytes that were pushed to each rank.
        """
        for rank, (_, offer) in offers.items():
            self.request(rank, offer)
        missing = {r: x.select(self.wait_reply(r, m.OfferAccepted).missing) for r, (x, _) in offers.items()}
        sizes = {rank: total_bytes(tensors) for rank, tensors in missing.items()}
        with progress.task("Sending weights", sum(sizes.values()), "B") as advance:
            for rank, tensors in missing.items():
                for batch in push_batches(tensors):
                    self.call(rank, m.PushTensors(), batch)
                    advance(total_bytes(batch))
        return sizes

    def _machines(self, ranks: Sequence[int]) -> tuple[Machine, ...]:
        """Return the ranks' hardware profiles, with each host's core count covering all its ranks.

        A launcher may pin each rank to separate cores, and then a rank reports only its own.
        """
        nodes, cores = [self.nodes[rank] for rank in ranks], defaultdict[str, set[int]](set)
        for node in nodes:
            if node.figures.host:
                cores[node.figures.host].update(node.affinity)
        profiles = (node.figures for node in nodes)
        return tuple(dataclasses.replace(x, cores=max(x.cores, len(cores[x.host]))) for x in profiles)

    def _calibrate(self, ranks: list[int]) -> None:
        """Calibrate these ranks' devices: different hosts in parallel, and one host's ranks one by one."""
        while ranks:
            wave = list({self.nodes[rank].figures.host or rank: rank for rank in reversed(ranks)}.values())
            for rank in filter(None, wave):
                self.request(rank, m.GetNodeInfo(calibrate=True))
            if 0 in wave:
                self.resources.calibrate()
                self.nodes[0].figures = self.resources.profile(self.nodes[0].name)
            for rank in filter(None, wave):
                self.nodes[rank].figures = self.wait_reply(rank, m.NodeInfo).figures
            ranks = [rank for rank in ranks if rank not in wave]

    def _ping(self, rank: int, size: int) -> None:
        self.call(rank, m.Ping(), {"padding": np.zeros(size, np.uint8)})

    def _share_memory(self, ranks: Sequence[int], size: int) -> None:
        """Have the first of `ranks` allocate shared memory, and the others map it."""
        if ranks[0] == 0:
            self.shared_memory = SharedMemory.create(size)
            handle = m.MemoryHandle(*self.shared_memory.handle)
        else:
            self.request(ranks[0], m.CreateSharedMemory(size))
            handle = self.wait_reply(ranks[0], m.MemoryHandle)
        for rank in ranks[1:]:
            self.call(rank, handle)
