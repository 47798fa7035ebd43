"""Pipelines: a stage on each rank, and activations that stream round the ring and back to the coordinator."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.ir import Array, Graph, TensorType
from shoal.ir.sizes import evaluate
from shoal.mesh.collectives.process_group import Lost
from shoal.mesh.control.graph_bundle import GraphBundle, require_weights, with_weights
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel.stage_runner import StageRunner, load_hop
from shoal.mesh.transport import messages as m
from shoal.plan.partition.tensor_parallel import shards
from shoal.plan.placement import Plan, RankGroup
from shoal.runtime.inputs import check_inputs, unknown_name
from shoal.terminal import plain_lines
from shoal.train.validation import checked_int

Divide: TypeAlias = Callable[[Graph, Sequence[float]], Sequence[Graph]]


@dataclass(frozen=True)
class Stage:
    """A graph's inputs are the pipeline's, or the latest outputs of the same names from earlier stages."""

    graph: Graph
    weights: Mapping[str, str] = field(default_factory=dict)
    """For some params, a URI that the node resolves. The values of the others are pushed to it."""
    device: str | None = None
    """By default, the node's own choice."""


class RankPlacement(NamedTuple):
    rank: int
    node: str
    weight_bytes: int
    pushed_bytes: int


class _Post(NamedTuple):
    """What one rank runs: a stage, or its shard of one."""

    rank: int
    stage: Stage
    parcel: GraphBundle | None
    order: m.LoadStage


class Pipeline:
    """Runs like a Program. Each stage keeps its own state, such as the cache of its layers."""

    plan: Plan | None = None
    """The planner's decision, if the stages came from it."""

    def __init__(
        self,
        crew: WorkerClient,
        stages: Sequence[Stage],
        outputs: Sequence[str] | None,
        teams: Sequence[RankGroup] = (),
        divide: Divide = shards,
    ) -> None:
        """Without `teams`, each stage has one rank. `divide` makes the graphs of a team's ranks."""
        present = crew.present
        _check(stages, outputs, len(present))
        self._crew, self._lock, self._losses = crew, threading.Lock(), len(crew.group.lost)
        self._interface, made = _interface(stages)
        self.inputs = {name: value.type for name, value in self._interface.inputs.items()}
        names = stages[-1].graph.outputs if outputs is None else outputs
        if strays := set(names) - made.keys():
            raise unknown_name("output", min(strays), made)
        self.outputs = {name: made[name] for name in names}

        parcels: Mapping[int, GraphBundle] = {}
        if not teams:
            teams, parcels = _one_rank_each(stages, {rank: crew.nodes[rank] for rank in present[1:]})
        self._number, self._ring = crew.ring + 1, [team.ranks[0] for team in teams if team.ranks[0]]
        self._stages, pushed = len(stages), list(crew.pushed)
        posts = list(self._posts(stages, teams, parcels, divide))
        self._hop = self._load(posts)
        self.placement = [
            RankPlacement(
                rank, crew.group.names[rank], _weight_bytes(stage.graph), crew.pushed[rank] - pushed[rank]
            )
            for rank, stage, *_ in posts
        ]

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Array]:
        """The outputs, in order, as new arrays. Threads may share a pipeline: their runs take turns."""
        with self._lock:
            return self._finish(self._begin({} if inputs is None else inputs))

    def stream(
        self, inputs: Iterable[Mapping[str, Any]], in_flight: int | None = None
    ) -> Iterator[list[Array]]:
        """The outputs for each of `inputs`, in order, with two runs for each stage under way at once."""
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
            raise ShoalError(f"stream takes an iterable of dicts of inputs, and got {type(inputs).__name__}")
        most = 2 * self._stages if in_flight is None else checked_int("stream", "in_flight", in_flight, 1)
        pending: deque[int | m.Tensors] = deque()
        for each in inputs:
            pending.append(self._begin(each))
            if len(pending) >= most:
                yield self._finish(pending.popleft())
        while pending:
            yield self._finish(pending.popleft())

    def _posts(
        self,
        stages: Sequence[Stage],
        teams: Sequence[RankGroup],
        parcels: Mapping[int, GraphBundle],
        divide: Divide,
    ) -> Iterator[_Post]:
        successors = [*(team.ranks[0] for team in teams[1:]), 0]
        for stage, team, forward, successor in zip(
            stages, teams, _forwards(stages, self.outputs), successors
        ):
            parts, together = [stage], None
            if len(team.ranks) > 1:
                require_weights(stage.graph, {})
                parts = [Stage(shard, device=stage.device) for shard in divide(stage.graph, team.shares)]
                together = self._crew.form_team(team.ranks)
            for rank, part in zip(team.ranks, parts):
                parcel = parcels.get(rank) or GraphBundle(part.graph, part.weights) if rank else None
                order = m.LoadStage(parcel.text if parcel else "", forward, successor, self._number, together)
                yield _Post(rank, part, parcel, order)

    def _load(self, posts: Sequence[_Post]) -> StageRunner | None:
        """All ranks compile at once. Returns the coordinator's own part, if it has one."""
        crew = self._crew
        offers = {x.rank: (x.parcel, x.parcel.offer("stage", x.stage.device)) for x in posts if x.parcel}
        crew.deliver(offers)
        crew.replace_pipeline(offers, self._unload)
        for post in (post for post in posts if post.rank):
            crew.ask(post.rank, post.order)
        hop = None if posts[0].rank else self._compile(posts[0])
        for rank in offers:
            crew.answer(rank, m.Done)
        return hop

    def _unload(self) -> None:
        self._hop = None

    def _compile(self, post: _Post) -> StageRunner:
        crew, stage = self._crew, post.stage
        require_weights(stage.graph, stage.weights)
        found = {name: crew.equipment.shares.resolve(uri) for name, uri in stage.weights.items()}
        session = crew.equipment.session_on(stage.device)
        return load_hop(crew.group, session, with_weights(stage.graph, found), post.order, crew.memory)

    def _require_whole(self) -> None:
        """A loss breaks off the runs that are under way on every rank, so it leaves all states in doubt."""
        crew = self._crew
        if crew.ring != self._number:
            raise ShoalError("a later pipeline has taken this one's place: a mesh holds one at a time")
        if losses := list(crew.group.lost.values())[self._losses :]:
            raise Lost(losses[0])

    def _begin(self, inputs: Mapping[str, Any]) -> int | m.Tensors:
        """The ticket of the run, or its results if no other rank has a part in it."""
        crew, hop = self._crew, self._hop
        self._require_whole()
        tensors = dict(zip(self.inputs, check_inputs(self._interface, inputs)[0]))
        tensors = hop.run(tensors) if hop else tensors
        if not self._ring:
            return tensors
        crew.tickets += 1
        crew.group.post(
            self._ring[0], m.Channel.REQUEST, m.Activations(crew.tickets, ring=self._number), tensors
        )
        return crew.tickets

    def _finish(self, run: int | m.Tensors) -> list[Array]:
        tensors = self._collect(run) if isinstance(run, int) else run
        if absent := self.outputs.keys() - tensors.keys():
            raise ShoalError(f"the last stage did not return {min(absent)!r}")
        return [tensors[name].copy() for name in self.outputs]

    def _collect(self, ticket: int) -> m.Tensors:
        """Results come in order, so any before this ticket are of runs that were given up."""
        crew, last = self._crew, self._ring[-1]
        if ticket <= crew.collected:
            raise ShoalError("another call took this stream's results: finish a stream before the next run")
        while crew.collected < ticket:
            self._require_whole()
            message = crew.group.next_message(m.Channel.RESULT, last)[1]
            with error_context(crew.group.name_of(last)):
                note, tensors = m.unpack(message, m.Activations)
            crew.collected = note.ticket
        if note.failure:
            raise ShoalError(plain_lines(note.failure))
        return tensors


def _check(stages: Sequence[Stage], outputs: Sequence[str] | None, ranks: int) -> None:
    if not (isinstance(stages, Sequence) and 0 < len(stages) <= ranks and _all_of(Stage, stages)):
        raise ShoalError(f"a pipeline takes a list of from 1 to {ranks} of Stage, at most one for each rank")
    for stage in stages:
        if not isinstance(stage.graph, Graph):
            raise ShoalError(f"a Stage takes a Graph, and got {type(stage.graph).__name__}: see shoal.load")
        if not (isinstance(stage.weights, Mapping) and _all_of(str, stage.weights.values())):
            raise ShoalError("a Stage's weights are a dict of URIs by name: give a value to the param itself")
        if not isinstance(stage.device, str | None):
            raise ShoalError(f"a Stage's device is a name, such as 'cpu', and it is {stage.device!r}")
    if outputs is not None and (isinstance(outputs, str) or not _all_of(str, outputs)):
        raise ShoalError(f"a pipeline's outputs are a list of names, and they are {outputs!r}")


def _all_of(kind: type, items: object) -> bool:
    return isinstance(items, Collection) and all(isinstance(item, kind) for item in items)


def _interface(stages: Sequence[Stage]) -> tuple[Graph, dict[str, TensorType]]:
    """A graph with just the inputs that no earlier stage makes, and the type of all that the stages make."""
    interface = Graph("pipeline")
    made: dict[str, TensorType] = {}
    for graph in (stage.graph for stage in stages):
        for name, value in graph.inputs.items():
            if name not in made and name not in interface.inputs:
                interface.input(name, value.shape, value.dtype)
                interface.defaults |= {name: graph.defaults[name]} if name in graph.defaults else {}
        made |= {name: value.type for name, value in graph.outputs.items()}
    return interface, made


def _forwards(stages: Sequence[Stage], outputs: Iterable[str]) -> list[tuple[str, ...]]:
    """For each stage, the names that are still wanted after it."""
    wanted, forwards = set(outputs), []
    for stage in reversed(stages):
        forwards.append(tuple(sorted(wanted)))
        wanted = (wanted - stage.graph.outputs.keys()) | stage.graph.inputs.keys()
    return forwards[::-1]


def _one_rank_each(
    stages: Sequence[Stage], workers: Mapping[int, m.Capabilities]
) -> tuple[list[RankGroup], dict[int, GraphBundle]]:
    """A fixed node gets the stage that it serves. The other stages go to the other workers, in order."""
    local = len(stages) > len(workers)
    parcels = [GraphBundle(stage.graph, stage.weights) for stage in stages[local:]]
    free = sorted(workers, key=lambda rank: workers[rank].role == "fixed")
    fixed: list[int | None] = []
    for parcel in parcels:
        fixed.append(next((rank for rank in free if workers[rank].stage == parcel.fingerprint), None))
        free = [rank for rank in free if rank != fixed[-1]]
    ranks = [rank or free.pop(0) for rank in fixed]
    return [RankGroup((rank,)) for rank in [0] * local + ranks], dict(zip(ranks, parcels))


def _weight_bytes(graph: Graph) -> int:
    return sum(evaluate(value.type.nbytes, {}) for value in graph.params.values())
