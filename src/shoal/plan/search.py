"""Generates the candidate placements that the planner compares, for any number of machines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from shoal.plan.placement import Objective, Placement, RankGroup
from shoal.plan.placement_cost import PlacementCostModel

_MAX_PERMUTED_RANKS = 3
"""With up to this many machines besides rank 0, pipelines are tried in every order of the machines."""
_MAX_GROUP_SIZE = 64
"""The most ranks in a tensor-parallel group that the search proposes."""
_MIN_GROWTH = 1.04
"""Each pipeline tried is at least this many times as long as the last. Pipelines that are closer in length
differ in speed by less than the planner's margin."""
_EXTRA_STAGES = 3
"""The search for longer pipelines stops this many stages past twice the best length found so far."""


class PlacementSearch:
    """Yields candidate placements. Each of the planner's `STRATEGIES` is the method of the same name."""

    def __init__(self, model: PlacementCostModel, objective: Objective) -> None:
        self._model, self._objective, self._machines = model, objective, model.cluster.machines

    def single(self, ranks: Sequence[int]) -> Iterator[Placement]:
        return (self._model.predict([RankGroup((rank,), (1.0,))], []) for rank in ranks)

    def pipeline(self, ranks: Sequence[int]) -> Iterator[Placement]:
        for order in self._orders(ranks, permute=True):
            yield from self._growing_pipelines([RankGroup((rank,)) for rank in order])

    def tensor(self, ranks: Sequence[int]) -> Iterator[Placement]:
        groups = dict.fromkeys(
            RankGroup(tuple(sorted(order[:size])))
            for order in self._tensor_parallel_orders(ranks)
            for size in _group_sizes(len(order))
        )
        return map(self.one_stage, groups)

    def mix(self, ranks: Sequence[int]) -> Iterator[Placement]:
        """Yield pipelines of tensor-parallel groups, with groups of each size or with one group per host."""
        groupings = []
        for order in self._tensor_parallel_orders(ranks)[:2]:
            for size in _group_sizes(len(order) - 1):
                groupings.append(tuple(RankGroup(order[at : at + size]) for at in range(0, len(order), size)))
            by_host: dict[str | int, list[int]] = {}
            for rank in order:
                by_host.setdefault(self._machines[rank].host or rank, []).append(rank)
            groupings.append(tuple(RankGroup(tuple(x[:_MAX_GROUP_SIZE])) for x in by_host.values()))
        for groups in dict.fromkeys(groupings):
            if 1 < len(groups) < sum(len(group.ranks) for group in groups):
                yield from (x for x in self._growing_pipelines(groups) if x.strategy == "mix")

    def one_stage(self, group: RankGroup) -> Placement:
        """Place the whole model on one group, with shares by speed, or by memory if those do not fit."""
        model = self._model
        placement = model.predict([model.with_shares(group, capped=True)], [])
        return placement if placement.fits else model.predict([model.with_shares(group, by_memory=True)], [])

    def balanced_pipeline(self, groups: Sequence[RankGroup]) -> Placement | None:
        """A pipeline that uses every one of these groups, or None if no cuts fit in their memory.

        If possible each stage gets a layer with its KV cache, and failing that at least one matmul.
        """
        requirements = [*self._model.profile.state_and_matmul_counts(), None]
        for counts, with_shares in itertools.product(requirements, self._share_options(groups)):
            *_, cuts = self._model.best_cuts(with_shares, "throughput", counts)
            if cuts:
                return self._model.predict(with_shares, cuts)
        return None

    def _growing_pipelines(self, groups: Sequence[RankGroup]) -> Iterator[Placement]:
        """Yield pipelines of the first two groups, the first three and so on, while more stages may help."""
        for with_shares in self._share_options(groups[: self._model.profile.num_segments]):
            best_seconds, best_length, last_length = math.inf, len(with_shares), 0
            for length, cuts in enumerate(self._model.best_cuts(with_shares, self._objective), 1):
                if cuts and (length >= _MIN_GROWTH * last_length or length == len(with_shares)):
                    yield (placement := self._model.predict(with_shares[:length], cuts))
                    last_length, seconds = length, placement.seconds(self._objective) or math.inf
                    if seconds * _MIN_GROWTH < best_seconds:
                        best_seconds, best_length = seconds, length
                if length > 2 * best_length + _EXTRA_STAGES:
                    break

    def _share_options(self, groups: Sequence[RankGroup]) -> list[list[RankGroup]]:
        """The groups with their ranks' shares set by speed, and then set by memory, if that differs."""
        by_speed = [self._model.with_shares(group) for group in groups]
        by_memory = [self._model.with_shares(group, by_memory=True) for group in groups]
        return [by_speed] if by_speed == by_memory else [by_speed, by_memory]

    def _tensor_parallel_orders(self, ranks: Sequence[int]) -> list[tuple[int, ...]]:
        """Orders of the ranks that support tensor parallelism, or none if the graph has nothing to shard."""
        orders = self._orders([rank for rank in ranks if self._machines[rank].teams])
        return orders if orders and self._model.profile.regions else []

    def _orders(self, ranks: Sequence[int], *, permute: bool = False) -> list[tuple[int, ...]]:
        """Orders of the ranks, best first by compute speed, by link speed or by memory.

        Rank 0 comes first or is left out. With `permute`, a few ranks are also tried in every other order.
        """
        model, others = self._model, [rank for rank in ranks if rank]
        typical_bytes = float(model.profile.cut_bytes.mean())
        orders = [
            tuple(sorted(others, key=model.whole_graph_seconds)),
            tuple(sorted(others, key=lambda rank: model.link(0, rank).seconds(typical_bytes))),
            tuple(sorted(others, key=lambda rank: -self._machines[rank].memory)),
        ]
        if permute and len(others) <= _MAX_PERMUTED_RANKS:
            orders += itertools.permutations(others)
        with_rank_0 = [(0, *order) for order in orders] if 0 in ranks else []
        return list(dict.fromkeys(order for order in [*with_rank_0, *orders] if len(order) > 1))


def _group_sizes(limit: int) -> list[int]:
    sizes = (2, 3, 4, 5, 6, 8, 12, 16, 32, min(limit, _MAX_GROUP_SIZE))
    return sorted({size for size in sizes if 1 < size <= limit})
