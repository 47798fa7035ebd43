"""Timing a mesh's join, and proving it exact: by itself, and under a split product."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.ir import Array, DType, Graph, Value, apply
from shoal.mesh.collectives.all_reduce import open_join, time_joins
from shoal.mesh.coordinator import Mesh
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.mesh.transport import messages as m
from shoal.ops.all_reduce import AllReduce
from shoal.plan.partition.tensor_parallel import deal
from shoal.plan.placement import RankGroup
from shoal.system import require_memory

OUTPUTS, INPUTS = 4096, 1536
TOLERANCE = 1e-4
"""Both absolute, and relative to the reference."""

_ALIGNMENT = 32
_ROWS = 4
"""Different rows in a row use each half of the staging twice, so a stale one would show."""


@dataclass(frozen=True)
class AllReduceBench:
    passed: bool
    """Whether every rank's sums have the very bits of the host's."""
    us_per_join: float
    """The slowest rank's mean."""
    through: str
    wrong_ranks: list[int]


@dataclass(frozen=True)
class MatmulCheck:
    passed: bool
    ranges: list[tuple[int, int]]
    ranks_identical: bool
    within_tolerance: bool
    same_argmax: bool
    error: float
    """The largest difference from the unsplit product."""


def bench_all_reduce(mesh: Mesh, width: int, repetitions: int) -> AllReduceBench:
    crew, rows = mesh.crew, rows_for(mesh.world, width)
    team = crew.form_team(range(mesh.world), rows[0, 0].nbytes)
    crew.ring += 1
    join = open_join(crew.group, team, crew.ring, crew.memory)
    for rank in crew.workers:
        crew.ask(rank, m.TimeJoin(team, crew.ring, repetitions), {"rows": rows[rank]})
    times = [time_joins(join, rows[0], repetitions), *(crew.answer(x, m.JoinTime) for x in crew.workers)]
    return judge_join(rows, times, "shared memory" if team.shares_memory else "messages")


def require_room(world: int, width: int) -> None:
    require_memory(4 * world * _ROWS * width * DType.float32.itemsize, f"a join of {width} numbers")


def rows_for(world: int, width: int) -> Array:
    """Of such unlike sizes that a sum in any other order has other bits."""
    require_room(world, width)
    rng = np.random.default_rng(0)
    return np.exp(4 * rng.standard_normal((world, _ROWS, width), np.float32)) - 1


def judge_join(rows: Array, times: Sequence[m.JoinTime], through: str) -> AllReduceBench:
    sums = functools.reduce(np.add, rows)
    expected = hashlib.sha256(sums.tobytes() + sums[-1].tobytes()).hexdigest()
    wrong = [rank for rank, each in enumerate(times) if each.digest != expected]
    return AllReduceBench(not wrong, 1e6 * max(each.seconds for each in times), through, wrong)


class ShardedMatmul:
    """A bfloat16 matrix by a vector, with a range of the inputs for each rank."""

    def __init__(self, world: int) -> None:
        rng, bfloat16 = np.random.default_rng(0), DType.bfloat16.numpy
        self._matrix = (rng.standard_normal((OUTPUTS, INPUTS), np.float32) / INPUTS**0.5).astype(bfloat16)
        self.inputs = {"x": rng.standard_normal(INPUTS, np.float32).astype(bfloat16)}
        counts = (_ALIGNMENT * blocks for blocks in deal(INPUTS // _ALIGNMENT, [1] * world))
        self.ranges = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))

    def term(self, rank: int) -> Value:
        """The rank's float32 term of the product, in a graph of its own."""
        graph, (start, stop) = Graph(f"product, shard {rank}"), self.ranges[rank]
        with graph.building("mesh bench"):
            x = graph.input("x", INPUTS, DType.bfloat16)[start:stop]
            matrix = graph.param(
                "matrix", (OUTPUTS, stop - start), DType.bfloat16, self._matrix[:, start:stop]
            )
            return x.astype(DType.float32) @ matrix.astype(DType.float32).T

    def judge(self, results: Array) -> MatmulCheck:
        """`results` has a row for each rank. The unsplit product is the host's, in float64."""
        reference = self._matrix.astype(np.float64) @ self.inputs["x"].astype(np.float64)
        errors = np.abs(results - reference)
        verdicts = (
            all(row.tobytes() == results[0].tobytes() for row in results),
            bool((errors <= TOLERANCE + TOLERANCE * np.abs(reference)).all()),
            bool((results.argmax(1) == reference.argmax()).all()),
        )
        return MatmulCheck(all(verdicts), self.ranges, *verdicts, float(errors.max()))


def check_matmul(mesh: Mesh) -> MatmulCheck:
    product, ranks = ShardedMatmul(mesh.world), range(mesh.world)

    def shard(rank: int) -> Graph:
        """A second join, to which each rank gives only its own row, brings all their results to the first."""
        own = apply(AllReduce(0), product.term(rank))
        row = ops.pad(own[None], [(rank, mesh.world - 1 - rank), (0, 0)], constant_values=-0.0)
        own.graph.set_outputs(results=apply(AllReduce(1), row))
        return own.graph

    shards, team = [shard(rank) for rank in ranks], RankGroup(tuple(ranks))
    pipeline = Pipeline(mesh.crew, [Stage(shards[0])], None, [team], divide=lambda graph, shares: shards)
    return product.judge(pipeline.run(product.inputs)[0])
