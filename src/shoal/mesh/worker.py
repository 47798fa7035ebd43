"""The request loop of a worker, which is any rank but the coordinator."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.ir import Graph
from shoal.mesh.collectives.all_reduce import open_all_reduce, time_all_reduce
from shoal.mesh.collectives.process_group import ProcessGroup, RankLeftError, RankLostError, describe_error
from shoal.mesh.control.graph_serialization import total_bytes, with_weights
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.control.weight_cache import WeightCache
from shoal.mesh.parallel.replica import Replica
from shoal.mesh.parallel.shard_runner import ShardRunner
from shoal.mesh.parallel.stage_runner import StageRunner
from shoal.mesh.transport import messages as m
from shoal.system import format_bytes, free_unused_memory
from shoal.system.shared_memory import SharedMemory
from shoal.terminal import LogFn, escape

_REQUESTS = (
    *(
        m.Activations,
        m.RunRequest,
        m.UnloadStage,
        m.GetNodeInfo,
        m.ListDevices,
        m.Ping,
        m.GraphOffer,
        m.PushTensors,
    ),
    *(m.CreateSharedMemory, m.MemoryHandle, m.LoadStage, m.TimeAllReduce, m.LoadJob, m.StartTraining),
)


class Worker:
    """Serves one coordinator's requests. A request that fails gets an `ErrorReply`, and serving continues.

    While it holds stages, a second thread receives and compiles the next one, so that their runs go on.
    """

    def __init__(self, group: ProcessGroup, resources: NodeResources, log: LogFn) -> None:
        self._group, self._node, self._log = group, resources, log
        self._cache = WeightCache()
        self._offer: m.GraphOffer | None = None
        self._uri_weights: m.TensorDict = {}
        """The weights of the accepted graph offer that this worker loaded from its shared folders."""
        self._received_bytes = 0
        self._stages: dict[int, StageRunner] = {}
        """The stage of each pipeline, by the pipeline's id."""
        self._titles: dict[int, str] = {}
        self._loader = ThreadPoolExecutor(1, "shoal loader")
        self._loading: Future[None] | None = None
        self._shm: SharedMemory | None = None
        self._replica: Replica | None = None

    def serve(self) -> None:
        """Handle requests until the coordinator closes the mesh."""
        try:
            with contextlib.suppress(RankLeftError):
                while True:
                    try:
                        self._handle(*self._group.recv_bytes(m.Channel.REQUEST))
                    except RankLostError as error:
                        self._log(f"The mesh continues, although {error}")
        finally:
            self._loader.shutdown(cancel_futures=True)

    def _handle(self, sender: int, message: memoryview) -> None:
        """Run a stage at once, or carry out another request after those before it."""
        request: m.WireMessage | ShoalError
        try:
            request, tensors = m.unpack(message, *_REQUESTS)
        except ShoalError as error:
            request, tensors = error, {}
        if isinstance(request, m.Activations | m.RunRequest):
            return self._run(sender, request, tensors)
        if sender != 0:
            request = ShoalError("only the coordinator makes requests")
        # Training and all-reduces receive messages of their own, and MPI takes calls from one thread.
        can_overlap = self._node.loads_in_background and self._group.engine == "zmq"
        if self._stages and can_overlap and not isinstance(request, m.StartTraining | m.TimeAllReduce):
            self._loading = self._loader.submit(self._answer, sender, request, tensors)
            return
        if self._loading:
            self._loading.result()
        self._answer(sender, request, tensors)

    def _answer(self, sender: int, request: m.WireMessage | ShoalError, tensors: m.TensorDict) -> None:
        if isinstance(request, m.UnloadStage):
            return self._unload(request.pipeline_id)
        try:
            if isinstance(request, ShoalError):
                raise request
            reply = self._execute(request, tensors)
        except Exception as error:
            reply = m.ErrorReply(describe_error(error))
            self._log(f"Refused a request: {reply.reason}")
        if isinstance(reply, Replica):
            # Every training step is a collective, so an error here must propagate and abort the whole group.
            self._replica, reply = None, reply.train()
        self._group.send_message([sender], m.Channel.REPLY, reply)

    def _execute(self, request: m.WireMessage, tensors: m.TensorDict) -> m.WireMessage | Replica:
        """Carry out one of the coordinator's requests.

        Return the reply, or the replica that must now train.
        """
        match request:
            case m.GetNodeInfo():
                if request.calibrate:
                    self._node.calibrate()
                return self._node.node_info(self._group)
            case m.ListDevices():
                return m.DeviceList(self._node.devices())
            case m.Ping():
                pass
            case m.CreateSharedMemory():
                self._shm = SharedMemory.create(request.size)
                return m.MemoryHandle(*self._shm.handle)
            case m.MemoryHandle():
                self._shm = request.attach()
            case m.TimeAllReduce() if "rows" in tensors:
                endpoint = open_all_reduce(self._group, request.tp_group, request.pipeline_id, self._shm)
                return time_all_reduce(endpoint, tensors["rows"], request.repetitions)
            case m.GraphOffer():
                return self._accept_offer(request)
            case m.PushTensors() if self._offer and not self._node.stage:
                for digest, data in tensors.items():
                    self._cache.put(digest, data)
                    self._received_bytes += data.nbytes
            case m.LoadStage() if self._offer and self._offer.purpose == "stage":
                self._load_stage(self._offer, request)
            case m.LoadJob() if self._offer and self._offer.purpose == "training":
                graph = self._deserialize(self._offer, request.gradient_graph)
                session = self._node.session_for(None)
                self._replica = Replica(self._group, session, self._node.folders, graph, request, tensors)
                start, stop = request.row_range
                self._log(f"Training on rows {start} to {stop} of {request.num_rows}")
            case m.StartTraining() if self._replica:
                return self._replica
            case _:
                raise ShoalError(f"the request {request.kind} came out of order")
        return m.Ack()

    def _accept_offer(self, offer: m.GraphOffer) -> m.OfferAccepted:
        """Check that this node can serve the offered graph, and reply with the tensors that it lacks."""
        self._offer, self._replica, node = None, None, self._node
        if node.stage and (offer.purpose, offer.fingerprint) != ("stage", node.fingerprint):
            problem = "this is another" if offer.purpose == "stage" else "does not train"
            raise ShoalError(
                f"it serves only the stage {node.stage.name!r}, and {problem}: start it without --stage"
            )
        node.session_for(offer.device)  # Opening a session checks that the requested device is available.
        node.check_capacity(offer)
        self._uri_weights = node.folders.load(offer.weight_uris)
        missing = () if node.stage else self._cache.prepare(offer.digests.values())
        self._offer, self._received_bytes = offer, 0
        return m.OfferAccepted(missing)

    def _deserialize(self, offer: m.GraphOffer, text: str) -> Graph:
        """Deserialize an offered graph, with its weights from the cache and from shared folders."""
        tensors = {name: self._cache.get(digest) for name, digest in offer.digests.items()}
        graph = shoal_file.deserialize(text, tensors)
        with_uris = with_weights(graph, self._uri_weights)
        # The deserialized graph is a reference cycle, so it would keep its weights alive until the next GC.
        graph.arrays.clear()
        return with_uris

    def _load_stage(self, offer: m.GraphOffer, request: m.LoadStage) -> None:
        if request.next_rank == self._group.rank or not 0 <= request.next_rank < self._group.world:
            raise ShoalError(f"a stage cannot pass its results to rank {request.next_rank}")
        graph = self._node.stage or self._deserialize(offer, request.graph)
        session = self._node.session_for(offer.device)
        self._stages[request.pipeline_id] = StageRunner(self._group, session, graph, request, self._shm)
        self._offer, self._shm, self._uri_weights = None, None, {}
        self._cache.release()
        size, received = format_bytes(total_bytes(graph.arrays)), format_bytes(self._received_bytes)
        title = escape(offer.title) or repr(graph.name)
        self._titles[request.pipeline_id] = title
        self._log(f"Serving {title}: {size} of weights, after receiving {received}")

    def _unload(self, pipeline_id: int) -> None:
        if self._stages.pop(pipeline_id, None):
            free_unused_memory()
            self._log(f"No longer serving {self._titles.pop(pipeline_id)}")

    def _run(self, sender: int, request: m.Activations | m.RunRequest, tensors: m.TensorDict) -> None:
        """Run a stage or shard, unless its pipeline has been unloaded.

        Any loss invalidates a shard. The notice of a loss can overtake a run that the coordinator had already
        sent, and such a run is dropped.
        """
        if not (stage := self._stages.get(request.pipeline_id)):
            return
        if isinstance(stage.program, ShardRunner) and stage.losses != sum(self._group.losses):
            return
        if isinstance(request, m.Activations):
            self._forward(stage, request, tensors)
        elif isinstance(stage.program, ShardRunner) and sender == stage.program.leader:
            stage.program.follow(request.sequence, tensors)

    def _forward(self, stage: StageRunner, request: m.Activations, tensors: m.TensorDict) -> None:
        """Run the stage, and send its outputs or its error to the next stage or to the coordinator."""
        try:
            outputs = {} if request.error else stage.process(request, tensors)
            message = m.pack(request, outputs)
        except Exception as error:
            request.error = f"{self._group.name_of(self._group.rank)}: {describe_error(error)}"
            message = m.pack(request)
        channel = m.Channel.REQUEST if stage.next_rank else m.Channel.RESULT
        self._group.send_bytes([stage.next_rank], channel, message)
