"""Data-parallel training, as the coordinator sets it up: the job, and each rank's share of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from shoal.formats import shoal_file
from shoal.formats.files import PathLike
from shoal.ir import Array, Graph, Value
from shoal.ir.dtypes import as_array
from shoal.ir.sizes import evaluate
from shoal.mesh.collectives.process_group import explanation
from shoal.mesh.control.graph_bundle import GraphBundle
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel import replica
from shoal.mesh.transport import messages as m
from shoal.ops.operands import argument_error
from shoal.runtime.inputs import unknown_name
from shoal.train.loop import resume
from shoal.train.optimizers import Optimizer
from shoal.train.random import KEY_INPUT
from shoal.train.samplers import DistributedSampler, row_count
from shoal.train.sharded_step import GradientBuckets
from shoal.train.step_graphs import slot_name
from shoal.train.trainer import Metrics, Trainer, held_tensors
from shoal.train.validation import checked_int


@dataclass(frozen=True)
class Job:
    """Minimise a graph's first output, a mean over the rows of a batch, as `train.Trainer` does."""

    graph: Graph
    optimizer: Optimizer
    data: Mapping[str, Any]
    """For each input, an array whose rows are pushed to the ranks, or a weight URI that each resolves."""
    batch_size: int
    """Of all ranks together."""
    steps: int
    _: KW_ONLY
    shares: Sequence[int] | None = None
    """How many rows each rank has, in order. By default they have as many each."""
    learning_rates: Sequence[float] | None = None
    """One for each epoch, in place of the optimizer's own. The last holds for any epochs after it."""
    trainable: Iterable[Value | str] | None = None
    clip_norm: float | None = None
    seed: int = 0
    checkpoint: PathLike | None = None
    """The coordinator's file. If it exists the job goes on from it, with any number of ranks."""
    checkpoint_every: int = 100


@dataclass(frozen=True)
class TrainingReport:
    params: dict[str, Array]
    history: dict[str, list[float]]
    """Each metric at each step, over the whole batch."""
    ranks: list[m.RankReport]

    @property
    def replicas_agree(self) -> bool:
        return len({rank.digest for rank in self.ranks}) == 1


class Training:
    def __init__(self, crew: WorkerClient, job: Job) -> None:
        _check(job)
        self._crew, self._job = crew, job
        self._uris = {name: column for name, column in job.data.items() if isinstance(column, str)}
        self._pushed = {
            x: as_array(y, None, f"data {x!r}") for x, y in job.data.items() if x not in self._uris
        }
        resolved = {x: crew.equipment.shares.resolve(y) for x, y in self._uris.items()}
        self._rows = row_count("Job", self._pushed | resolved)
        self._shares = _ranges(job.shares, self._rows, crew.group.world)
        sampler = DistributedSampler(self._rows, int(job.batch_size), int(job.seed))
        self._optimizer = _optimizer(job, sampler.steps_per_epoch)
        self._session = crew.equipment.session_on(None)
        self._trainer = Trainer(
            job.graph,
            self._optimizer,
            trainable=job.trainable,
            clip_norm=job.clip_norm,
            seed=job.seed,
            session=self._session,
        )
        resume(self._trainer, job.checkpoint, sampler.order)

    def run(self, on_step: Callable[[int, Metrics], object] | None) -> TrainingReport:
        crew, trainer, own = self._crew, self._trainer, self._load()
        crew.training = True
        try:
            for rank in crew.workers:
                crew.ask(rank, m.Train())
            report = own.train(trainer, self._job.checkpoint, on_step)
        except BaseException as error:
            crew.group.abort(explanation(error))  # the others are in the middle of a step
            raise
        crew.training = False
        reports = [report, *(crew.answer(rank, m.RankReport) for rank in crew.workers)]
        return TrainingReport(trainer.params, trainer.history, reports)

    def _load(self) -> replica.Replica:
        """Make every rank ready, so that none begins unless all can."""
        crew, job, optimizer = self._crew, self._job, self._optimizer
        graphs, held = held_tensors(self._trainer)
        steps = self._trainer.steps, max(int(job.steps), self._trainer.steps)
        buckets = GradientBuckets(graphs.params, crew.group.world)
        parcel = GraphBundle(gradient := buckets.gradient_graph(graphs))
        update, constants = shoal_file.serialize(buckets.update_graph(optimizer))
        common = (
            {replica.SCALARS: np.array([list(optimizer.scalars(step).values()) for step in range(*steps)])}
            | {replica.CONSTANTS + name: array for name, array in constants.items()}
            | {replica.MODEL + name: held[name] for name in graphs.model}
        )
        slots = {
            replica.SLOTS + slot: buckets.packed({x: held[slot_name(slot, x)] for x in graphs.params})
            for slot in optimizer.slots
        }

        def orders(rank: int) -> tuple[m.LoadJob, m.Tensors]:
            request = m.LoadJob(
                gradient=parcel.text,
                update=update,
                trained=tuple(graphs.params),
                states=tuple(name for name in graphs.model if name not in graphs.params),
                scalars=tuple(optimizer.scalars(0)),
                data=self._uris,
                rows=self._rows,
                share=self._shares[rank],
                batch_size=int(job.batch_size),
                seed=int(job.seed),
                steps=steps,
                clip_norm=job.clip_norm,
                checkpoint_every=None if job.checkpoint is None else int(job.checkpoint_every),
            )
            data = {
                replica.DATA + name: column[slice(*request.share)] for name, column in self._pushed.items()
            }
            return request, common | data | {name: flat[:, rank] for name, flat in slots.items()}

        with_gradients = 3 * sum(evaluate(tensor.nbytes, {}) for tensor in graphs.model.values())
        crew.deliver(dict.fromkeys(crew.workers, (parcel, parcel.offer("training", extra=with_gradients))))
        for rank in crew.workers:
            crew.ask(rank, *orders(rank))
        own = replica.Replica(crew.group, self._session, crew.equipment.shares, gradient, *orders(0))
        for rank in crew.workers:
            crew.answer(rank, m.Done)
        return own


def _optimizer(job: Job, steps_per_epoch: int) -> Optimizer:
    if job.learning_rates is None:
        return job.optimizer
    rates = list(job.learning_rates)
    return job.optimizer.with_rate(lambda step: rates[min(step // steps_per_epoch, len(rates) - 1)])


def _check(job: Job) -> None:
    if not (isinstance(job, Job) and isinstance(job.graph, Graph) and isinstance(job.optimizer, Optimizer)):
        raise argument_error("train", "it takes a Job of a Graph and an optimizer")
    for name, least in {"batch_size": 1, "steps": 0, "seed": 0, "checkpoint_every": 1}.items():
        checked_int("Job", name, getattr(job, name), least)
    if job.learning_rates is not None and not len(job.learning_rates):
        raise argument_error("Job", "learning_rates is empty: give one for each epoch")
    if not isinstance(job.data, Mapping):
        raise argument_error(
            "Job", f"data must be a dict of arrays or URIs by name, and it is {type(job.data).__name__}"
        )
    if absent := job.graph.inputs.keys() - {KEY_INPUT, *job.data, *job.graph.defaults}:
        raise argument_error("Job", f"there is no data for the input {min(absent)!r}")
    for name in job.data:
        if (value := job.graph.inputs.get(name)) is None:
            raise unknown_name("input", name, job.graph.inputs)
        if not value.ndim or isinstance(value.shape[0], int):
            raise argument_error(
                "Job", f"ranks get unlike parts of a batch, so make the first axis of {name!r} dynamic"
            )


def _ranges(shares: Sequence[int] | None, rows: int, world: int) -> list[tuple[int, int]]:
    if shares is None:
        return list(itertools.pairwise(rank * rows // world for rank in range(world + 1)))
    counts = [checked_int("Job", "a share", share) for share in shares]
    if len(counts) != world or sum(counts) != rows:
        raise argument_error(
            "Job", f"shares must be {world} numbers that add up to {rows}, and they are {counts}"
        )
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
