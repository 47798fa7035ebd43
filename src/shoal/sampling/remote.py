"""Sampling on a pipeline's last stage, so that a few tokens cross the network in place of their logits.

The stage keeps a copy of each sequence's sampler, and draws exactly what the coordinator's would.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.sampling.sampler import Pick, Sampler, SamplerState


@dataclass
class PickOrder:
    """What to do with one sequence's rows of a step's logits."""

    rows: int
    key: int | None = None
    """The sequence's sampler. Without one, the rows are sent back as they are."""
    state: SamplerState | None = None
    """The sampler, the first time that its key is used."""
    draft: list[int] = field(default_factory=list)
    follows: int | None = None
    """If the step was started before the previous one's result, the token that it assumes came last."""


@dataclass
class PickOrders:
    orders: list[PickOrder]
    ended: list[int]
    """The keys of the samplers that are no longer needed."""


@dataclass
class Picked:
    picks: list[Pick]
    error: str | None = None


class RemoteSamplers:
    """A last stage's samplers."""

    def __init__(self) -> None:
        self._samplers: dict[int, Sampler] = {}
        self._last_tokens: dict[int, int | None] = {}
        """For each key, the token from the latest step's last row, or None if sampling stopped before."""

    def pick(self, request: PickOrders, forward: Callable[[], Array]) -> tuple[list[Picked], Array]:
        """Compute a step's logits and sample. Return what was picked, and the rows that are to be sent back.

        A step that rests on a guess which has proved wrong is not computed.
        """
        for key in request.ended:
            self._samplers.pop(key, None)
            self._last_tokens.pop(key, None)
        for order in request.orders:
            if order.key is not None and order.follows not in (None, self._last_tokens.get(order.key)):
                self._last_tokens[order.key] = None
                return [], np.empty((0, 0), np.float32)
        logits, start = forward(), 0
        picked, returned = [], [logits[:0]]
        for order in request.orders:
            rows, start = logits[start : start + order.rows], start + order.rows
            picked.append(Picked([]) if order.key is None else self._pick(order.key, order, rows))
            returned += [rows] * (order.key is None)
        return picked, np.concatenate(returned)

    def _pick(self, key: int, order: PickOrder, logits: Array) -> Picked:
        picked = Picked([])
        try:
            if order.state:
                self._samplers[key] = Sampler.restore(order.state)
            for row, guess in zip(logits, [*order.draft, None]):
                picked.picks.append(self._samplers[key].pick(row))
                if picked.picks[-1].token != guess:
                    break
        except ShoalError as error:
            picked.error = str(error)
        self._last_tokens[key] = picked.picks[-1].token if len(picked.picks) == len(logits) > 0 else None
        return picked
