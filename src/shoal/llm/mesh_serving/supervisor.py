"""`Supervisor`: keeps the right instances of a model loaded on a mesh, as its nodes and its load change."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from shoal.errors import ShoalError
from shoal.ir import Graph
from shoal.llm.engine import Engine, Replan
from shoal.llm.mesh_serving.deployment import Blueprint, Deployment, DeploymentPlanner
from shoal.llm.mesh_serving.flapping import FlapGuard
from shoal.llm.mesh_serving.instance import Instance
from shoal.llm.mesh_serving.router import Router
from shoal.mesh import Pipeline, Stage
from shoal.mesh.collectives.process_group import RankLostError, describe_error
from shoal.mesh.control.worker_client import RankRefusedError, WorkerClient
from shoal.mesh.parallel.apply_placement import load_plan
from shoal.plan.cost.hardware import Cluster
from shoal.plan.placement import Objective, RankGroup
from shoal.plan.planner import MARGIN, InsufficientMemory
from shoal.system import free_unused_memory

_REVIEW_SECONDS = 30.0
"""How often the load is looked at, and a placement that failed is tried again."""
_BUSY, _QUIET = 2.0, 1.3
"""Above the first number of requests at once a split model is placed for throughput, and below the second
for latency."""
_TRIAL_PROMPT = 1024
_POLL_SECONDS = 0.05


class _StartOver(ShoalError):
    """The mesh has changed, so what is being loaded is no longer the most urgent thing."""


class Supervisor:
    """Plans again on every change, in a thread of its own, while the instances that still work serve on.

    A new instance is loaded beside the old ones if memory allows, and gets requests once it has been timed.
    """

    def __init__(
        self,
        client: WorkerClient,
        graph: Graph,
        sizes: Mapping[str, int],
        placement: str,
        router: Router,
        new_engine: Callable[[Pipeline, Replan], Engine],
    ) -> None:
        self.client, self.router, self.guard = client, router, FlapGuard()
        self.reason = ""
        """Why the model is placed as it is."""
        self.loading: dict[int, float] = {}
        """The ranks that are loading an instance, with the share of their weights that has been sent."""
        self._graph, self._new_engine = graph, new_engine
        self._planner = DeploymentPlanner(graph, sizes, placement, client.nodes[0].figures)
        self._instances: dict[tuple[object, ...], Instance] = {}
        self._lost_trials: set[tuple[object, ...]] = set()
        self._objective: Objective = "latency"
        self._losses, self._changes = list(client.group.losses), -1
        self._wake, self._has_settled = threading.Event(), threading.Event()
        self._failure: Exception | None = None
        self._wake.set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Supervise the nodes until the block ends.

        The block begins once the model is placed, or if more nodes may come, as soon as it can be served.
        """
        client, group = self.client, self.client.group
        group.max_world, group.on_membership_change = group.max_world or group.world, self._wake.set
        client.on_weights_sent = self._on_weights_sent
        context = contextvars.copy_context()  # it has the display of progress
        thread = threading.Thread(
            target=context.run, args=[self._supervise], name="shoal supervisor", daemon=True
        )
        try:
            client.calibrate(client.live_ranks)  # later, requests would disturb this machine's calibration
            is_elastic = group.max_world > group.world
            thread.start()
            while not self._has_settled.wait(_POLL_SECONDS) and not (is_elastic and self.router.is_available):
                pass
            if self._failure and not self.router.is_available:
                raise self._failure
            yield
        finally:
            client.is_closing = True
            group.wake_waiters()
            self._wake.set()
            if thread.is_alive():
                thread.join()
            self._retire(list(self._instances))

    def _supervise(self) -> None:
        client, is_settled = self.client, False
        while True:
            pardon = self.guard.seconds_to_next_pardon()
            self._wake.wait(min(pardon or _REVIEW_SECONDS, _REVIEW_SECONDS))
            self._wake.clear()
            if client.is_closing or client.group.closed:
                return
            has_changed = self._update_objective() or self._changes != client.group.membership_changes
            if has_changed or pardon or not is_settled:
                is_settled = self._try_to_reconcile()

    def _try_to_reconcile(self) -> bool:
        try:
            self._reconcile()
        except (RankLostError, _StartOver):
            self._wake.set()
        except RankRefusedError as error:
            self.client.log(f"{error}. It is left out for now")
            self.guard.record(error.rank, error.reason)
            self._wake.set()
        except Exception as error:
            self.router.shortage = f"the model could not be placed: {describe_error(error)}"
            if self._has_settled.is_set():
                self._announce(self.router.shortage)
            else:
                self._failure = error
                self._has_settled.set()
        else:
            self._has_settled.set()
            return True
        finally:
            self.loading = {}
        return False

    def _update_objective(self) -> bool:
        concurrency, before = self.router.concurrency, self._objective
        self._objective = (
            "throughput" if concurrency > _BUSY else "latency" if concurrency < _QUIET else before
        )
        return self._objective != before

    def _reconcile(self) -> None:
        client, router = self.client, self.router
        self._changes = client.group.membership_changes
        self._note_losses()
        self._retire([key for key, x in self._instances.items() if not x.pipeline.is_intact])
        for rank in client.new_ranks:
            client.greet(rank)
            client.log(f"{client.group.name_of(rank)} has joined")
        try:
            cluster, ranks, deployment = self._decide()
        except InsufficientMemory as error:
            gone = ", ".join(client.group.names[rank] for rank in client.group.lost)
            router.shortage = f"the mesh is {error}" + f". It has lost {gone}" * bool(gone)
            self._announce(router.shortage)
            return
        router.shortage = None
        self._deploy([x for x in deployment.blueprints if x.key not in self._lost_trials], cluster, ranks)
        self._announce(deployment.reason + self._describe_split(deployment))

    def _note_losses(self) -> None:
        group = self.client.group
        before, self._losses = self._losses, list(group.losses)
        for rank, count in enumerate(self._losses):
            for _ in range(count - (before[rank] if rank < len(before) else 0)):
                self.guard.record(rank)
                self.client.log(group.lost.get(rank) or f"{group.name_of(rank)} was lost")
                self._lost_trials = {key for key in self._lost_trials if rank not in key}

    def _decide(self) -> tuple[Cluster, list[int], Deployment]:
        """Plan without the nodes that are left out, unless the model needs them and they can take it."""
        client = self.client
        present = [rank for rank in client.live_ranks if client.nodes[rank].role != "fixed"]
        penalties = {rank: self.guard.penalty(rank) for rank in present}
        steady = [rank for rank in present if not penalties[rank]]
        willing = [rank for rank, x in penalties.items() if not (x and x.is_refusal)]
        if steady != willing:
            with contextlib.suppress(InsufficientMemory):
                return self._decide_for(steady)
        return self._decide_for(willing)

    def _decide_for(self, ranks: list[int]) -> tuple[Cluster, list[int], Deployment]:
        cluster = self.client.cluster(ranks, measure=True)
        loaded = [instance.blueprint for instance in self._instances.values()]
        return cluster, ranks, self._planner.decide(cluster, ranks, self._objective, loaded)

    def _deploy(self, blueprints: Sequence[Blueprint], cluster: Cluster, ranks: list[int]) -> None:
        wanted, limits = (
            {x.key: x for x in blueprints},
            {n: x.memory for n, x in zip(ranks, cluster.machines)},
        )
        for key, blueprint in wanted.items():
            if key in self._instances:
                continue
            held = [blueprint.memory, *(instance.blueprint.memory for instance in self._instances.values())]
            fits = all(sum(x.get(rank, 0) for x in held) <= limits[rank] for rank in blueprint.memory)
            # The all-reduces of two sharded instances on one node would take each other's messages.
            self._retire(
                [
                    old
                    for old, x in self._instances.items()
                    if old not in wanted and (x.pipeline.is_sharded or not fits)
                ]
            )
            instance = self._load(blueprint, ranks)
            if blueprint.is_optional and not self._beats_replicas(instance):
                self._lost_trials.add(key)
                instance.stop()
            else:
                self._instances[key] = instance
                self.router.add(instance)
            self.loading = {}
        self._retire([key for key in self._instances if key not in wanted])

    def _load(self, blueprint: Blueprint, ranks: Sequence[int]) -> Instance:
        self.loading = dict.fromkeys(blueprint.memory, 0.0)
        if blueprint.plan:
            pipeline = load_plan(self.client, blueprint.plan, ranks, exclusive=False)
        else:
            groups = [RankGroup(tuple(blueprint.memory))]
            pipeline = Pipeline(self.client, [Stage(self._graph)], None, groups, exclusive=False)
        try:
            instance = Instance(pipeline, blueprint, self._new_engine)
            instance.probe()
        except BaseException as error:
            pipeline.unload()
            for rank in filter(None, pipeline.ranks):  # a stage's error begins with the name of its rank
                if str(error).startswith(f"{(name := self.client.group.name_of(rank))}: "):
                    raise RankRefusedError(rank, name, str(error).removeprefix(f"{name}: ")) from None
            raise
        return instance

    def _beats_replicas(self, split: Instance) -> bool:
        """Whether a split instance was timed as faster than every replica, for a token or a long prompt."""
        replicas = [x for x in self._instances.values() if len(x.pipeline.ranks) == 1]
        return any(
            all(split.seconds_alone(*work) < (1 - MARGIN) * x.seconds_alone(*work) for x in replicas)
            for work in ((0, 1), (_TRIAL_PROMPT, 0))
        )

    def _describe_split(self, deployment: Deployment) -> str:
        for blueprint in (x for x in deployment.blueprints if x.is_optional):
            if not (instance := self._instances.get(blueprint.key)):
                return " Splitting it was timed, and was no faster."
            if instance.pipeline.is_sharded:
                return (
                    f" A lone request runs on {len(blueprint.memory)} nodes at once, by tensor parallelism."
                )
            return f" A long prompt flows through a pipeline of {len(blueprint.memory)}."
        return ""

    def _retire(self, keys: Sequence[tuple[object, ...]]) -> None:
        for key in keys:
            self._instances.pop(key).stop()
        if keys:
            free_unused_memory()

    def _announce(self, reason: str) -> None:
        reason = f"{reason[0].upper()}{reason[1:].removesuffix('.')}."
        if reason != self.reason:
            self.client.log(reason)
        self.reason = reason

    def _on_weights_sent(self, rank: int, share: float) -> None:
        self.loading = self.loading | {rank: share}
        if self._changes != self.client.group.membership_changes and not self.router.is_available:
            raise _StartOver
