"""The benchmark behind `shoal mesh bench`, which times the all-reduce and checks it for exactness.

The all-reduce is checked alone, and also as the last step of a row-parallel matmul.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.ir import Array, DType, Graph, Value, apply
from shoal.mesh.collectives.all_reduce import open_all_reduce, time_all_reduce
from shoal.mesh.coordinator import Mesh
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.mesh.transport import messages as m
from shoal.ops.all_reduce import AllReduce
from shoal.plan.partition.tensor_parallel import split_units
from shoal.plan.placement import RankGroup
from shoal.system import require_memory

OUT_FEATURES, IN_FEATURES = 4096, 1536
TOLERANCE = 1e-4
"""The absolute and the relative tolerance of the sharded matmul against the float64 reference."""

_ALIGNMENT = 32
_NUM_ROWS = 4
"""Four different operands in succession use each half of the staging buffer twice, exposing stale data."""


@dataclass(frozen=True)
class AllReduceBench:
    """The result of the all-reduce benchmark. The field names are keys of the command's JSON output."""

    passed: bool
    """Whether every rank's sums are bit-identical to NumPy's sum in rank order."""
    us_per_join: float
    """The mean microseconds per all-reduce on the slowest rank."""
    through: str
    """The transport that the all-reduce used: shared memory, messages or peer copies between GPUs."""
    wrong_ranks: list[int]


@dataclass(frozen=True)
class MatmulCheck:
    """The result of checking a row-parallel matmul. The field names are keys of the command's JSON output."""

    passed: bool
    ranges: list[tuple[int, int]]
    """Each rank's half-open range of the matmul's K dimension."""
    ranks_identical: bool
    within_tolerance: bool
    same_argmax: bool
    error: float
    """The largest absolute difference from the unsharded matmul in float64."""


def bench_all_reduce(mesh: Mesh, width: int, repetitions: int) -> AllReduceBench:
    """Time and verify an all-reduce of `width` float32 values among all ranks of a mesh."""
    client, rows = mesh.client, make_operands(mesh.world, width)
    tp_group = client.create_tp_group(range(mesh.world), rows[0, 0].nbytes)
    client.pipeline_id += 1
    all_reduce = open_all_reduce(client.group, tp_group, client.pipeline_id, client.shared_memory)
    for rank in client.workers:
        client.request(rank, m.TimeAllReduce(tp_group, client.pipeline_id, repetitions), {"rows": rows[rank]})
    timings = [time_all_reduce(all_reduce, rows[0], repetitions)]
    timings += [client.wait_reply(rank, m.AllReduceTiming) for rank in client.workers]
    return verify_all_reduce(rows, timings, "shared memory" if tp_group.shares_memory else "messages")


def require_bench_memory(world: int, width: int) -> None:
    require_memory(4 * world * _NUM_ROWS * width * DType.float32.itemsize, f"an all-reduce of {width} values")


def make_operands(world: int, width: int) -> Array:
    """Return test operands for each rank, whose magnitudes vary so much that summation order changes bits."""
    require_bench_memory(world, width)
    rng = np.random.default_rng(0)
    return np.exp(4 * rng.standard_normal((world, _NUM_ROWS, width), np.float32)) - 1


def verify_all_reduce(rows: Array, timings: Sequence[m.AllReduceTiming], through: str) -> AllReduceBench:
    """Compare each rank's hash of its sums with the hash of the expected sums."""
    sums = functools.reduce(np.add, rows)
    expected = hashlib.sha256(sums.tobytes() + sums[-1].tobytes()).hexdigest()
    wrong = [rank for rank, timing in enumerate(timings) if timing.digest != expected]
    return AllReduceBench(not wrong, 1e6 * max(timing.seconds for timing in timings), through, wrong)


class ShardedMatmul:
    """A row-parallel bfloat16 GEMV for testing, in which each rank gets one range of the K dimension."""

    def __init__(self, world: int) -> None:
        rng, bfloat16 = np.random.default_rng(0), DType.bfloat16.numpy
        matrix = rng.standard_normal((OUT_FEATURES, IN_FEATURES), np.float32) / IN_FEATURES**0.5
        self._matrix = matrix.astype(bfloat16)
        self.inputs = {"x": rng.standard_normal(IN_FEATURES, np.float32).astype(bfloat16)}
        counts = (_ALIGNMENT * blocks for blocks in split_units(IN_FEATURES // _ALIGNMENT, [1] * world))
        self.ranges = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))

    def partial_sum(self, rank: int) -> Value:
        """Build a new graph that computes this rank's float32 partial result, and return that value."""
        graph, (start, stop) = Graph(f"matmul, shard {rank}"), self.ranges[rank]
        with graph.building("mesh bench"):
            x = graph.input("x", IN_FEATURES, DType.bfloat16)[start:stop]
            shard = self._matrix[:, start:stop]
            matrix = graph.param("matrix", shard.shape, DType.bfloat16, shard)
            return x.astype(DType.float32) @ matrix.astype(DType.float32).T

    def verify(self, results: Array) -> MatmulCheck:
        """Compare the ranks' results, one per row, with each other and with NumPy's matmul in float64."""
        reference = self._matrix.astype(np.float64) @ self.inputs["x"].astype(np.float64)
        errors = np.abs(results - reference)
        checks = (
            all(row.tobytes() == results[0].tobytes() for row in results),
            bool((errors <= TOLERANCE + TOLERANCE * np.abs(reference)).all()),
            bool((results.argmax(1) == reference.argmax()).all()),
        )
        return MatmulCheck(all(checks), self.ranges, *checks, float(errors.max()))


def check_matmul(mesh: Mesh) -> MatmulCheck:
    """Run a row-parallel matmul on all ranks of a mesh, and verify every rank's result."""
    matmul, ranks = ShardedMatmul(mesh.world), range(mesh.world)

    def shard(rank: int) -> Graph:
        """Build a rank's shard, in which a second, zero-padded all-reduce gathers all ranks' results."""
        total = apply(AllReduce(0), matmul.partial_sum(rank))
        row = ops.pad(total[None], [(rank, mesh.world - 1 - rank), (0, 0)], constant_values=-0.0)
        total.graph.set_outputs(results=apply(AllReduce(1), row))
        return total.graph

    shards, tp_group = list(map(shard, ranks)), RankGroup(tuple(ranks))
    pipeline = Pipeline(
        mesh.client, [Stage(shards[0])], None, [tp_group], shard_fn=lambda graph, shares: shards
    )
    return matmul.verify(pipeline.run(matmul.inputs)[0])
