"""Open MPI's persistent all-reduce between two ranks, called as Shoal's join is."""

from __future__ import annotations

import itertools
import time
from typing import Any

import numpy as np
from mpi4py import MPI

from benchmarks.mesh.job_rounds import take_turns
from benchmarks.tensor_parallel import JOINS, WIDTH
from shoal.mesh.diagnostics.all_reduce_bench import rows_for

_WARM_UP = 200
_NAP_SECONDS = 0.02

world = MPI.COMM_WORLD
rows, total = rows_for(world.size, WIDTH)[:, 0].copy(), np.zeros(WIDTH, np.float32)
request = world.Allreduce_init(rows[world.rank], total, MPI.SUM)


def turn() -> dict[str, Any]:
    if world.rank == 0:
        world.send(True, 1)
    start, wait = request.Start, request.Wait
    for count in (_WARM_UP, JOINS):
        started = time.perf_counter()
        for _ in itertools.repeat(None, count):
            start()
            wait()
    return {"seconds": (time.perf_counter() - started) / JOINS, "answer": np.array_equal(total, rows.sum(0))}


def follow() -> None:
    """MPI's own waits spin, which would take a core from the other teams."""
    while True:
        while not world.iprobe(0):
            time.sleep(_NAP_SECONDS)
        if not world.recv(source=0):
            return
        turn()


if world.rank:
    follow()
else:
    take_turns(turn)
    world.send(False, 1)
request.Free()
