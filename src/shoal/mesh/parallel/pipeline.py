"""Pipeline parallelism: each rank runs one stage, and activations stream through them to the coordinator."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Array, Graph, TensorType
from shoal.ir.sizes import evaluate
from shoal.mesh.collectives.process_group import RankLostError
from shoal.mesh.control.graph_serialization import GraphBundle, require_weights, with_weights
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel.stage_runner import StageRunner
from shoal.mesh.transport import messages as m
from shoal.plan.partition.tensor_parallel import shards
from shoal.plan.placement import Plan, RankGroup
from shoal.runtime.inputs import check_inputs, unknown_name
from shoal.terminal import escape_lines
from shoal.train.argument_checks import checked_int

ShardFn: TypeAlias = Callable[[Graph, Sequence[float]], Sequence[Graph]]
"""A function that splits a stage's graph into tensor-parallel shards, given each rank's share of the work."""


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline.

    Each input of its graph is the most recent output of that name from an earlier stage, or else an input of
    the pipeline.
    """

    graph: Graph
    weights: Mapping[str, str] = field(default_factory=dict)
    """Maps params to URIs from which the node loads them. The other params' values are sent to the node."""
    device: str | None = None
    """The device that runs the stage. By default it is the node's own device."""


class RankPlacement(NamedTuple):
    """One rank's part of a pipeline: the bytes of weights that it holds, and how many were sent to it."""

    rank: int
    node: str
    weight_bytes: int
    pushed_bytes: int


class _RankTask(NamedTuple):
    """What one rank loads: a whole stage, or its shard of one. `bundle` is None for the coordinator."""

    rank: int
    stage: Stage
    bundle: GraphBundle | None
    request: m.LoadStage


class Pipeline:
    """A model that is loaded across a mesh, and that runs like a `Program`.

    Each stage keeps its own state, such as the KV cache of its layers.
    """

    plan: Plan | None = None
    """The planner's report, if the planner chose this pipeline's stages."""

    def __init__(
        self,
        client: WorkerClient,
        stages: Sequence[Stage],
        outputs: Sequence[str] | None,
        groups: Sequence[RankGroup] = (),
        shard_fn: ShardFn = shards,
    ) -> None:
        """Load the stages. `groups` gives the ranks of each stage, and by default each gets one rank."""
        live_ranks = client.live_ranks
        _check_stages(stages, outputs, len(live_ranks))
        self._client, self._lock, self._num_lost = client, threading.Lock(), len(client.group.lost)
        self._interface, produced = _interface(stages)
        self.inputs = {name: value.type for name, value in self._interface.inputs.items()}
        names = stages[-1].graph.outputs if outputs is None else outputs
        if unknown := set(names) - produced.keys():
            raise unknown_name("output", min(unknown), produced)
        self.outputs = {name: produced[name] for name in names}

        bundles: Mapping[int, GraphBundle] = {}
        if not groups:
            groups, bundles = _assign_ranks(stages, {rank: client.nodes[rank] for rank in live_ranks[1:]})
        self._remote_leaders = [group.ranks[0] for group in groups if group.ranks[0]]
        """The first rank of each stage that a worker leads, in the order that activations visit them."""
        self._id, self._depth = client.pipeline_id + 1, len(stages)
        tasks = list(self._rank_tasks(stages, groups, bundles, shard_fn))
        pushed = self._load(tasks)
        self.placement = [
            RankPlacement(rank, client.group.names[rank], _weight_bytes(stage.graph), pushed.get(rank, 0))
            for rank, stage, *_ in tasks
        ]

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Array]:
        """Run the pipeline once, and return its outputs in order, as new arrays.

        Threads may share a pipeline, and their runs then execute one at a time.
        """
        with self._lock:
            return self._wait(self._submit({} if inputs is None else inputs))

    def stream(
        self, inputs: Iterable[Mapping[str, Any]], in_flight: int | None = None
    ) -> Iterator[list[Array]]:
        """Yield the outputs for each of `inputs` in order, overlapping the runs across the stages.

        At most `in_flight` runs are pending at once, which by default is two for each stage.
        """
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
            raise ShoalError(f"stream takes an iterable of dicts of inputs, and got {type(inputs).__name__}")
        limit = checked_int("stream", "in_flight", 2 * self._depth if in_flight is None else in_flight, 1)
        pending: deque[int | m.TensorDict] = deque()
        for feed in inputs:
            pending.append(self._submit(feed))
            if len(pending) >= limit:
                yield self._wait(pending.popleft())
        while pending:
            yield self._wait(pending.popleft())

    def _rank_tasks(
        self,
        stages: Sequence[Stage],
        groups: Sequence[RankGroup],
        bundles: Mapping[int, GraphBundle],
        shard_fn: ShardFn,
    ) -> Iterator[_RankTask]:
        """Yield what each rank must load, sharding each stage that has more than one rank."""
        forwards, next_ranks = _live_tensors(stages, self.outputs), [*(x.ranks[0] for x in groups[1:]), 0]
        for stage, group, forward, next_rank in zip(stages, groups, forwards, next_ranks):
            parts, tp_group = [stage], None
            if len(group.ranks) > 1:
                require_weights(stage.graph, {})
                parts = [Stage(shard, device=stage.device) for shard in shard_fn(stage.graph, group.shares)]
                tp_group = self._client.create_tp_group(group.ranks)
            for rank, part in zip(group.ranks, parts):
                bundle = bundles.get(rank) or GraphBundle(part.graph, part.weights) if rank else None
                request = m.LoadStage(bundle.text if bundle else "", forward, next_rank, self._id, tp_group)
                yield _RankTask(rank, part, bundle, request)

    def _load(self, tasks: Sequence[_RankTask]) -> dict[int, int]:
        """Send each rank its pipeline stage, and compile them in parallel. Return how many bytes of weights
        each rank was sent."""
        client = self._client
        offers = {x.rank: (x.bundle, x.bundle.offer("stage", x.stage.device)) for x in tasks if x.bundle}
        pushed = client.send_graphs(offers)
        client.replace_pipeline(offers, self._unload)
        for task in tasks:
            if task.rank:
                client.request(task.rank, task.request)
        self._local_stage = None if tasks[0].rank else self._compile(tasks[0])
        for rank in offers:
            client.wait_reply(rank, m.Ack)
        return pushed

    def _unload(self) -> None:
        self._local_stage = None

    def _compile(self, task: _RankTask) -> StageRunner:
        client, stage = self._client, task.stage
        require_weights(stage.graph, stage.weights)
        graph = with_weights(stage.graph, client.resources.folders.load(stage.weights))
        session = client.resources.session_for(stage.device)
        return StageRunner(client.group, session, graph, task.request, client.shared_memory)

    def _require_current(self) -> None:
        """Raise an error if this pipeline has been replaced, or if any rank has been lost since it was
        loaded.

        A loss interrupts the runs in flight on every rank, so no stage's state can be trusted after one.
        """
        client = self._client
        if client.pipeline_id != self._id:
            raise ShoalError("a later pipeline has replaced this one: a mesh holds one at a time")
        if losses := list(client.group.lost.values())[self._num_lost :]:
            raise RankLostError(losses[0])

    def _submit(self, inputs: Mapping[str, Any]) -> int | m.TensorDict:
        """Start a run and return its id.

        If the coordinator leads the only stage, return the results instead.
        """
        client, local_stage = self._client, self._local_stage
        self._require_current()
        tensors = dict(zip(self.inputs, check_inputs(self._interface, inputs)[0]))
        tensors = local_stage.run(tensors) if local_stage else tensors
        if not self._remote_leaders:
            return tensors
        client.last_sent_run += 1
        message = m.Activations(client.last_sent_run, pipeline_id=self._id)
        client.group.send_message(self._remote_leaders[:1], m.Channel.REQUEST, message, tensors)
        return client.last_sent_run

    def _wait(self, run: int | m.TensorDict) -> list[Array]:
        tensors = self._receive(run) if isinstance(run, int) else run
        if missing := self.outputs.keys() - tensors.keys():
            raise ShoalError(f"the last stage did not return {min(missing)!r}")
        return [tensors[name].copy() for name in self.outputs]

    def _receive(self, run_id: int) -> m.TensorDict:
        """Wait for a run's results. Results arrive in order, so earlier ones are of abandoned runs."""
        client, last = self._client, self._remote_leaders[-1]
        if run_id <= client.last_received_run:
            raise ShoalError("another call took this stream's results: finish a stream before the next run")
        while client.last_received_run < run_id:
            self._require_current()
            message, tensors = client.group.recv_message(last, m.Channel.RESULT, m.Activations)
            client.last_received_run = message.run_id
        if message.error:
            raise ShoalError(escape_lines(message.error))
        return tensors


def _check_stages(stages: Sequence[Stage], outputs: Sequence[str] | None, ranks: int) -> None:
    if not (isinstance(stages, Sequence) and 0 < len(stages) <= ranks and _all_of(Stage, stages)):
        raise ShoalError(f"a pipeline takes a list of 1 to {ranks} Stage objects, at most one for each rank")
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
    """Return a graph that declares only the pipeline's inputs, and the types of all the stages' outputs."""
    interface = Graph("pipeline")
    produced: dict[str, TensorType] = {}
    for graph in (stage.graph for stage in stages):
        for name, value in graph.inputs.items():
            if name not in produced and name not in interface.inputs:
                interface.input(name, value.shape, value.dtype)
                if name in graph.defaults:
                    interface.defaults[name] = graph.defaults[name]
        produced |= {name: value.type for name, value in graph.outputs.items()}
    return interface, produced


def _live_tensors(stages: Sequence[Stage], outputs: Iterable[str]) -> list[tuple[str, ...]]:
    """Return, for each stage, the names of the tensors that a later stage or the caller still needs."""
    live, live_after = set(outputs), []
    for stage in reversed(stages):
        live_after.append(tuple(sorted(live)))
        live = (live - stage.graph.outputs.keys()) | stage.graph.inputs.keys()
    return live_after[::-1]


def _assign_ranks(
    stages: Sequence[Stage], workers: Mapping[int, m.NodeInfo]
) -> tuple[list[RankGroup], dict[int, GraphBundle]]:
    """Give each stage one rank, and return the ranks with the serialized stage for each worker.

    A node started with `--stage` gets the stage with its fingerprint. The remaining stages go to the other
    workers in rank order, and the first stage to the coordinator if there are too few workers.
    """
    local = len(stages) > len(workers)
    bundles = [GraphBundle(stage.graph, stage.weights) for stage in stages[local:]]
    free = sorted(workers, key=lambda rank: workers[rank].role == "fixed")
    fixed: list[int | None] = []
    for bundle in bundles:
        fixed.append(next((rank for rank in free if workers[rank].stage == bundle.fingerprint), None))
        free = [rank for rank in free if rank != fixed[-1]]
    ranks = [rank or free.pop(0) for rank in fixed]
    return [RankGroup((rank,)) for rank in [0] * local + ranks], dict(zip(ranks, bundles))


def _weight_bytes(graph: Graph) -> int:
    return sum(evaluate(value.type.nbytes, {}) for value in graph.params.values())
