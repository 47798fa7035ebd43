"""The shard chooser: whether to split one matmul or convolution over workers, and how."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shoal.ir import Node
from shoal.plan.cost.cost_model import CostModel, OpCost, UnknownCost, seconds
from shoal.plan.cost.hardware import GIGA, IN_PLACE, DeviceProfile, LinkProfile, why_left_out
from shoal.plan.partition.op_sharding import Piece, Sharding, Split, splits
from shoal.system import format_bytes

_SHAPE_AXES = {"rows": 0, "batch": 0, "k": 1, "columns": 2, "channels": 2}
"""Which of m, k and n each way divides."""
_STEP, _LEAST_STEPS = 16, 16
"""Pieces are whole register tiles, where each worker can have that many of them."""
_MOST_STEPS = 1 << 14
"""A longer axis is dealt in coarser steps, so that choosing takes little memory at any size."""
_HALVINGS = 48


class ShardWorker(NamedTuple):
    """The first worker is the home, where the operands are and where the result must end."""

    device: DeviceProfile
    memory: int
    link: LinkProfile = IN_PLACE
    holds_weights: bool = True
    """Whether its weights are in place before the run. If not, sending them counts."""


@dataclass(frozen=True)
class ShardDecision:
    sharding: Sharding | None
    """None keeps the op whole, at home."""
    reason: str
    seconds: float | None = None
    home_seconds: float | None = None
    left_out: dict[int, str] = field(default_factory=dict)

    def report(self, ranks: Sequence[int]) -> dict[str, Any]:
        way, pieces = (self.sharding.split.way, self.sharding.pieces) if self.sharding else (None, ())
        return {
            "split": way,
            "pieces": [{"rank": ranks[worker], "units": units} for worker, units in pieces],
            "seconds": self.seconds,
            "home_seconds": self.home_seconds,
            "reason": self.reason,
            "left_out": [{"rank": ranks[worker], "reason": why} for worker, why in self.left_out.items()],
        }


def choose(node: Node, pricer: CostModel, workers: Sequence[ShardWorker]) -> ShardDecision:
    """It splits only if that is strictly faster than the home alone, or the home lacks the memory."""
    objections = {number: why_left_out(worker.device, worker.link) for number, worker in enumerate(workers)}
    left_out = {number: reason for number, reason in objections.items() if reason}
    try:
        if not splits(node) or not (works := pricer.works(node)):
            raise UnknownCost(f"{node.op.name} is not a matmul or a convolution with work to do")
        if 0 in left_out:
            raise UnknownCost(f"nothing can be ranked against the home, as {left_out[0]}")
    except UnknownCost as reason:
        return ShardDecision(None, f"It stays local: {reason}.", left_out=left_out)
    ranked = {number: worker for number, worker in enumerate(workers) if number not in left_out}
    home_seconds = seconds(works[0], workers[0].device)
    offers = [_Ways(node, works[0], pricer, split, workers[0]).best(ranked) for split in splits(node)]
    best = min(filter(None, offers), key=lambda offer: offer[0], default=None)
    fits = works[0].nbytes <= workers[0].memory
    needs = f"it needs {format_bytes(works[0].nbytes)}, and the home has {format_bytes(workers[0].memory)}"
    if best is None or (fits and not best[0] < home_seconds):
        why = "no split is faster" if len(ranked) > 1 else "no other worker can be ranked"
        why = why if fits else f"{needs}, but no split fits either"
        left_out |= {number: "it would not pay to use it" for number in ranked if number}
        return ShardDecision(None, f"It stays local: {why}.", home_seconds, home_seconds, left_out)
    took, sharding = best
    used = {piece.worker for piece in sharding.pieces}
    left_out |= dict.fromkeys(ranked.keys() - used, "the others finish before its piece would")
    why = f"that is {home_seconds / took:.2f} times as fast" if fits else needs
    action = f"is split by {sharding.split.way}" if len(used) > 1 else "moves whole to another worker"
    return ShardDecision(sharding, f"It {action}: {why}.", took, home_seconds, left_out)


class _Ways:
    """The ways to deal out the units of one split."""

    def __init__(self, node: Node, work: OpCost, pricer: CostModel, split: Split, home: ShardWorker) -> None:
        self._work, self._split, self._home, self._units = work, split, home, pricer.count(split.units)
        self._operands = [
            (pricer.stored_bytes(x), axis is not None, pricer.is_weight(x))
            for x, axis in zip(node.inputs, split.operand_axes)
        ]
        self._result = pricer.count(node.outputs[0].type.nbytes)

    def best(self, workers: dict[int, ShardWorker]) -> tuple[float, Sharding] | None:
        """The shortest deadline by which the workers' pieces add up to the whole, found by halving."""
        step = _STEP if self._units >= _STEP * _LEAST_STEPS * len(workers) else 1
        step *= self._units // (step * _MOST_STEPS) + 1
        counts = [*range(step, self._units, step), self._units] if self._units else []
        times = {
            number: functools.cache(functools.partial(self._seconds, x)) for number, x in workers.items()
        }
        room = {
            number: counts[: bisect.bisect_right(counts, float(x.memory), key=self._bytes)]
            for number, x in workers.items()
        }

        def done_by(deadline: float) -> dict[int, int]:
            ends = {number: bisect.bisect_right(x, deadline, key=times[number]) for number, x in room.items()}
            return {number: room[number][end - 1] for number, end in ends.items() if end}

        early, late = 0.0, 2 * max((times[number](x[-1]) for number, x in room.items() if x), default=0)
        if not counts or sum(done_by(late).values()) < self._units:
            return None
        for _ in range(_HALVINGS):
            middle = (early + late) / 2
            early, late = (early, middle) if sum(done_by(middle).values()) >= self._units else (middle, late)
        pieces, left = [], self._units
        for number, most in sorted(done_by(late).items(), key=lambda pair: -pair[1]):
            pieces += [Piece(number, min(most, left))] if left else []
            left -= min(most, left)
        if [piece.worker for piece in pieces] == [0]:
            return None
        slowest = max(times[number](units) for number, units in pieces)
        return slowest + self._gathering(pieces), Sharding(self._split, tuple(sorted(pieces)))

    def _sizes(self, units: int) -> tuple[float, float]:
        """The bytes of a piece's weights, and of its other operands and its result."""
        part = units / self._units
        sizes = [(nbytes * (part if cut else 1), is_weight) for nbytes, cut, is_weight in self._operands]
        weights = sum(nbytes for nbytes, is_weight in sizes if is_weight)
        result = self._result * (1 if self._split.result_axis is None else part)
        return weights, sum(nbytes for nbytes, _ in sizes) - weights + result

    def _bytes(self, units: int) -> float:
        return sum(self._sizes(units))

    def _seconds(self, worker: ShardWorker, units: int) -> float:
        work, part, (weights, moving) = self._work, units / self._units, self._sizes(units)
        m, k, n = (
            max(round(size * part), 1) if axis == _SHAPE_AXES[self._split.way] else size
            for axis, size in enumerate(work.shape)
        )
        piece = work._replace(flops_each=work.flops_each * part, nbytes=weights + moving, shape=(m, k, n))
        moving += 0 if worker.holds_weights else weights
        journey = (
            worker.link.seconds(moving) + worker.link.latency_seconds + worker.device.run_seconds(moving)
        )
        return journey + seconds(piece, worker.device)

    def _gathering(self, pieces: Sequence[Piece]) -> float:
        """The home ends a run, hands out the operands, and puts the results together in the next."""
        moving, device = sum(self._sizes(piece.units)[1] for piece in pieces), self._home.device
        return (
            device.run_seconds(moving) + device.dispatch_seconds + moving / device.gigabytes_per_second / GIGA
        )
