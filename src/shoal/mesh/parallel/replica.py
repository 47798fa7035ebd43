"""One rank of a data-parallel job: it unpacks the job, and feeds its own rows to the training loop."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.formats.files import PathLike
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.control.weight_cache import SharedFolders, bytes_of
from shoal.mesh.transport.messages import LoadJob, RankReport, Tensors
from shoal.ops.random import derive_keys
from shoal.session import Session
from shoal.train.loop import fit
from shoal.train.random import KEY_INPUT
from shoal.train.samplers import DistributedSampler
from shoal.train.sharded_step import WEIGHT, ShardedStep
from shoal.train.trainer import Metrics, Trainer, distribute, worker_trainer

MODEL, SLOTS, DATA, CONSTANTS = "model/", "slots/", "data/", "constants/"
SCALARS = "scalars"
"""The tensors of a job go by these names and prefixes."""


class Replica:
    def __init__(
        self,
        group: ProcessGroup,
        session: Session,
        shares: SharedFolders,
        graph: Graph,
        job: LoadJob,
        tensors: Tensors,
    ) -> None:
        self._name, self._job, self._device = group.names[group.rank], job, session.device
        self._scalars = tensors[SCALARS]
        self._key = graph.inputs[KEY_INPUT].type if KEY_INPUT in graph.inputs else None
        self._sampler, self._samples = DistributedSampler(job.rows, job.batch_size, job.seed), 0
        self._data = _section(tensors, DATA)
        for name, uri in job.data.items():
            if len(column := shares.resolve(uri)) != job.rows:
                raise ShoalError(f"{uri} has {len(column)} rows here, and {job.rows} at the coordinator")
            self._data[name] = column[slice(*job.share)]
        # A graph lasts until the cycle collector runs, and a view would keep the whole message with it.
        constants = {name: x.copy() for name, x in _section(tensors, CONSTANTS).items()}
        update, slots = shoal_file.deserialize(job.update, constants), _section(tensors, SLOTS)
        params, states = ({x: tensors[MODEL + x] for x in names} for names in (job.trained, job.states))
        self._sharded = ShardedStep(group, session, graph, update, params, states, slots, job.clip_norm)

    def train(
        self,
        trainer: Trainer | None = None,
        checkpoint: PathLike | None = "",
        on_step: Callable[[int, Metrics], object] | None = None,
    ) -> RankReport:
        """Run the job. The coordinator passes its Trainer and its checkpoint's path.

        A worker takes part in each save by sending its shard of the optimizer state, and opens no file.
        """
        job, sharded = self._job, self._sharded
        trainer = trainer or worker_trainer(self._scalars_at, job.scalars, sharded.buckets.dtype)
        distribute(trainer, sharded, job.steps[0])
        path, every = (checkpoint, job.checkpoint_every) if job.checkpoint_every else (None, 1)
        with sharded.on_device():
            fit(trainer, self._batch, job.steps[1], checkpoint=path, checkpoint_every=every, on_step=on_step)
        digest = hashlib.sha256()
        for name in sharded.model:
            digest.update(bytes_of(sharded.get_state(name)).data)
        losses: list[float | None] = [*sharded.losses] or [None]
        compute, communication = sharded.seconds.values()
        summary = self._samples, losses[0], losses[-1], compute, communication
        return RankReport(self._name, self._device, *summary, digest.hexdigest())

    def _scalars_at(self, step: int) -> dict[str, float]:
        return dict(zip(self._job.scalars, self._scalars[step - self._job.steps[0]].tolist()))

    def _batch(self, index: int) -> dict[str, Any]:
        """The rows of a batch that this rank holds, with their weight and their random keys."""
        (start, stop), whole = self._job.share, self._sampler(index)
        rows = whole[(start <= whole) & (whole < stop)]
        self._samples += len(rows)
        batch: dict[str, Any] = {WEIGHT: len(rows) / len(whole)}
        if self._key is not None and len(rows):
            # A key for each row gives the same draws with any number of ranks. One key is the first row's.
            keyed_rows = rows if self._key.ndim else rows[0]
            batch[KEY_INPUT] = derive_keys(self._job.seed, index * self._job.rows + keyed_rows)
        return batch | {name: column[rows - start] for name, column in self._data.items()}


def _section(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
