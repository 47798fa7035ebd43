"""Collectives on GPU arrays. Rank 0 is the test process, and rank 1 runs this file as a script."""

import contextlib
import runpy
import sys
from pathlib import Path

import emulated_gpus
import mesh_processes
import numpy as np
import pytest
from testing_utils import assert_close

from shoal import ShoalError, mesh


def check_collectives(group, cupy):
    """Check that each collective on GPU arrays returns a GPU array equal to its result on host arrays."""
    own = np.arange(12).reshape(4, 3) * (group.rank + 1)
    calls = [
        (group.all_reduce, own.astype("f"), "mean"),
        (group.all_reduce, own),
        (group.reduce_scatter, own.astype("d")),
        (group.reduce_scatter, own[:3].astype("int32")),
        (group.all_gather, own.astype("float16")),
        (group.all_reduce, np.float32([np.nan if group.rank else 0, group.rank]), "max"),
        (group.all_reduce, own.astype("float16")),
    ]
    for call, array, *op in calls:
        assert_close(call(cupy.asarray(array.T).T, *op).get(), call(array, *op), 0)
    with pytest.raises(ShoalError, match="every rank must make the same calls"):
        group.all_reduce(cupy.asarray(np.zeros(group.rank + 1)))


@contextlib.contextmanager
def pair(gpu, ending):
    (address,) = mesh_processes.free_addresses(1)
    with mesh_processes.processes() as start:
        path = f"{emulated_gpus.environment()['PYTHONPATH']}:{Path(emulated_gpus.__file__).parent}"
        other = start([sys.executable, __file__, address, gpu, ending], {"PYTHONPATH": path})
        with mesh.process_group(2, 0, peers=address, token=mesh_processes.TOKEN) as group:
            yield group
        other.finish()


@pytest.mark.parametrize(("gpu", "nccl_calls"), [(1, 5), (0, 0)])
def test_collectives_use_nccl_between_gpus_and_the_host_on_one_gpu(cupy, gpu, nccl_calls):
    with pair(gpu, "closes") as group:
        check_collectives(group, cupy)
    assert cupy.cuda.streams.counts["collectives"] == nccl_calls


def test_a_rank_that_dies_within_a_collective_is_an_error(cupy):
    with pytest.raises(ShoalError, match="rank 1"), pair(1, "dies") as group:
        group.all_reduce(cupy.asarray(np.ones(3, "f")))
    assert cupy.cuda.streams.counts["collectives"] == 1
    assert cupy.asarray(np.ones(1)).get() == 1


def test_training_on_two_gpus_matches_one_process(cupy, tmp_path):
    cases = runpy.run_path(str(Path(emulated_gpus.__file__).with_name("mesh") / "test_data_parallel.py"))
    job = cases["make_job"](steps=4, checkpoint=tmp_path / "checkpoint")
    (address,) = mesh_processes.free_addresses(1)
    with mesh_processes.processes() as start:
        options = [f"--peers={address}", f"--token={mesh_processes.TOKEN}", "--device=cuda:1"]
        start([*mesh_processes.SHOAL, "node", *options], emulated_gpus.environment())
        with mesh.connect(2, peers=address, token=mesh_processes.TOKEN, device="cuda:0") as ranks:
            report = ranks.train(job)
    assert report.replicas_agree and cupy.cuda.streams.counts["collectives"] == 2 * job.steps
    assert_close(list(report.params.values()), list(cases["on_one_process"](job).params.values()), 1e-4)


if __name__ == "__main__":
    import os
    import time

    import cupy
    from cupy.cuda import nccl

    def die(communicator, *arguments):
        """Exit this process, but only once rank 0 has entered the collective."""
        while not (communicator._folder / "0-0").exists():
            time.sleep(0.01)
        os._exit(0)

    _, address, gpu, ending = sys.argv
    if ending == "dies":
        nccl.NcclCommunicator.allReduce = die
    with (
        cupy.cuda.Device(int(gpu)),
        mesh.process_group(2, 1, peers=address, token=mesh_processes.TOKEN) as group,
    ):
        check_collectives(group, cupy) if ending == "closes" else group.all_reduce(
            cupy.asarray(np.ones(3, "f"))
        )
