"""The shard chooser, which decides whether to split one matmul or convolution over workers, and how."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoal.ir import Factor, Node
from shoal.plan.cost.cost_model import CostModel, OpCost, UnknownCost, op_seconds
from shoal.plan.cost.hardware import GIGA, LOCAL_LINK, DeviceProfile, LinkProfile, why_left_out
from shoal.plan.partition.op_sharding import OpShard, OpSharding, shardable_factors, unit_count
from shoal.system import format_bytes

_GEMM_AXES: dict[str | None, int] = {"rows": 0, "batch": 0, "k": 1, "columns": 2, "channels": 2}
"""The index in (M, K, N) of the matmul dimension that each named sharding factor divides."""
_TILE, _MIN_TILES = 16, 16
"""Shard sizes are multiples of a register tile, provided that each worker can get `_MIN_TILES` tiles."""
_MAX_CANDIDATE_SIZES = 1 << 14
"""The most shard sizes to consider. A longer axis is split in coarser steps, to bound the chooser's
memory."""
_BISECTION_STEPS = 48


class ShardWorker(NamedTuple):
    """A device that can compute a shard. The first worker is local: operands start and results end there."""

    device: DeviceProfile
    memory: int
    link: LinkProfile = LOCAL_LINK
    holds_weights: bool = True
    """Whether the worker has its weights before the run. If not, the time to send them is counted."""


class ShardDecision(NamedTuple):
    """The shard chooser's decision for one op, with the predicted times and the workers that it left out."""

    sharding: OpSharding | None
    """How the op is sharded, or None if it runs unsharded on the local device."""
    reason: str
    seconds: float | None = None
    local_seconds: float | None = None
    left_out: Mapping[int, str] = {}

    def report(self, ranks: Sequence[int]) -> dict[str, Any]:
        split, shards = (self.sharding.factor.name, self.sharding.shards) if self.sharding else (None, ())
        return {
            "split": split,
            "pieces": [{"rank": ranks[worker], "units": units} for worker, units in shards],
            "seconds": self.seconds,
            "home_seconds": self.local_seconds,
            "reason": self.reason,
            "left_out": [{"rank": ranks[worker], "reason": why} for worker, why in self.left_out.items()],
        }


def choose_sharding(node: Node, model: CostModel, workers: Sequence[ShardWorker]) -> ShardDecision:
    """Shard an op only if that is strictly faster than the local device alone, or is needed to fit."""
    left_out = {index: why for index, x in enumerate(workers) if (why := why_left_out(x.device, x.link))}
    try:
        if not (factors := shardable_factors(node)) or not (costs := model.op_costs(node)):
            raise UnknownCost(f"{node.op.name} is not a matmul or a convolution with work to do")
        if 0 in left_out:
            raise UnknownCost(f"there is nothing to compare with on the local machine, as {left_out[0]}")
    except UnknownCost as reason:
        return ShardDecision(None, f"It is not sharded: {reason}.", left_out=left_out)
    rankable = {index: worker for index, worker in enumerate(workers) if index not in left_out}
    cost, local = costs[0], workers[0]
    needed = cost.nbytes + model.unread_bytes(node)
    local_seconds, fits = op_seconds(cost, local.device), needed <= local.memory
    options = [_ShardSizer(node, cost, model, factor).best(rankable) for factor in factors]
    best = min(filter(None, options), key=lambda option: option[0], default=None)
    shortage = f"it needs {format_bytes(needed)}, and the local device has {format_bytes(local.memory)}"
    if best is None or (fits and not best[0] < local_seconds):
        why = "no split is faster" if len(rankable) > 1 else "no other worker can be ranked"
        why = why if fits else f"{shortage}, but no split fits either"
        left_out |= {index: "it would gain nothing" for index in rankable if index}
        return ShardDecision(None, f"It is not sharded: {why}.", local_seconds, local_seconds, left_out)
    seconds, sharding = best
    used = {shard.worker for shard in sharding.shards}
    left_out |= dict.fromkeys(rankable.keys() - used, "the others finish before its shard would")
    why = f"that is {local_seconds / seconds:.2f} times as fast" if fits else shortage
    action = f"is split by {sharding.factor.name}" if len(used) > 1 else "moves whole to another worker"
    return ShardDecision(sharding, f"It {action}: {why}.", seconds, local_seconds, left_out)


class _ShardSizer:
    """Finds how many units of one sharding factor each worker should get, so that the op ends soonest."""

    def __init__(self, node: Node, cost: OpCost, model: CostModel, factor: Factor) -> None:
        self._cost, self._factor, self._units = cost, factor, model.evaluate(unit_count(node, factor))
        self._operands = [
            (model.stored_bytes(x), axis is not None, model.is_weight(x))
            for x, axis in zip(node.inputs, factor.operands)
        ]
        self._result_bytes = model.evaluate(node.outputs[0].type.nbytes)
        self._unread_bytes = model.unread_bytes(node)

    def best(self, workers: dict[int, ShardWorker]) -> tuple[float, OpSharding] | None:
        """The fastest sharding and its time, or None if none fits or the local worker should do it all.

        It bisects for the earliest deadline by which the shards that the workers can finish cover the op.
        """
        step = _TILE if self._units >= _TILE * _MIN_TILES * len(workers) else 1
        step *= self._units // (step * _MAX_CANDIDATE_SIZES) + 1
        sizes = [*range(step, self._units, step), self._units] if self._units else []
        times = {index: functools.cache(functools.partial(self._seconds, x)) for index, x in workers.items()}
        fitting = {
            index: sizes[: bisect.bisect_right(sizes, float(x.memory), key=lambda n: sum(self._bytes(n)))]
            for index, x in workers.items()
        }

        def units_by(deadline: float) -> dict[int, int]:
            ends = {index: bisect.bisect_right(x, deadline, key=times[index]) for index, x in fitting.items()}
            return {index: fitting[index][end - 1] for index, end in ends.items() if end}

        low, high = 0.0, 2 * max((times[index](x[-1]) for index, x in fitting.items() if x), default=0)
        if not sizes or sum(units_by(high).values()) < self._units:
            return None
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if sum(units_by(middle).values()) >= self._units else (middle, high)
        shards, remaining = [], self._units
        for index, capacity in sorted(units_by(high).items(), key=lambda pair: -pair[1]):
            if units := min(capacity, remaining):
                shards.append(OpShard(index, units))
                remaining -= units
        if [shard.worker for shard in shards] == [0]:
            return None
        # The local device ends one run to send out the operands, and combines the results in its next run.
        moved, local = sum(self._bytes(shard.units)[1] for shard in shards), workers[0].device
        combine = local.dispatch_seconds + moved / local.gigabytes_per_second / GIGA
        slowest = max(times[index](units) for index, units in shards)
        return slowest + local.run_overhead(moved) + combine, OpSharding(self._factor, tuple(sorted(shards)))

    def _bytes(self, units: int) -> tuple[float, float]:
        """The bytes of a shard's weights, and the bytes of its activations: its other operands and result."""
        fraction = units / self._units
        sizes = [(size * (fraction if sharded else 1), weight) for size, sharded, weight in self._operands]
        weights = sum(nbytes for nbytes, is_weight in sizes if is_weight)
        result = self._result_bytes * (1 if self._factor.result is None else fraction)
        return weights, sum(nbytes for nbytes, _ in sizes) - weights + result

    def _seconds(self, worker: ShardWorker, units: int) -> float:
        """The time to send a shard's operands to a worker, compute the shard, and get the result back."""
        cost, fraction, (weights, moved) = self._cost, units / self._units, self._bytes(units)
        m, k, n = (
            max(round(size * fraction), 1) if axis == _GEMM_AXES[self._factor.name] else size
            for axis, size in enumerate(cost.shape)
        )
        nbytes = weights + moved - self._unread_bytes * fraction
        shard = cost._replace(flops_each=cost.flops_each * fraction, nbytes=nbytes, shape=(m, k, n))
        moved += 0 if worker.holds_weights else weights
        transfer = worker.link.seconds(moved) + worker.link.latency_seconds
        return transfer + worker.device.run_overhead(moved) + op_seconds(shard, worker.device)
