"""One rank's part in data-parallel training. The coordinator runs it too.

Every rank works out gradients for its own rows. Each bucket of them is summed at its owner, which alone
updates those params and sends them out. So replicas keep the same bits however their devices round.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.ir import Array, Graph
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.control.weight_cache import SharedFolders, bytes_of
from shoal.mesh.parallel.sampler import DistributedSampler, GradientBuckets
from shoal.mesh.transport.messages import LoadJob, RankReport, Tensors
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.train.random import KEY_INPUT, derived_key
from shoal.train.trainer import Metrics, require_finite

MODEL, SLOTS, DATA, CONSTANTS = "model/", "slots/", "data/", "constants/"
SCALARS = "scalars"
"""The tensors of a job go by these names and prefixes."""
PARAMS, GRADIENT, SCALE = "model/params", "model/gradient", "model/scale"
"""The update graph has these, besides a state for each slot and an input for each scalar."""
WEIGHT = "batch/weight"
"""The input by which the gradient graph scales its gradients."""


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
        self._group, self._job, self._device = group, job, session.device
        self._scalars, self._order = tensors[SCALARS], DistributedSampler(job.rows, job.batch_size, job.seed)
        self._data = _section(tensors, DATA)
        for name, uri in job.data.items():
            if len(column := shares.resolve(uri)) != job.rows:
                raise ShoalError(f"{uri} has {len(column)} rows here, and {job.rows} at the coordinator")
            self._data[name] = column[slice(*job.share)]
        self._buckets = GradientBuckets({name: graph.inputs[name].type for name in job.trained}, group.world)
        model = _section(tensors, MODEL)
        self._params = self._buckets.packed(model)
        self._model = self._buckets.views(self._params) | {name: model[name] for name in job.states}
        self._run: Callable[[Program, Tensors], list[Array]] = Program.run
        self._gradient = session.compile(graph)
        self._metrics = list(graph.outputs)[1 + len(job.states) :]
        # A graph lasts until the cycle collector runs, and a view would keep the whole message with it.
        constants = {name: x.copy() for name, x in _section(tensors, CONSTANTS).items()}
        self._update = session.compile(shoal_file.assemble(job.update, constants))
        self._slots = sorted(_section(tensors, SLOTS))
        self._update.set_state(PARAMS, self._params[:, group.rank])
        for slot in self._slots:
            self._update.set_state(slot, tensors[SLOTS + slot])
        self._seconds = {"compute": 0.0, "communication": 0.0}
        self._samples = 0
        self._losses: list[float] = []

    @property
    def model(self) -> Tensors:
        return {name: _on_host(x) for name, x in self._model.items()}

    def train(
        self,
        record: Callable[[int, Metrics], object] = lambda step, metrics: None,
        save: Callable[[int, dict[str, Tensors]], object] = lambda step, slots: None,
    ) -> RankReport:
        """`record` gets the metrics of each step's whole batch, and `save` each slot of each param."""
        first, last = self._job.steps
        with self._on_cards():
            for step in range(first, last):
                record(step + 1, self._step(step))
                if (every := self._job.checkpoint_every) and ((step + 1) % every == 0 or step + 1 == last):
                    save(step + 1, {slot: self._gathered(slot) for slot in self._slots})
        digest = hashlib.sha256()
        for array in self.model.values():
            digest.update(bytes_of(array).data)
        losses: list[float | None] = [*self._losses] or [None]
        name, (computing, communicating) = self._group.names[self._group.rank], self._seconds.values()
        return RankReport(
            name,
            self._device,
            self._samples,
            losses[0],
            losses[-1],
            computing,
            communicating,
            digest.hexdigest(),
        )

    def _on_cards(self) -> contextlib.AbstractContextManager[None]:
        """If every rank has a card, params and gradients stay there. NumPy hands such arrays to CuPy."""
        family, _, index = self._device.partition(":")
        if not self._group.all_gather(np.array(family in ("cuda", "rocm"))).all():
            return contextlib.nullcontext()
        from shoal.backends.cuda import arrays_on

        arrays, self._run = arrays_on(int(index), False), Program.run_on_device
        self._params = arrays.put(self._params, "holding the params")
        self._model |= self._buckets.views(self._params)
        return arrays.card.active()

    def _step(self, step: int) -> Metrics:
        group, job = self._group, self._job
        scalars = dict(zip(job.scalars, self._scalars[step - job.steps[0]].tolist()))
        with self._timing("compute"):
            weight, gradients, states, own_metrics = self._differentiate(step)
        with self._timing("communication"):
            owned = [group.reduce_scatter(buckets) for buckets in gradients]
            gradient = np.concatenate(owned) if owned[1:] else owned[0]
            squares = float(np.einsum("ij,ij->", gradient, gradient)) if job.clip_norm else 0
            *totals, squares = group.all_reduce(
                np.array([*(weight * x for x in own_metrics), squares], np.float64)
            ).tolist()
            self._model |= {name: self._merged(state, weight) for name, state in states.items()}
        metrics = dict(zip(self._metrics, totals)) | {"learning_rate": scalars["learning_rate"]}
        scale = 1.0
        if job.clip_norm:
            metrics["gradient_norm"] = math.sqrt(squares)
            scale = job.clip_norm / max(metrics["gradient_norm"], job.clip_norm)
        require_finite(metrics, step + 1)
        with self._timing("compute"):
            numbers = {name: np.array(x, gradient.dtype) for name, x in (scalars | {SCALE: scale}).items()}
            (updated,) = self._run(self._update, numbers | {GRADIENT: gradient})
        with self._timing("communication"):
            for buckets, own in zip(self._params, updated):
                group.gather_into(buckets, own)
        return metrics

    def _differentiate(self, step: int) -> tuple[float, Array, Tensors, list[float]]:
        """This rank's part of the batch, its gradients weighted by that, its new states and its metrics."""
        (start, stop), batch = self._job.share, self._order(step)
        rows = batch[(start <= batch) & (batch < stop)]
        if not len(rows):
            states = {name: self._model[name] for name in self._job.states}
            return 0.0, np.zeros_like(self._params), states, [0.0] * len(self._metrics)
        weight = len(rows) / len(batch)
        inputs = {name: column[rows - start] for name, column in self._data.items()}
        inputs[WEIGHT] = np.array(weight, self._params.dtype)
        packed, *others = self._run(self._gradient, self._keys(step, rows) | inputs | self._model)
        gradients, outputs = packed.reshape(self._params.shape), map(_on_host, others)
        states, metrics = dict(zip(self._job.states, outputs)), list(map(float, outputs))
        self._samples += len(rows)
        self._losses[1:] = metrics[:1]
        return weight, gradients, states, metrics

    def _keys(self, step: int, rows: Array) -> Tensors:
        """With a key for each row, the draws are the same in any world. A single key is the rank's own."""
        if (wanted := self._gradient.inputs.get(KEY_INPUT)) is None:
            return {}
        places = step * self._job.rows + rows
        keys = [derived_key(self._job.seed, place) for place in places[: None if wanted.ndim else 1].tolist()]
        return {KEY_INPUT: np.array(keys if wanted.ndim else keys[0], np.int64)}

    def _merged(self, state: Array, weight: float) -> Array:
        """A running statistic becomes the ranks' weighted mean, and a counter or a flag their largest."""
        if state.dtype.kind in "biu":
            return np.asarray(self._group.all_gather(state).max(0))
        return self._group.broadcast(self._group.all_reduce(state.astype(np.float64) * weight)).astype(
            state.dtype
        )

    def _gathered(self, slot: str) -> Tensors:
        with self._timing("communication"):
            return self._buckets.views(
                np.stack(list(map(self._group.all_gather, self._update.get_state(slot))))
            )

    @contextlib.contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started


def _on_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray | np.generic) else array.get())


def _section(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
