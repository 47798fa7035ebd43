"""Runs the cases of `group_cases.py` on MPI and on both ZeroMQ topologies. The star spans two hosts."""

import json
import runpy
import sys
from pathlib import Path

import mesh_processes
import numpy as np
import pytest

from shoal import ShoalError, mesh

PROGRAM = str(Path(__file__).with_name("group_cases.py"))
WORLD = 3


@pytest.fixture(scope="module", params=["mpi", "mpi in chunks", "star", "mesh"])
def failures(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, PROGRAM, str(folder)]
    with mesh_processes.processes() as start:
        if "mpi" in request.param:
            line, environment = mesh_processes.under_mpi(WORLD, [*command, "{}"])
            limit = {} if request.param == "mpi" else {"MAX_MPI_CALL_BYTES": 40_000}
            ranks = [start(line, environment | limit)]
        else:
            peers = mesh_processes.free_addresses(WORLD if request.param == "mesh" else 1)
            options = {"world": WORLD, "peers": peers, "token": mesh_processes.TOKEN}
            hosts = {"LAST_RANK_ON_ANOTHER_HOST": 1} if request.param == "star" else {}
            ranks = [start([*command, json.dumps(options | {"rank": rank})], hosts) for rank in range(WORLD)]
        for rank in ranks:
            rank.finish()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(WORLD)]


@pytest.mark.parametrize("case", runpy.run_path(PROGRAM)["CASES"])
def test_case(failures, case):
    assert [rank[case] for rank in failures] == [None] * WORLD


def test_a_rank_that_never_closes_still_delivers_its_last_message(start):
    options = {"peers": mesh_processes.free_addresses(1), "token": mesh_processes.TOKEN}
    program = f"from shoal import mesh; mesh.process_group(2, 1, **{options}).send(range(10**6), 0)"
    sender = start([sys.executable, "-c", program])
    with mesh.process_group(2, 0, **options) as group:
        assert group.recv(1)[-1] == 10**6 - 1
    sender.finish()


def test_a_rank_that_is_killed_between_shared_collectives_is_named_and_leaves_no_memory(start):
    options = {"peers": mesh_processes.free_addresses(1), "token": mesh_processes.TOKEN}
    program = f"""
import os, signal
from shoal import mesh
mesh.process_group(2, 1, **{options}).all_reduce([1.0] * 10**5)
os.kill(os.getpid(), signal.SIGKILL)
"""
    start([sys.executable, "-c", program])
    with (
        pytest.raises(ShoalError, match=r"rank 1 \(.*\) is lost"),
        mesh.process_group(2, 0, **options) as group,
    ):
        assert (group.all_reduce([1.0] * 10**5) == 2).all()
        secrets = [outbox.memory.secret for outbox in group._outboxes.values()]
        group.barrier()
    assert len(secrets) == 2 and not any(x in Path("/proc/self/maps").read_text() for x in secrets)


def test_a_world_of_one_needs_no_network():
    with mesh.process_group(1) as group:
        assert group.all_reduce([1.0, 2.0], "mean").tolist() == [1, 2]
        assert group.all_gather(np.int8(3)).tolist() == [3]
    with pytest.raises(ShoalError, match="closed"):
        group.barrier()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "stopped: ZeroDivisionError"),
        ("sys.exit()", "has left"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "is lost: it was silent"),
    ],
)
def test_under_mpi_a_rank_that_misses_a_reduction_ends_the_job(start, fault, message):
    program = f"""
import os, signal, sys
from shoal import mesh
from shoal.mesh.collectives import mpi
mpi._MAX_MISSED_HEARTBEATS = 8
group = mesh.process_group()
if group.rank == 1:
    {fault}
print("reduced", group.all_reduce(1.0))
"""
    job = start(*mesh_processes.under_mpi(2, [sys.executable, "-c", program]))
    assert "rank 1" in job.expect(message)
    assert "reduced" not in job.finish(status=None)
