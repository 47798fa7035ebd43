"""The coordinator's RPC client, which sends requests to its workers and tracks their state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections import Counter, defaultdict, deque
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


class RankRefusedError(ShoalError):
    """Raised when a worker rejects a request, or fails to carry it out."""

    def __init__(self, rank: int, name: str, reason: str) -> None:
        super().__init__(f"{name} refuses: {reason}")
        self.rank, self.reason = rank, reason


class WorkerClient:
    """The coordinator's interface to its workers: requests and replies, weight transfer and calibration.

    `local` means that the nodes are the coordinator's child processes, apart from any browser tabs.
    """

    def __init__(self, group: ProcessGroup, resources: NodeResources, log: LogFn, *, local: bool) -> None:
        self.group, self.resources, self.log = group, resources, log
        self.pipeline_id = 0
        """The id of the latest pipeline."""
        self.model_name = ""
        """What nodes call the model when they tell their owners what they hold."""
        self.device_lock = threading.Lock()
        """This is held while the coordinator runs a stage, so that pipelines take turns on its threads."""
        self.results: dict[int, deque[tuple[m.Activations, m.TensorDict]]] = {}
        """For each loaded pipeline, by its id, the results that have arrived and not been taken."""
        self.on_weights_sent: Callable[[int, float], object] = lambda rank, fraction: None
        """This is called as a rank's weights are sent. It may raise to give the load up."""
        self._unload: weakref.WeakMethod[Callable[[], None]] | None = None
        self.shared_memory: SharedMemory | None = None
        """The all-reduce staging buffer of the last tensor-parallel group that the coordinator led."""
        self.measuring: Collection[int] = ()
        """The ranks whose devices or links are being measured."""
        self.is_closing = False
        """Setting this makes any thread that deals with a worker give up."""
        self.training = False
        """Whether the workers are running a training job, during which they answer no requests."""
        self._local, self._unlisted = local, set(range(group.world))
        self._pending, self._losses = Counter[int](), dict(enumerate(group.losses))
        """For each rank, its replies to come, and how often it had been lost when its node was greeted."""
        self.links: dict[int, LinkProfile] = {}
        for rank in self.workers:
            self.request(rank, m.GetNodeInfo())
        self.nodes = {0: resources.node_info(group)} | {
            x: self.wait_reply(x, m.NodeInfo) for x in self.workers
        }
        group.fault_tolerant = True

    @property
    def workers(self) -> range:
        return range(1, self.group.world)

    @property
    def live_ranks(self) -> list[int]:
        """The ranks whose nodes have been greeted and not lost since, including the coordinator."""
        return [rank for rank in sorted(self.nodes) if self._losses.get(rank) == self.group.losses[rank]]

    @property
    def new_ranks(self) -> list[int]:
        """The ranks of the nodes that have joined the running mesh, and have yet to be greeted."""
        live = self.live_ranks
        return [rank for rank in self.workers if rank not in self.group.lost and rank not in live]

    def greet(self, rank: int) -> None:
        """Ask one of the `new_ranks` to describe itself, which makes it live."""
        self.nodes = {other: node for other, node in self.nodes.items() if other != rank}
        self._pending[rank], self._losses[rank] = 0, self.group.losses[rank]
        self.links.pop(rank, None)
        self.request(rank, m.GetNodeInfo())
        self.nodes = self.nodes | {rank: self.wait_reply(rank, m.NodeInfo)}
        self._unlisted.add(rank)

    def require_present(self, rank: int, losses: int) -> None:
        """Raise an error if a rank has left, or has been lost more often than this."""
        self.group.require_connected(rank)
        if rank and self.is_closing:
            raise RankLostError("the mesh is closing")
        if self.group.losses[rank] != losses:
            raise RankLostError(f"{self.group.name_of(rank)} was lost")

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

    def cluster(self, ranks: Sequence[int], *, measure: bool) -> Cluster:
        """Describe some live ranks to the planner, in order. The first must be the coordinator.

        With `measure`, uncalibrated devices and unmeasured links are benchmarked first. Each is measured only
        once, and never at the same time as another that could disturb it.
        """
        if measure and len(ranks) > 1:
            self.measuring = [rank for rank in ranks[1:] if rank not in self.links]
            try:
                self.calibrate(ranks)
                for rank in self.measuring:
                    self.links[rank] = measure_link(functools.partial(self._ping, rank))
            finally:
                self.measuring = ()
        links = {(0, index): self.links[rank] for index, rank in enumerate(ranks) if rank in self.links}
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

    def replace_pipeline(self, unload: Callable[[], None]) -> None:
        """Free the stages of all pipelines.

        `unload` is the bound method that frees the coordinator's stage when the next pipeline is replaced.
        """
        if previous := self._unload and self._unload():
            previous()
        self._unload = weakref.WeakMethod(unload)
        for pipeline_id in list(self.results):
            self.unload_pipeline(pipeline_id)

    def unload_pipeline(self, pipeline_id: int) -> None:
        """Free a pipeline's stages on the workers, and wake any thread that waits for its results."""
        if self.results.pop(pipeline_id, None) is not None:
            with contextlib.suppress(ShoalError):  # a mesh that has closed holds no stages
                self.group.send_message(self.workers, m.Channel.REQUEST, m.UnloadStage(pipeline_id))
            self.group.wake_waiters()

    def sort_results(self) -> None:
        """Within the group's `wait_until`, hand each result that has arrived to its pipeline."""
        while taken := self.group.take_message(m.Channel.RESULT):
            with error_context(self.group.name_of(taken[0])):
                result = m.unpack(taken[1], m.Activations)
            if (queue := self.results.get(result[0].pipeline_id)) is not None:
                queue.append(result)

    def request(self, rank: int, message: m.WireMessage, tensors: m.TensorDict | None = None) -> None:
        """Send a request to a worker, without waiting for its reply."""
        self.require_present(rank, self._losses.get(rank, -1))
        self.group.send_message([rank], m.Channel.REQUEST, message, tensors)
        self._pending[rank] += 1

    def wait_reply(self, rank: int, cls: type[m.MessageT]) -> m.MessageT:
        """Return a worker's reply to the latest request, or raise the error that the worker reports.

        Replies to earlier requests are discarded. They remain only if an error interrupted their caller.
        """

        def find() -> tuple[int, memoryview] | None:
            if not (taken := self.group.take_message(m.Channel.REPLY, rank)):
                self.require_present(rank, self._losses[rank])
            return taken

        while self._pending[rank]:
            _, data = self.group.wait_until(find)
            self._pending[rank] -= 1
        with error_context(self.group.name_of(rank)):
            reply: m.MessageT | m.ErrorReply = m.unpack(data, cls, m.ErrorReply)[0]  # type: ignore[assignment]
        if isinstance(reply, m.ErrorReply):
            raise RankRefusedError(rank, self.group.name_of(rank), escape_lines(reply.reason))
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
                sent = 0
                for batch in push_batches(tensors):
                    self.call(rank, m.PushTensors(), batch)
                    advance(size := total_bytes(batch))
                    self.on_weights_sent(rank, (sent := sent + size) / max(sizes[rank], 1))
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

    def calibrate(self, ranks: Sequence[int]) -> None:
        """Calibrate the ranks that need it: hosts side by side, and one host's ranks one by one."""
        ranks = [rank for rank in ranks if self.nodes[rank].figures.device.calibration != "measured"]
        if not ranks:
            return
        with progress.task("Calibrating", len(ranks), "nodes") as advance:
            while ranks:
                wave = list({self.nodes[x].figures.host or x: x for x in reversed(ranks)}.values())
                for rank in filter(None, wave):
                    self.request(rank, m.GetNodeInfo(calibrate=True))
                if 0 in wave:
                    self.resources.calibrate()
                    self.nodes[0].figures = self.resources.profile(self.nodes[0].name)
                for rank in wave:
                    if rank:
                        self.nodes[rank].figures = self.wait_reply(rank, m.NodeInfo).figures
                    advance(1)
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
