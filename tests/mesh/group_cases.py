"""The test cases that every engine must pass. Each rank runs this file, and writes its failures as JSON."""

import functools
import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

from shoal import ShoalError, mesh
from shoal.ir import DType
from shoal.mesh.collectives import all_to_all
from shoal.mesh.collectives.all_reduce import MessageAllReduce

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}
SHAPES = [(), (0,), (2,), (7, 3)]
TWO_HOSTS = os.environ.get("LAST_RANK_ON_ANOTHER_HOST")


def all_arrays(group, shape, dtype="float32"):
    numbers = np.random.default_rng(0).integers(0, 30, (group.world, *shape)) * group.world
    return numbers.astype(DType(dtype).numpy)


def assert_equal(actual, expected):
    assert isinstance(actual, np.ndarray) and actual.flags.writeable
    np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


def case_messages_keep_their_order_and_stay_apart_from_collectives(group):
    others = [rank for rank in range(group.world) if rank != group.rank]
    for rank in others:
        group.send(array := np.full(3, group.rank), rank)
        array[:] = -1
        group.send(np.arange(400_000, dtype=np.float32)[::-1] + rank, rank)
    group.barrier()
    for rank in reversed(others):
        assert_equal(group.recv(rank), np.full(3, rank))
        assert_equal(group.recv(rank), np.arange(400_000, dtype=np.float32)[::-1] + group.rank)


def case_broadcast_from_each_root(group):
    for root in range(group.world):
        for shape in SHAPES:
            array = all_arrays(group, shape, "bfloat16")[root]
            assert_equal(group.broadcast(array if group.rank == root else None, root), array)


def case_all_reduce_and_reduce_scatter(group):
    for dtype in ("float32", "float64", "float16", "bfloat16", "int8", "uint32", "int64"):
        for op in REDUCTIONS if "float" in dtype else ("sum", "max", "min"):
            for shape in SHAPES:
                arrays = all_arrays(group, shape, dtype)
                exact = arrays.astype(np.float64 if "float" in dtype else np.int64)
                expected = np.asarray(REDUCTIONS[op](exact, 0)).astype(arrays.dtype)
                assert_equal(group.all_reduce(arrays[group.rank], op), expected)
                if shape:
                    local = np.array_split(expected, group.world)[group.rank]
                    assert_equal(group.reduce_scatter(arrays[group.rank], op), local)


def case_a_large_broadcast_and_a_large_max_with_nans(group):
    arrays = np.random.default_rng(0).standard_normal((group.world, 100_000), np.float32)
    arrays[arrays > 3] = np.nan
    assert_equal(group.broadcast(arrays[group.rank], 1), arrays[1])
    assert_equal(group.all_reduce(arrays[group.rank], "max"), arrays.max(0))


def case_a_large_sum_has_the_same_bits_everywhere(group):
    arrays = np.random.default_rng(0).standard_normal((group.world, 300_001), np.float32)
    total = group.all_reduce(arrays[group.rank])
    np.testing.assert_allclose(total, arrays.sum(0, np.float64), atol=1e-5)
    assert (group.all_gather(total) == total).all()


def case_large_arrays_of_growing_sizes_are_added_in_the_order_of_the_ranks(group):
    for size in (20_000, 70_001, 70_001, 5, 0, 400_003):
        arrays = np.exp(4 * np.random.default_rng(size).standard_normal((group.world, size), np.float32))
        local = np.array_split(functools.reduce(np.add, arrays), group.world)[group.rank]
        assert_equal(group.reduce_scatter(arrays[group.rank]), local)
        assert_equal(group.all_gather(arrays[group.rank, ::-1]), arrays[:, ::-1])
    if group.engine == "zmq":
        sharing = {0, 1} if TWO_HOSTS else {0, 1, 2}
        assert group._readers == (sharing - {group.rank} if group.rank in sharing else set())


def case_the_message_all_reduce_recovers_after_a_rank_aborts_a_run(group):
    all_reduce = MessageAllReduce(group, range(group.world), 1)
    with pytest.raises(ShoalError, match=r"^(rank 1 .*: )?no more"), all_reduce.running(2):
        if group.rank == 1:
            raise ShoalError("no more")
        all_reduce(np.ones(9, np.float32))
    with all_reduce.running(100):
        for seed, size in enumerate((9, 9, 0, 70_001, 70_001, 70_001, 3)):
            rows = np.exp(4 * np.random.default_rng(seed).standard_normal((group.world, size)))
            assert_equal(all_reduce(rows[group.rank]), functools.reduce(np.add, rows))


def case_a_nan_on_any_rank_survives(group):
    local = np.where(np.arange(group.world + 1) == group.rank, np.nan, 1.0)
    for op in ("max", "min"):
        assert_equal(group.all_reduce(local, op), [*[np.nan] * group.world, 1.0])
        assert np.isnan(group.reduce_scatter(local[:-1], op)).all()


def case_all_gather(group):
    for dtype in ("bool", "bfloat16", "int64"):
        for shape in SHAPES:
            arrays = [x.T for x in all_arrays(group, shape, dtype)]
            assert_equal(group.all_gather(arrays[group.rank]), arrays)


def case_a_barrier_waits_for_the_last_rank(group):
    folder = Path(sys.argv[1])
    if group.rank:
        group.recv(group.rank - 1)
    (folder / f"arrived-{group.rank}").touch()
    if group.rank + 1 < group.world:
        group.send(0, group.rank + 1)
    group.barrier()
    assert len(list(folder.glob("arrived-*"))) == group.world


def case_calls_that_differ_fail_on_every_rank(group):
    odd = group.rank == 1
    for call in (
        lambda: group.all_reduce(np.ones(3 + odd)),
        lambda: group.all_reduce(np.ones(3), "max" if odd else "sum"),
        lambda: group.barrier() if odd else group.all_gather(1),
    ):
        with pytest.raises(ShoalError, match="every rank must make the same calls"):
            call()
    assert_equal(group.all_reduce(np.int64(1)), np.int64(group.world))


def case_bad_arguments_raise_clear_errors(group):
    for call, message in (
        (lambda: group.all_reduce([1], "mean"), "cannot take the mean of int64"),
        (lambda: group.all_reduce([1], "product"), "op must be one of"),
        (lambda: group.reduce_scatter(1.0), "a scalar has none"),
        (lambda: group.send(1, group.world), "there is no rank"),
        (lambda: group.recv(group.rank), "with itself"),
    ):
        with pytest.raises(ShoalError, match=message):
            call()


def case_waiting_for_a_rank_that_has_left_is_an_error(group):
    if group.rank == 0:
        for call in [lambda: group.recv(1), group.barrier][: 1 + (group.engine == "zmq")]:
            with pytest.raises(ShoalError, match=r"rank 1 \(.*\) has left"):
                call()


def limit_mpi(max_bytes):
    """Make MPI calls fail above `max_bytes`, to emulate the 32-bit count limit with small arrays."""
    from mpi4py import MPI

    from shoal.mesh.collectives import mpi

    def checked(name):
        def call(self, *arguments, **options):
            for buffer in (x[0] if isinstance(x, list) else x for x in arguments):
                assert getattr(buffer, "nbytes", 0) <= max_bytes, f"{name} of {buffer.nbytes} bytes"
            return getattr(MPI.Intracomm, name)(self, *arguments, **options)

        return call

    calls = ("Isend", "Irecv", "Recv", "Bcast", "Allreduce", "Allgather", "Alltoallv")
    limited = type("Limited", (MPI.Intracomm,), {name: checked(name) for name in calls})
    MPI.COMM_WORLD, mpi._MAX_CALL_BYTES = limited(MPI.COMM_WORLD), max_bytes  # duplicates keep the subclass


CASES = {
    name.removeprefix("case_"): case for name, case in dict(globals()).items() if name.startswith("case_")
}

if __name__ == "__main__":
    failures = {}
    if max_bytes := os.environ.get("MAX_MPI_CALL_BYTES"):
        limit_mpi(int(max_bytes))
    if TWO_HOSTS and json.loads(sys.argv[2])["rank"] == 2:
        all_to_all.host_identity = lambda: "elsewhere"
    with mesh.process_group(**json.loads(sys.argv[2])) as group:
        for name, case in CASES.items():
            try:
                failures[name] = case(group)
            except BaseException:
                failures[name] = traceback.format_exc()
    Path(sys.argv[1], f"rank-{group.rank}.json").write_text(json.dumps(failures))
