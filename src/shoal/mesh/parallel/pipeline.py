"""Pipeline parallelism: each rank runs one stage, and activations stream through them to the coordinator."""

from __future__ import annotations

import re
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
from shoal.sampling.remote import PickOrders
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


Result: TypeAlias = tuple[m.Activations, m.TensorDict]
Run: TypeAlias = int | Result
"""The id of a run that is on its way, or its result if the coordinator leads the only stage."""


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
    _local_stage: StageRunner | None = None

    def __init__(
        self,
        client: WorkerClient,
        stages: Sequence[Stage],
        outputs: Sequence[str] | None,
        groups: Sequence[RankGroup] = (),
        shard_fn: ShardFn = shards,
        *,
        exclusive: bool = True,
    ) -> None:
        """Load the stages. `groups` gives the ranks of each stage, and by default each gets one rank.

        An `exclusive` pipeline replaces all others. Otherwise it is loaded beside them, until `unload`.
        """
        live_ranks = client.live_ranks
        if gone := {rank for group in groups for rank in group.ranks} - {*live_ranks}:
            raise RankLostError(f"{client.group.name_of(min(gone))} was lost")
        _check_stages(stages, outputs, len(live_ranks))
        self._client, self._lock, self._losses = client, threading.Lock(), list(client.group.losses)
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
        client.pipeline_id += 1
        self._id, self.depth = client.pipeline_id, len(stages)
        self.ranks = [rank for group in groups for rank in group.ranks]
        self.is_sharded = len(self.ranks) > len(groups)
        self._last_sent = self._last_received = 0
        """The ids of the last run that was started, and of the last whose results were taken."""
        tasks = list(self._rank_tasks(stages, groups, bundles, shard_fn))
        pushed = self._load(tasks, exclusive)
        self.layers = {task.rank: _layers(task.stage.graph) for task in tasks}
        """For each rank, the layers of which it holds weights, as text."""
        self.placement = [
            RankPlacement(rank, client.group.names[rank], _weight_bytes(stage.graph), pushed.get(rank, 0))
            for rank, stage, *_ in tasks
        ]

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Array]:
        """Run the pipeline once, and return its outputs in order, as new arrays.

        Threads may share a pipeline, and their runs then execute one at a time.
        """
        with self._lock:
            return self._outputs(self.submit({} if inputs is None else inputs))

    def stream(
        self, inputs: Iterable[Mapping[str, Any]], in_flight: int | None = None
    ) -> Iterator[list[Array]]:
        """Yield the outputs for each of `inputs` in order, overlapping the runs across the stages.

        At most `in_flight` runs are pending at once, which by default is two for each stage.
        """
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
            raise ShoalError(f"stream takes an iterable of dicts of inputs, and got {type(inputs).__name__}")
        limit = checked_int("stream", "in_flight", 2 * self.depth if in_flight is None else in_flight, 1)
        pending: deque[Run] = deque()
        for feed in inputs:
            pending.append(self.submit(feed))
            if len(pending) >= limit:
                yield self._outputs(pending.popleft())
        while pending:
            yield self._outputs(pending.popleft())

    @property
    def ends_on_a_worker(self) -> bool:
        return bool(self._remote_leaders)

    @property
    def link_seconds(self) -> float:
        """The time that a small run spends on the network, as far as the links have been measured."""
        links = self._client.links
        return sum(2 * links[rank].latency_seconds for rank in self._remote_leaders if rank in links)

    def submit(self, inputs: Mapping[str, Any], orders: PickOrders | None = None) -> Run:
        """Start a run. The coordinator's own stage is run at once. Runs are collected in order."""
        client, local_stage = self._client, self._local_stage
        self.require_intact()
        tensors = dict(zip(self.inputs, check_inputs(self._interface, inputs)[0]))
        message = m.Activations(self._last_sent + 1, pipeline_id=self._id, orders=orders)
        if local_stage:
            with client.device_lock:
                tensors = local_stage.run(message, tensors)
        if not self._remote_leaders:
            return message, tensors
        self._last_sent += 1
        client.group.send_message(self._remote_leaders[:1], m.Channel.REQUEST, message, tensors)
        return message.run_id

    def is_ready(self, run: Run) -> bool:
        return not isinstance(run, int) or self._client.group.look(lambda: self._find(run)) is not None

    def collect(self, run: Run) -> Result:
        """Wait for a run's results. Those of earlier runs that were never collected are dropped."""
        if not isinstance(run, int):
            return run
        if run <= self._last_received:
            raise ShoalError("another call took this stream's results: finish a stream before the next run")
        message, tensors = self._client.group.wait_until(lambda: self._find(run))
        self._last_received = run
        self._results.popleft()
        if message.error:
            self.require_intact()  # a loss is what explains the error, if there was one
            raise ShoalError(escape_lines(message.error))
        return message, tensors

    @property
    def is_intact(self) -> bool:
        try:
            self.require_intact()
        except ShoalError:
            return False
        return True

    def require_intact(self) -> None:
        """Raise an error if this pipeline has been replaced, or has lost a rank.

        A loss interrupts every all-reduce, so a pipeline with shards does not survive the loss of any rank.
        """
        client = self._client
        if self._id not in client.results:
            raise ShoalError("a later pipeline has replaced this one: a mesh holds one at a time")
        for rank in self.ranks:
            client.require_present(rank, self._losses[rank])
        if self.is_sharded and sum(client.group.losses) != sum(self._losses):
            raise RankLostError(client.group.last_loss)

    def unload(self) -> None:
        self._local_stage = None
        self._client.unload_pipeline(self._id)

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

    def _load(self, tasks: Sequence[_RankTask], exclusive: bool) -> dict[int, int]:
        """Send each rank its pipeline stage, and compile them in parallel. Return how many bytes of weights
        each rank was sent."""
        client = self._client
        offers = {
            rank: (bundle, bundle.offer("stage", stage.device, title=self._title(stage.graph, request)))
            for rank, stage, bundle, request in tasks
            if bundle
        }
        pushed = client.send_graphs(offers)
        if exclusive:
            client.replace_pipeline(self.unload)
        self._results = client.results[self._id] = deque()
        try:
            for task in tasks:
                if task.rank:
                    client.request(task.rank, task.request)
            self._local_stage = None if tasks[0].rank else self._compile(tasks[0])
            for rank in offers:
                client.wait_reply(rank, m.Ack)
        except BaseException:
            self.unload()
            raise
        return pushed

    def _title(self, graph: Graph, request: m.LoadStage) -> str:
        name, layers = self._client.model_name, _layers(graph)
        layers = f"a shard of {layers}" if layers and request.tp_group else layers
        return f"{name}, {layers}" if name and layers else name

    def _compile(self, task: _RankTask) -> StageRunner:
        client, stage = self._client, task.stage
        require_weights(stage.graph, stage.weights)
        graph = with_weights(stage.graph, client.resources.folders.load(stage.weights))
        session = client.resources.session_for(stage.device)
        return StageRunner(client.group, session, graph, task.request, client.shared_memory)

    def _find(self, run_id: int) -> Result | None:
        self._client.sort_results()
        while self._results and self._results[0][0].run_id < run_id:
            self._results.popleft()
        if not self._results:
            self.require_intact()
        return self._results[0] if self._results else None

    def _outputs(self, run: Run) -> list[Array]:
        _, tensors = self.collect(run)
        if missing := self.outputs.keys() - tensors.keys():
            raise ShoalError(f"the last stage did not return {min(missing)!r}")
        return [tensors[name].copy() for name in self.outputs]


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


def _layers(graph: Graph) -> str:
    """The range of a language model's layers that a stage has weights of, such as `layers 0-11`."""
    numbers = {int(match[1]) for name in graph.params if (match := re.match(r"blk\.(\d{1,4})\.", name))}
    if len(numbers) < 2:
        return f"layer {min(numbers)}" if numbers else ""
    return f"layers {min(numbers)}-{max(numbers)}"


def _weight_bytes(graph: Graph) -> int:
    return sum(evaluate(value.type.nbytes, {}) for value in graph.params.values())
