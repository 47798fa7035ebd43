"""The optimizers SGD and AdamW, each written as graph code that updates one param."""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Self

from shoal import ops
from shoal.ir import Value
from shoal.train.argument_checks import checked_number
from shoal.train.schedules import Schedule


class Optimizer(abc.ABC):
    """The base class of optimizers. The learning rate is a number, or a function of the step count."""

    slots: tuple[str, ...] = ()
    """The names of the state tensors that the optimizer keeps for each param, such as momentum. They start as
    zeros of the param's shape. Checkpoints store the tensors under these names, so the names never change."""

    def __init__(self, learning_rate: float | Schedule) -> None:
        self._learning_rate = learning_rate
        self._rate(0)

    @abc.abstractmethod
    def update(
        self, param: Value, gradient: Value, slots: Sequence[Value], scalars: Mapping[str, Value]
    ) -> tuple[Value, ...]:
        """Build one param's update, and return the new param followed by the new value of each slot."""

    def scalars(self, step: int) -> dict[str, float]:
        """The values that vary by step, such as the learning rate, which `update` receives as `scalars`.

        The host computes them in float64, and passes them to the compiled step as inputs.
        """
        return {"learning_rate": self._rate(step)}

    def with_rate(self, learning_rate: Schedule) -> Self:
        """A copy of the optimizer with another learning-rate schedule."""
        changed = copy.copy(self)
        changed._learning_rate = learning_rate
        return changed

    def _rate(self, step: int) -> float:
        rate = self._learning_rate(step) if callable(self._learning_rate) else self._learning_rate
        return checked_number(type(self).__name__, "the learning rate", rate)


class SGD(Optimizer):
    """Stochastic gradient descent: v = momentum * v + gradient, then param -= learning_rate * v."""

    def __init__(self, learning_rate: float | Schedule, momentum: float = 0.0) -> None:
        super().__init__(learning_rate)
        self._momentum = checked_number("SGD", "momentum", momentum, below=1)
        self.slots = ("velocity",) if momentum else ()

    def update(
        self, param: Value, gradient: Value, slots: Sequence[Value], scalars: Mapping[str, Value]
    ) -> tuple[Value, ...]:
        if not slots:
            return (param - scalars["learning_rate"] * gradient,)
        velocity = self._momentum * slots[0] + gradient
        return param - scalars["learning_rate"] * velocity, velocity


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`."""

    slots = ("mean", "mean_square")

    def __init__(
        self,
        learning_rate: float | Schedule,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(learning_rate)
        self._beta1 = checked_number("AdamW", "beta1", beta1, below=1)
        self._beta2 = checked_number("AdamW", "beta2", beta2, below=1)
        self._eps = checked_number("AdamW", "eps", eps)
        self._weight_decay = checked_number("AdamW", "weight_decay", weight_decay)

    def scalars(self, step: int) -> dict[str, float]:
        rate = self._rate(step)
        return {
            "learning_rate": rate,
            "kept": 1 - rate * self._weight_decay,
            "mean_scale": rate / (1 - self._beta1 ** (step + 1)),
            "square_scale": 1 / (1 - self._beta2 ** (step + 1)),
        }

    def update(
        self, param: Value, gradient: Value, slots: Sequence[Value], scalars: Mapping[str, Value]
    ) -> tuple[Value, ...]:
        mean = self._beta1 * slots[0] + (1 - self._beta1) * gradient
        mean_square = self._beta2 * slots[1] + (1 - self._beta2) * (gradient * gradient)
        change = scalars["mean_scale"] * mean / (ops.sqrt(scalars["square_scale"] * mean_square) + self._eps)
        return scalars["kept"] * param - change, mean, mean_square


_STORED_NAMES: dict[type[Optimizer], str] = {SGD: "SGD", AdamW: "AdamW"}


def stored_name(optimizer: Optimizer) -> str:
    """An optimizer's name in checkpoints. A user's class, even a subclass of AdamW, goes by its own name."""
    return _STORED_NAMES.get(type(optimizer), type(optimizer).__name__)
