"""The placements that are worth comparing, for any number of machines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from shoal.plan.placement import Objective, Placement, RankGroup
from shoal.plan.placement_cost import Predictor

_FEW = 3
"""So many machines, besides rank 0, are tried in every order."""
_LARGEST_TEAM = 64
_GROWTH = 1.04
"""Pipelines that differ less in length differ less than the planner's margin in speed."""


class Search:
    def __init__(self, predictor: Predictor, objective: Objective) -> None:
        self._predictor, self._objective, self._machines = predictor, objective, predictor.cluster.machines

    def single(self, ranks: Sequence[int]) -> Iterator[Placement]:
        return (self._predictor.placement([RankGroup((rank,), (1.0,))], []) for rank in ranks)

    def pipeline(self, ranks: Sequence[int]) -> Iterator[Placement]:
        for order in self._orders(ranks, every=True):
            yield from self._prefixes([RankGroup((rank,)) for rank in order])

    def tensor(self, ranks: Sequence[int]) -> Iterator[Placement]:
        members = {
            tuple(sorted(order[:size])): None
            for order in self._orders(self._teaming(ranks))
            for size in _team_sizes(len(order))
        }
        for each in members:
            yield self.team(RankGroup(each))

    def mix(self, ranks: Sequence[int]) -> Iterator[Placement]:
        """Teams of each size, and a team on each host."""
        groupings: dict[tuple[RankGroup, ...], None] = {}
        for order in self._orders(self._teaming(ranks))[:2]:
            for size in _team_sizes(len(order) - 1):
                groupings[tuple(RankGroup(order[at : at + size]) for at in range(0, len(order), size))] = None
            hosts: dict[str | int, list[int]] = {}
            for rank in order:
                hosts.setdefault(self._machines[rank].host or rank, []).append(rank)
            groupings[tuple(RankGroup(tuple(together[:_LARGEST_TEAM])) for together in hosts.values())] = None
        for teams in groupings:
            if 1 < len(teams) < sum(len(team.ranks) for team in teams):
                yield from (x for x in self._prefixes(teams) if x.strategy == "mix")

    def team(self, team: RankGroup) -> Placement:
        """The whole model on one team."""
        predictor = self._predictor
        placement = predictor.placement([predictor.with_shares(team, whole_model=True)], [])
        if placement.fits:
            return placement
        return predictor.placement([predictor.with_shares(team, by_memory=True)], [])

    def balanced(self, teams: Sequence[RankGroup]) -> Placement | None:
        """A pipeline of all these teams. Each gets a layer with its cache if it can, or else a product."""
        predictor = self._predictor
        for landmarks, shared in itertools.product(
            [*predictor.profile.landmarks(), None], self._sharings(teams)
        ):
            *_, cuts = predictor.cuts(shared, "throughput", landmarks)
            if cuts:
                return predictor.placement(shared, cuts)
        return None

    def _prefixes(self, teams: Sequence[RankGroup]) -> Iterator[Placement]:
        """Pipelines of the first two teams, the first three and so on, while more might help."""
        predictor = self._predictor
        for shared in self._sharings(teams[: predictor.profile.stretches]):
            least, best_count, last_count = math.inf, len(shared), 0
            for count, cuts in enumerate(predictor.cuts(shared, self._objective), 1):
                if cuts and (count >= _GROWTH * last_count or count == len(shared)):
                    yield (placement := predictor.placement(shared[:count], cuts))
                    last_count, seconds = count, placement.seconds(self._objective) or math.inf
                    if seconds * _GROWTH < least:
                        least, best_count = seconds, count
                if count > 2 * best_count + _FEW:
                    break

    def _sharings(self, teams: Sequence[RankGroup]) -> list[tuple[RankGroup, ...]]:
        """The teams with shares by speed, and then with shares by memory, if those differ."""
        with_shares = self._predictor.with_shares
        ways = (
            tuple(with_shares(team, by_memory=by_memory) for team in teams) for by_memory in (False, True)
        )
        return list(dict.fromkeys(ways))

    def _teaming(self, ranks: Sequence[int]) -> list[int]:
        able = [rank for rank in ranks if self._machines[rank].teams]
        return able if len(able) > 1 and self._predictor.profile.joins else []

    def _orders(self, ranks: Sequence[int], *, every: bool = False) -> list[tuple[int, ...]]:
        """The likeliest to help come first, by one measure or another. Rank 0 leads, or is left out."""
        predictor, others = self._predictor, [rank for rank in ranks if rank]
        typical = float(predictor.profile.crossing.mean())
        measures = (
            lambda rank: predictor.alone_seconds(rank),
            lambda rank: predictor.link(0, rank).seconds(typical),
            lambda rank: -self._machines[rank].memory,
        )
        orders = [tuple(sorted(others, key=measure)) for measure in measures]
        if every and len(others) <= _FEW:
            orders += itertools.permutations(others)
        led = [(0, *order) for order in orders] if 0 in ranks else []
        return list(dict.fromkeys(order for order in [*led, *orders] if len(order) > 1))


def _team_sizes(most: int) -> list[int]:
    sizes = (2, 3, 4, 5, 6, 8, 12, 16, 32, min(most, _LARGEST_TEAM))
    return sorted({size for size in sizes if 1 < size <= most})
