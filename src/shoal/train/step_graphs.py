"""The graphs of a training step: the whole of it, and its two halves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from shoal import ops
from shoal.ir import Array, DType, Graph, TensorType, Value
from shoal.ir.rewrite import live_nodes, replay
from shoal.ops.operands import argument_error
from shoal.ops.rule_helpers import sum_of
from shoal.system import copy_unchanged
from shoal.train.master_weights import with_master_weights
from shoal.train.optimizers import Optimizer
from shoal.transforms.reverse_mode import grad_with_loss

SCALARS = "optimizer/"
GRADIENTS = "gradient/"

Norm = TypeVar("Norm", float, Value)


def slot_name(slot: str, param: str) -> str:
    """The name under which checkpoints store one of the optimizer's tensors. It never changes."""
    return f"optimizer/{slot}/{param}"


def clip_factor(norm: Norm, clip_norm: float) -> Norm:
    """What gradients with this joint norm are multiplied by, in a graph or on the host."""
    return clip_norm / (ops.maximum(norm, clip_norm) if isinstance(norm, Value) else max(norm, clip_norm))


def widest_float(params: Mapping[str, TensorType]) -> DType:
    return DType.float64 if any(x.dtype is DType.float64 for x in params.values()) else DType.float32


class StepGraphs:
    """Params are packed and fixed within a run, so here the trained ones become states, or inputs.

    Those in 16-bit floats are held as float32 master weights, in which small updates are not rounded away.
    """

    def __init__(
        self,
        graph: Graph,
        optimizer: Optimizer,
        trainable: Iterable[Value | str] | None,
        clip_norm: float | None,
    ) -> None:
        if trainable is None:
            trainable = [name for name, x in graph.params.items() if x.dtype.kind == "f"]
        several = isinstance(trainable, Iterable) and not isinstance(trainable, Value | str)
        chosen: list[Any] = [*trainable] if several else [trainable]
        own = {x: name for name, x in graph.params.items()}
        names: list[Any] = [own.get(item, item) if isinstance(item, Value) else item for item in chosen]
        trained = {name for name in names if isinstance(name, str)}
        self._backward = grad_with_loss(with_master_weights(graph, trained), names)
        self._optimizer, self._clip_norm = optimizer, clip_norm
        names = [item.name if isinstance(item, Value) else item for item in names]
        if not names or not graph.params.keys() >= set(names):
            raise argument_error("Trainer", f"it trains one or more float params, and was given {names}")
        (_, loss), *others = graph.outputs.items()
        if loss.ndim:
            raise argument_error(
                "Trainer", f"the loss is the first output and must be a scalar, and it is {loss.type}"
            )
        self._gradient_outputs = dict(zip(names, list(self._backward.outputs)[len(graph.outputs) :]))
        self._metric_outputs = {"loss": next(iter(graph.outputs))} | {
            name: name for name, x in others if x.ndim == 0 and name != "loss"
        }
        self._seed = list(self._backward.inputs)[-1]
        self.params = {
            name: TensorType(graph.params[name].dtype.widened, graph.params[name].shape) for name in names
        }
        self.model = self.params | {name: x.type for name, x in graph.states.items()}
        """All that the model reads and a step may change."""
        self.held = self.model | {slot: x for name, x in self.params.items() for slot in self._slots(name)}
        self.scalar_dtype = widest_float(self.params)

    def starting_values(self, graph: Graph) -> dict[str, Array]:
        """For each tensor in `held`, the value that it has in the model's graph, or zeros."""
        return {
            name: copy_unchanged(graph.arrays[name], x.dtype.numpy)
            if name in graph.arrays
            else np.zeros(x.shape_at({}), x.dtype.numpy)
            for name, x in self.held.items()
        }

    def whole(self) -> Graph:
        """From a batch and the optimizer's scalars to the metrics, updating the states in `held`."""
        graph = Graph("step")
        held = {name: graph.state(name, x.shape, x.dtype) for name, x in self.held.items()}
        metrics, gradients, updates = self._differentiate(graph, held)
        self._update(graph, metrics, gradients, updates)
        return graph

    def gradient(self) -> Graph:
        """From a batch and the tensors in `model` to the gradients, the new states and the metrics."""
        graph = Graph("gradient")
        model = {name: graph.input(name, x.shape, x.dtype) for name, x in self.model.items()}
        metrics, gradients, updates = self._differentiate(graph, model)
        updates = {name: updates.get(name, x) for name, x in model.items() if name not in self.params}
        graph.set_outputs(*gradients.values(), *updates.values(), **metrics)
        return graph

    def update(self) -> Graph:
        """From gradients and the optimizer's scalars to the metrics, updating the states in `held`."""
        graph = Graph("update")
        for name, x in self.held.items():
            graph.state(name, x.shape, x.dtype)
        gradients = {name: graph.input(GRADIENTS + name, x.shape, x.dtype) for name, x in self.params.items()}
        self._update(graph, {}, gradients, {})
        return graph

    def _slots(self, param: str) -> list[str]:
        return [slot_name(slot, param) for slot in self._optimizer.slots]

    def _differentiate(
        self, graph: Graph, model: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Value], dict[str, Value]]:
        """Build the forward and backward passes. Returns metrics, gradients and the model's new states."""
        backward, translation = self._backward, {}
        for name, x in backward.sources.items():
            if name in model:
                translation[x] = model[name]
            elif name == self._seed:
                translation[x] = graph.constant(1, x.dtype)
            else:
                translation[x] = (graph.input if name in backward.inputs else graph.param)(
                    name, x.shape, x.dtype
                )
        graph.arrays = {name: backward.arrays[name] for name in graph.params}
        graph.defaults = {name: fill for name, fill in backward.defaults.items() if name in graph.inputs}
        graph.requirements |= backward.requirements
        replay(live_nodes(backward.nodes, backward.results), graph, translation)
        outputs = {name: translation[x] for name, x in backward.outputs.items()}
        return (
            {name: outputs[output] for name, output in self._metric_outputs.items()},
            {name: outputs[output] for name, output in self._gradient_outputs.items()},
            {name: translation[x] for name, x in backward.updates.items()},
        )

    def _update(
        self, graph: Graph, metrics: dict[str, Value], gradients: dict[str, Value], updates: dict[str, Value]
    ) -> None:
        """Finish a graph with the optimizer. It changes nothing if the loss or the norm is not finite."""
        scalars = {
            name: graph.input(SCALARS + name, (), self.scalar_dtype) for name in self._optimizer.scalars(0)
        }
        watched = [metrics["loss"]] if metrics else []
        if self._clip_norm is not None:
            norm = metrics["gradient_norm"] = ops.sqrt(sum_of((d * d).sum() for d in gradients.values()))
            scale = clip_factor(norm, self._clip_norm)
            gradients = {name: d * scale.astype(d.dtype) for name, d in gradients.items()}
            watched.append(norm)
        for name, gradient in gradients.items():
            param, slots = graph.states[name], [graph.states[slot] for slot in self._slots(name)]
            narrowed = {key: scalar.astype(param.dtype) for key, scalar in scalars.items()}
            changed = self._optimizer.update(param, gradient, slots, narrowed)
            updates.update(zip([name, *self._slots(name)], changed, strict=True))
        sound = ops.isfinite(sum_of(x.astype(x.dtype.widened) for x in watched)) if watched else None
        for name, value in updates.items():
            state = graph.states[name]
            graph.update(state, value if sound is None else ops.where(sound, value, state))
        graph.set_outputs(**metrics)
