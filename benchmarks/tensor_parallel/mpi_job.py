"""The all-reduce baseline: Open MPI's persistent all-reduce on two ranks, called from Python like Shoal's."""

from __future__ import annotations

import itertools
import time
from typing import Any

import numpy as np
from mpi4py import MPI

from benchmarks.mesh.timed_rounds import serve_rounds
from benchmarks.tensor_parallel import ALL_REDUCES, WIDTH
from shoal.mesh.diagnostics.all_reduce_bench import make_operands

_WARM_UP = 200
_POLL_SECONDS = 0.02

world = MPI.COMM_WORLD
rows, total = make_operands(world.size, WIDTH)[:, 0].copy(), np.zeros(WIDTH, np.float32)
request = world.Allreduce_init(rows[world.rank], total, MPI.SUM)


def run_round() -> dict[str, Any]:
    if world.rank == 0:
        world.send(True, 1)
    start, wait = request.Start, request.Wait
    for count in (_WARM_UP, ALL_REDUCES):
        started = time.perf_counter()
        for _ in itertools.repeat(None, count):
            start()
            wait()
    return {
        "seconds": (time.perf_counter() - started) / ALL_REDUCES,
        "output": np.array_equal(total, rows.sum(0)),
    }


def follow() -> None:
    """Run rounds on rank 1. It polls and sleeps, since a blocking MPI wait would spin and slow other jobs."""
    while True:
        while not world.iprobe(0):
            time.sleep(_POLL_SECONDS)
        if not world.recv(source=0):
            return
        run_round()


if world.rank:
    follow()
else:
    serve_rounds(run_round)
    world.send(False, 1)
request.Free()
