"""The part of a training step that is spread over a process group: data parallelism with a sharded optimizer.

Every rank computes gradients for its own rows. Each bucket of them is reduce-scattered to its owner, which
alone holds the optimizer state for those params, updates them, and all-gathers the result. So the replicas
keep the same bits however their devices round.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast

import numpy as np

from shoal import ops
from shoal.backends import device_traits
from shoal.ir import Array, Graph, TensorType
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.train.optimizers import Optimizer
from shoal.train.step_graphs import SCALARS, StepGraphs, clip_factor, slot_name, widest_float

if TYPE_CHECKING:
    from shoal.backends.cuda.arrays import CudaArrays

WEIGHT = "batch/weight"
"""The entry of a rank's batch that gives its fraction of the whole batch's rows."""
_PARAMS, _GRADIENT, _SCALE = "model/params", "model/gradient", "model/scale"
_LARGEST_BUCKET = 1 << 20


class Collectives(Protocol):
    """What training needs of `mesh.ProcessGroup`."""

    rank: int
    world: int

    def all_reduce(self, array: Any) -> Array: ...
    def reduce_scatter(self, array: Any) -> Array: ...
    def all_gather(self, array: Any) -> Array: ...
    def gather_into(self, gathered: Array, array: Array) -> None: ...
    def broadcast(self, array: Any) -> Array: ...


class GradientBuckets:
    """Tensors end to end in an array of [rounds, world, bucket], of which rank r owns `[:, r]`."""

    def __init__(self, types: Mapping[str, TensorType], world: int) -> None:
        self._shapes = {name: tensor.shape_at({}) for name, tensor in types.items()}
        self._ends = list(itertools.accumulate(map(math.prod, self._shapes.values())))
        self.dtype = widest_float(types)
        rounds = max(-(-self._ends[-1] // (world * _LARGEST_BUCKET)), 1)
        self.shape = rounds, world, max(-(-self._ends[-1] // (world * rounds)), 1)

    def packed(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.zeros(self.shape, self.dtype.numpy)
        for name, view in self.views(flat).items():
            view[...] = arrays[name]
        return flat

    def views(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat.reshape(-1), self._ends)
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts)}

    def gradient_graph(self, graphs: StepGraphs) -> Graph:
        """Its first output is all the gradients, weighted and end to end, so the host has nothing to copy."""
        graph, count = graphs.gradient(), len(graphs.params)
        outputs, weight = list(graph.outputs.items()), graph.input(WEIGHT, (), self.dtype)
        parts = [(gradient * weight).reshape(-1) for _, gradient in outputs[:count]]
        padding = graph.constant(np.zeros(math.prod(self.shape) - self._ends[-1]), self.dtype)
        graph.outputs = dict([(outputs[0][0], ops.concatenate([*parts, padding])), *outputs[count:]])
        return graph

    def update_graph(self, optimizer: Optimizer) -> Graph:
        """From the gradient of one rank's buckets to their new params."""
        graph, shape, dtype = Graph("update"), self.shape[::2], self.dtype
        states = [graph.state(name, shape, dtype) for name in (_PARAMS, *optimizer.slots)]
        gradient = graph.input(_GRADIENT, shape, dtype) * graph.input(_SCALE, (), dtype)
        scalars = {name: graph.input(name, (), dtype) for name in optimizer.scalars(0)}
        updated = optimizer.update(states[0], gradient, states[1:], scalars)
        for state, value in zip(states, updated, strict=True):
            graph.update(state, value)
        graph.set_outputs(updated[0])
        return graph


class ShardedStep:
    """One rank's copy of the model and its shard of the optimizer state. All ranks make the same calls.

    `gradient` and `update` are the graphs that `GradientBuckets` builds. To a Trainer this object stands in
    for the update Program, which is why it has `run`, `outputs` and `get_state`.
    """

    outputs: ClassVar[dict[str, TensorType]] = {}

    def __init__(
        self,
        group: Collectives,
        session: Session,
        gradient: Graph,
        update: Graph,
        params: Mapping[str, Array],
        states: Mapping[str, Array],
        slot_shards: Mapping[str, Array],
        clip_norm: float | None,
    ) -> None:
        self.group, self._clip_norm, self._session = group, clip_norm, session
        self.buckets = GradientBuckets({name: gradient.inputs[name].type for name in params}, group.world)
        self._params = self.buckets.packed(params)
        self.model = self.buckets.views(self._params) | dict(states)
        self._states, self._slots = list(states), sorted(slot_shards)
        self._metrics = list(gradient.outputs)[1 + len(states) :]
        self._run: Callable[[Program, dict[str, Any]], list[Array]] = Program.run
        self._gradient, self._update = session.compile(gradient), session.compile(update)
        for name, shard in {_PARAMS: self._params[:, group.rank], **slot_shards}.items():
            self._update.set_state(name, shard)
        self.seconds = {"compute": 0.0, "communication": 0.0}
        self.losses: list[float] = []
        """The first and the latest loss on this rank's own rows."""

    def on_device(self) -> contextlib.AbstractContextManager[None]:
        """If the collectives can carry every rank's device arrays, params and gradients stay on the GPUs."""
        if not self.group.all_gather(np.array(device_traits(self._session.device).gpu_collectives)).all():
            return contextlib.nullcontext()
        arrays = cast("CudaArrays", self._session.backend.arrays)
        # NumPy's functions dispatch to CuPy for such arrays, so the rest of this class serves both kinds.
        self._params, self._run = arrays.put(self._params, "holding the params"), Program.run_on_device
        self.model |= self.buckets.views(self._params)
        return arrays.card.active()

    def reduce_gradients(self, batch: dict[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
        """From this rank's part of a batch, the whole batch's metrics and the inputs of `run`."""
        group, weight = self.group, batch[WEIGHT]
        with self._timing("compute"):
            gradients, states, own_metrics = self._differentiate(batch)
        with self._timing("communication"):
            owned = [group.reduce_scatter(buckets) for buckets in gradients]
            gradient = np.concatenate(owned) if owned[1:] else owned[0]
            squares = float(np.einsum("ij,ij->", gradient, gradient)) if self._clip_norm else 0
            *totals, squares = group.all_reduce(
                np.array([*(weight * x for x in own_metrics), squares], np.float64)
            ).tolist()
            self.model |= {name: self._merged(x, weight) for name, x in zip(self._states, states)}
        metrics, scale = dict(zip(self._metrics, totals)), 1.0
        if self._clip_norm:
            metrics["gradient_norm"] = math.sqrt(squares)
            scale = clip_factor(metrics["gradient_norm"], self._clip_norm)
        return metrics, {_GRADIENT: gradient, _SCALE: np.array(scale, gradient.dtype)}

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Update this rank's shard of the params, and gather the other ranks' shards."""
        with self._timing("compute"):
            (updated,) = self._run(self._update, {key.removeprefix(SCALARS): x for key, x in inputs.items()})
        with self._timing("communication"):
            for buckets, own in zip(self._params, updated):
                self.group.gather_into(buckets, own)
        return []

    def get_state(self, name: str) -> Array:
        """A param or a state of the model, on the host."""
        return _on_host(self.model[name])

    def gather_slots(self) -> dict[str, Array]:
        """The whole optimizer state, under the names that a checkpoint gives it."""
        slots: dict[str, Array] = {}
        with self._timing("communication"):
            for slot in self._slots:
                flat = np.stack(list(map(self.group.all_gather, self._update.get_state(slot))))
                slots |= {slot_name(slot, name): x for name, x in self.buckets.views(flat).items()}
        return slots

    def _differentiate(self, batch: dict[str, Any]) -> tuple[Array, list[Array], list[float]]:
        """This rank's weighted gradients, its new states and its metrics."""
        if not batch[WEIGHT]:
            states = [self.model[name] for name in self._states]
            return np.zeros_like(self._params), states, [0.0] * len(self._metrics)
        weight = {WEIGHT: np.array(batch[WEIGHT], self._params.dtype)}
        packed, *others = self._run(self._gradient, batch | weight | self.model)
        outputs, count = list(map(_on_host, others)), len(self._states)
        metrics = list(map(float, outputs[count:]))
        self.losses[1:] = metrics[:1]
        return packed.reshape(self._params.shape), outputs[:count], metrics

    def _merged(self, state: Array, weight: float) -> Array:
        """A running statistic becomes the ranks' weighted mean, and a counter or a flag their largest."""
        if state.dtype.kind in "biu":
            return np.asarray(self.group.all_gather(state).max(0))
        mean = self.group.all_reduce(state.astype(np.float64) * weight)
        return self.group.broadcast(mean).astype(state.dtype)

    @contextlib.contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started


def _on_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray | np.generic) else array.get())
