"""Data-parallel training, as the coordinator sets it up: the job, its shares of data, and its checkpoints."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from shoal import ops
from shoal.formats import shoal_file
from shoal.formats.files import PathLike, as_text
from shoal.ir import Array, Graph, Value
from shoal.ir.dtypes import as_array
from shoal.ir.sizes import evaluate
from shoal.mesh.collectives.process_group import explanation
from shoal.mesh.control.graph_bundle import GraphBundle
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.parallel import replica
from shoal.mesh.parallel.sampler import DistributedSampler, GradientBuckets
from shoal.mesh.transport import messages as m
from shoal.ops.operands import argument_error
from shoal.runtime.inputs import unknown_name
from shoal.train.checkpoints import Checkpoint, read_checkpoint, require_same_order, write_checkpoint
from shoal.train.loop import progress_bar
from shoal.train.optimizers import Optimizer
from shoal.train.random import KEY_INPUT
from shoal.train.step_graphs import StepGraphs, slot_name
from shoal.train.trainer import Metrics, require_finite_params
from shoal.train.validation import checked_int, checked_number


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
        self._graphs = StepGraphs(job.graph, job.optimizer, job.trainable, None)
        self._buckets = GradientBuckets(self._graphs.params, crew.group.world)
        self._gradient = _gradient_graph(self._graphs, self._buckets)
        self._uris = {name: column for name, column in job.data.items() if isinstance(column, str)}
        self._pushed = {
            x: as_array(y, None, f"data {x!r}") for x, y in job.data.items() if x not in self._uris
        }
        self._rows = _row_count(
            self._pushed | {x: crew.equipment.shares.resolve(y) for x, y in self._uris.items()}
        )
        self._shares = _ranges(job.shares, self._rows, crew.group.world)
        self._state = self._starting_point()

    def run(self, on_step: Callable[[int, Metrics], object] | None) -> TrainingReport:
        crew, job, own = self._crew, self._job, self._load()
        with progress_bar(self._state.steps, job.steps) as show:

            def record(step: int, metrics: Metrics) -> None:
                for name, value in metrics.items():
                    self._state.history.setdefault(name, []).append(value)
                show(metrics)
                if on_step:
                    on_step(step, metrics)

            crew.training = True
            try:
                for rank in crew.workers:
                    crew.ask(rank, m.Train())
                report = own.train(record, lambda step, slots: self._save(step, own.model, slots))
            except BaseException as error:
                crew.group.abort(explanation(error))  # the others are in the middle of a step
                raise
            crew.training = False
        arrays = job.graph.arrays | own.model
        params = {name: arrays[name].astype(x.dtype.numpy) for name, x in job.graph.params.items()}
        reports = [report, *(crew.answer(rank, m.RankReport) for rank in crew.workers)]
        return TrainingReport(params, self._state.history, reports)

    def _starting_point(self) -> Checkpoint:
        job, held, optimizer = self._job, self._graphs.held, type(self._job.optimizer).__name__
        order = {
            "rows": self._rows,
            "batch_size": int(job.batch_size),
            "seed": int(job.seed),
            "stratified": 1,
        }
        if job.checkpoint is not None and os.path.exists(as_text(job.checkpoint)):
            saved = read_checkpoint(job.checkpoint, optimizer, held)
            require_same_order(job.checkpoint, saved.data_order, order)
            return saved._replace(data_order=order)
        start = Checkpoint(self._graphs.starting_values(job.graph), {}, optimizer, 0, 0, int(job.seed), order)
        if job.checkpoint is not None:
            write_checkpoint(job.checkpoint, start)  # a path that cannot be written fails before the work
        return start

    def _load(self) -> replica.Replica:
        """Make every rank ready, so that none begins unless all can."""
        crew, job, graphs, held = self._crew, self._job, self._graphs, self._state.tensors
        steps = self._state.steps, max(int(job.steps), self._state.steps)
        optimizer, parcel = self._optimizer(), GraphBundle(self._gradient)
        update, constants = shoal_file.take_apart(_update_graph(optimizer, self._buckets))
        common = (
            {replica.SCALARS: np.array([list(optimizer.scalars(step).values()) for step in range(*steps)])}
            | {replica.CONSTANTS + name: array for name, array in constants.items()}
            | {replica.MODEL + name: held[name] for name in graphs.model}
        )
        slots = {
            replica.SLOTS + slot: self._buckets.packed({x: held[slot_name(slot, x)] for x in graphs.params})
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
        own = replica.Replica(
            crew.group, crew.equipment.session_on(None), crew.equipment.shares, self._gradient, *orders(0)
        )
        for rank in crew.workers:
            crew.answer(rank, m.Done)
        return own

    def _optimizer(self) -> Optimizer:
        job = self._job
        if job.learning_rates is None:
            return job.optimizer
        rates, epoch = (
            list(job.learning_rates),
            DistributedSampler(self._rows, job.batch_size, job.seed).steps_per_epoch,
        )
        return job.optimizer.with_rate(lambda step: rates[min(step // epoch, len(rates) - 1)])

    def _save(self, step: int, model: m.Tensors, slots: Mapping[str, m.Tensors]) -> None:
        assert self._job.checkpoint is not None
        arrays = model | {slot_name(slot, name): x for slot in slots for name, x in slots[slot].items()}
        tensors = {name: arrays[name].astype(x.dtype.numpy) for name, x in self._graphs.held.items()}
        require_finite_params({name: tensors[name] for name in self._graphs.params}, step)
        write_checkpoint(
            self._job.checkpoint, self._state._replace(tensors=tensors, steps=step, batches=step)
        )


def _check(job: Job) -> None:
    if not (isinstance(job, Job) and isinstance(job.graph, Graph) and isinstance(job.optimizer, Optimizer)):
        raise argument_error("train", "it takes a Job of a Graph and an optimizer")
    for name, least in {"batch_size": 1, "steps": 0, "seed": 0, "checkpoint_every": 1}.items():
        checked_int("Job", name, getattr(job, name), least)
    if job.clip_norm is not None and checked_number("Job", "clip_norm", job.clip_norm) == 0:
        raise argument_error("Job", "clip_norm must be above 0, or None for no clipping")
    if job.learning_rates is not None and not len(job.learning_rates):
        raise argument_error("Job", "learning_rates is empty: give one for each epoch")
    if unset := [name for name in job.graph.params if name not in job.graph.arrays]:
        raise argument_error("Job", f"param {unset[0]!r} has no value to start from: declare it with value=")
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


def _row_count(columns: Mapping[str, Array]) -> int:
    lengths = {name: len(column) if column.ndim else 0 for name, column in columns.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise argument_error(
            "Job", f"the data needs as many rows in each array, one or more, and has {lengths}"
        )
    return max(lengths.values())


def _ranges(shares: Sequence[int] | None, rows: int, world: int) -> list[tuple[int, int]]:
    if shares is None:
        return list(itertools.pairwise(rank * rows // world for rank in range(world + 1)))
    counts = [checked_int("Job", "a share", share) for share in shares]
    if len(counts) != world or sum(counts) != rows:
        raise argument_error(
            "Job", f"shares must be {world} numbers that add up to {rows}, and they are {counts}"
        )
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))


def _gradient_graph(graphs: StepGraphs, buckets: GradientBuckets) -> Graph:
    """Its first output is all the gradients, weighted and end to end, so the host has nothing to copy."""
    graph, count = graphs.gradient(), len(graphs.params)
    outputs, weight = list(graph.outputs.items()), graph.input(replica.WEIGHT, (), buckets.dtype)
    parts = [(gradient * weight).reshape(-1) for _, gradient in outputs[:count]]
    spare = math.prod(buckets.shape) - sum(evaluate(part.size, {}) for part in parts)
    packed = ops.concatenate([*parts, graph.constant(np.zeros(spare), buckets.dtype)])
    graph.outputs = dict([(outputs[0][0], packed), *outputs[count:]])
    return graph


def _update_graph(optimizer: Optimizer, buckets: GradientBuckets) -> Graph:
    """From the gradient of one rank's buckets to their new params."""
    graph, shape, dtype = Graph("update"), buckets.shape[::2], buckets.dtype
    states = [graph.state(name, shape, dtype) for name in (replica.PARAMS, *optimizer.slots)]
    gradient = graph.input(replica.GRADIENT, shape, dtype) * graph.input(replica.SCALE, (), dtype)
    scalars = {name: graph.input(name, (), dtype) for name in optimizer.scalars(0)}
    updated = optimizer.update(states[0], gradient, states[1:], scalars)
    for state, value in zip(states, updated, strict=True):
        graph.update(state, value)
    graph.set_outputs(updated[0])
    return graph
