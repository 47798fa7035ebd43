"""Process groups whose arrays are on cards. Rank 0 is this process, and rank 1 runs this file."""

import contextlib
import runpy
import sys
from pathlib import Path

import emulated_gpus
import meshes
import numpy as np
import pytest
from support import assert_close

from shoal import ShoalError, mesh


def collectives(group, cupy):
    """Each result is on the card, and is what the same call gives on the host."""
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
def pair(card, ending):
    (address,) = meshes.free_addresses(1)
    with meshes.processes() as start:
        paths = {
            "PYTHONPATH": f"{emulated_gpus.environment()['PYTHONPATH']}:{Path(emulated_gpus.__file__).parent}"
        }
        other = start([sys.executable, __file__, address, card, ending], paths)
        with mesh.process_group(2, 0, peers=address, token=meshes.TOKEN) as group:
            yield group
        other.finish()


@pytest.mark.parametrize(("card", "through_nccl"), [(1, 5), (0, 0)])
def test_nccl_is_used_between_cards_and_the_host_within_one(cupy, card, through_nccl):
    with pair(card, "closes") as group:
        collectives(group, cupy)
    assert cupy.cuda.streams.counts["collectives"] == through_nccl


def test_a_rank_that_dies_within_a_collective_is_an_error(cupy):
    with pytest.raises(ShoalError, match="rank 1"), pair(1, "dies") as group:
        group.all_reduce(cupy.asarray(np.ones(3, "f")))
    assert cupy.cuda.streams.counts["collectives"] == 1
    assert cupy.asarray(np.ones(1)).get() == 1


def test_training_on_two_cards_matches_one_process(cupy, tmp_path):
    cases = runpy.run_path(str(Path(emulated_gpus.__file__).with_name("mesh") / "test_data_parallel.py"))
    job = cases["make_job"](steps=4, checkpoint=tmp_path / "checkpoint")
    (address,) = meshes.free_addresses(1)
    with meshes.processes() as start:
        options = [f"--peers={address}", f"--token={meshes.TOKEN}", "--device=cuda:1"]
        start([*meshes.SHOAL, "node", *options], emulated_gpus.environment())
        with mesh.connect(2, peers=address, token=meshes.TOKEN, device="cuda:0") as ranks:
            report = ranks.train(job)
    assert report.replicas_agree and cupy.cuda.streams.counts["collectives"] == 2 * job.steps
    assert_close(list(report.params.values()), list(cases["on_one_process"](job).params.values()), 1e-4)


if __name__ == "__main__":
    import os
    import time

    import cupy
    from cupy.cuda import nccl

    def die(communicator, *arguments):
        """Not before rank 0 has begun the collective."""
        while not (communicator._folder / "0-0").exists():
            time.sleep(0.01)
        os._exit(0)

    _, address, card, ending = sys.argv
    if ending == "dies":
        nccl.NcclCommunicator.allReduce = die
    with cupy.cuda.Device(int(card)), mesh.process_group(2, 1, peers=address, token=meshes.TOKEN) as group:
        collectives(group, cupy) if ending == "closes" else group.all_reduce(cupy.asarray(np.ones(3, "f")))
