"""What every rank but the coordinator does: answer its requests, until it leaves."""

from __future__ import annotations

import contextlib

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.ir import Graph
from shoal.mesh.collectives.all_reduce import open_join, time_joins
from shoal.mesh.collectives.process_group import Departure, Lost, ProcessGroup, explanation
from shoal.mesh.control.graph_bundle import with_weights
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.control.weight_cache import WeightCache
from shoal.mesh.parallel.replica import Replica
from shoal.mesh.parallel.shard_runner import ShardRunner
from shoal.mesh.parallel.stage_runner import StageRunner, load_hop
from shoal.mesh.transport import messages as m
from shoal.system import format_bytes
from shoal.system.shared_memory import SharedMemory
from shoal.terminal import Say

_REQUESTS = (
    *(m.Activations, m.Cue, m.Describe, m.ListDevices, m.Echo, m.Offer, m.Push),
    *(m.ShareMemory, m.Handle, m.LoadStage, m.TimeJoin, m.LoadJob, m.Train),
)


class Worker:
    """Serves one coordinator. A request that fails is refused with the reason, and the worker goes on."""

    def __init__(self, group: ProcessGroup, equipment: NodeResources, say: Say) -> None:
        self._group, self._equipment, self._say = group, equipment, say
        self._store = WeightCache()
        self._offer: m.Offer | None = None
        self._found: m.Tensors = {}
        self._received = 0
        self._hop: StageRunner | None = None
        self._memory: SharedMemory | None = None
        self._replica: Replica | None = None

    def serve(self) -> None:
        with contextlib.suppress(Departure):
            while True:
                try:
                    self._handle(*self._group.next_message(m.Channel.REQUEST))
                except Lost as loss:
                    self._say(f"The mesh goes on, though {loss}")

    def _handle(self, sender: int, message: bytes | memoryview) -> None:
        try:
            request, tensors = m.unpack(message, *_REQUESTS)
            if isinstance(request, m.Activations | m.Cue):
                self._run(sender, request, tensors)
                return
            if sender != 0:
                raise ShoalError("only the coordinator makes requests")
            training = self._replica if isinstance(request, m.Train) else None
            reply = None if training else self._answer(request, tensors)
        except Exception as error:
            training, reply = None, m.Refusal(explanation(error))
            self._say(f"Refused a request: {explanation(error)}")
        if training:
            # The other ranks wait on this one at every step, so an error here must end the whole group.
            self._replica, reply = None, training.train()
        self._group.post(sender, m.Channel.REPLY, reply)

    def _answer(self, request: object, tensors: m.Tensors) -> object:
        match request:
            case m.Describe():
                if request.measure:
                    self._equipment.calibrate()
                return self._equipment.capabilities(self._group)
            case m.ListDevices():
                return m.Devices(self._equipment.devices())
            case m.Echo():
                pass
            case m.ShareMemory():
                self._memory = SharedMemory.create(request.size)
                return m.Handle(*self._memory.handle)
            case m.Handle():
                self._memory = SharedMemory.attach(request.process, request.descriptor, request.secret)
            case m.TimeJoin() if "rows" in tensors:
                join = open_join(self._group, request.team, request.ring, self._memory)
                return time_joins(join, tensors["rows"], request.repetitions)
            case m.Offer():
                return self._consider(request)
            case m.Push() if self._offer and not self._equipment.stage:
                for digest, data in tensors.items():
                    self._store.put(digest, data)
                    self._received += data.nbytes
            case m.LoadStage() if self._offer and self._offer.purpose == "stage":
                self._load_stage(self._offer, request)
            case m.LoadJob() if self._offer and self._offer.purpose == "training":
                graph, equipment = self._graph(self._offer, request.gradient), self._equipment
                self._replica = Replica(
                    self._group, equipment.session_on(None), equipment.shares, graph, request, tensors
                )
                self._say(f"Training on rows {request.share[0]} to {request.share[1]} of {request.rows}")
            case _:
                raise ShoalError(f"{type(request).__name__} came out of turn")
        return m.Done()

    def _consider(self, offer: m.Offer) -> m.Acceptance:
        self._offer, self._replica, equipment = None, None, self._equipment
        if equipment.stage and (offer.purpose, offer.fingerprint) != ("stage", equipment.fingerprint):
            problem = "this is another" if offer.purpose == "stage" else "does not train"
            raise ShoalError(
                f"it serves only the stage {equipment.stage.name!r}, and {problem}: start it without --stage"
            )
        equipment.session_on(offer.device)
        equipment.vet(offer)
        self._found = {name: equipment.shares.resolve(uri) for name, uri in offer.weights.items()}
        missing = () if equipment.stage else self._store.prepare(offer.contents.values())
        self._offer, self._received = offer, 0
        return m.Acceptance(missing)

    def _graph(self, offer: m.Offer, text: str) -> Graph:
        tensors = {name: self._store.get(content) for name, content in offer.contents.items()}
        graph = shoal_file.deserialize(text, tensors)
        bound = with_weights(graph, self._found)
        graph.arrays.clear()  # its values refer to it, so it lasts until the cycle collector runs
        return bound

    def _load_stage(self, offer: m.Offer, request: m.LoadStage) -> None:
        if request.successor == self._group.rank or not 0 <= request.successor < self._group.world:
            raise ShoalError(f"a stage cannot pass its results to rank {request.successor}")
        self._hop = None
        graph = self._equipment.stage or self._graph(offer, request.graph)
        self._hop = load_hop(
            self._group, self._equipment.session_on(offer.device), graph, request, self._memory
        )
        held = format_bytes(sum(array.nbytes for array in graph.arrays.values()))
        self._say(
            f"Serving {graph.name!r}: {held} of weights, after receiving {format_bytes(self._received)}"
        )

    def _run(self, sender: int, note: m.Activations | m.Cue, tensors: m.Tensors) -> None:
        """A loss ends a ring, though word of it may overtake a run that the coordinator had begun."""
        if self._hop and self._hop.ring < note.ring:  # a later pipeline has no stage for this rank
            self._hop, self._memory, self._found, self._store = None, None, {}, WeightCache()
        if not (hop := self._hop) or (hop.ring, hop.losses) != (note.ring, len(self._group.lost)):
            return
        if isinstance(note, m.Activations):
            self._pass_on(hop, note, tensors)
        elif isinstance(hop.program, ShardRunner) and sender == hop.program.leader:
            hop.program.follow(note, tensors)

    def _pass_on(self, hop: StageRunner, note: m.Activations, tensors: m.Tensors) -> None:
        try:
            message = m.pack(note, {} if note.failure else hop.run(tensors))
        except Exception as error:
            note.failure = f"{self._group.name_of(self._group.rank)}: {explanation(error)}"
            message = m.pack(note)
        channel = m.Channel.REQUEST if hop.successor else m.Channel.RESULT
        self._group.post_bytes([hop.successor], channel, message)
