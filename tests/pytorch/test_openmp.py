"""Tests of running Shoal programs on PyTorch's OpenMP thread pool."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from testing_utils import trace

import shoal as sh
from shoal.backends.cpu.openmp import OpenMpBackend
from shoal.session import session_for_backend

X = np.random.default_rng(0).standard_normal((192, 192), np.float32)
GRAPH, INPUTS = trace(lambda x, rows: sh.ops.take(x @ x, rows, 0), X, np.arange(192))


def on_openmp(library=torch._C.__file__):
    return session_for_backend(OpenMpBackend(3, library)).compile(GRAPH)


@pytest.fixture(scope="module")
def expected():
    return sh.Session("cpu", 1).compile(GRAPH).run(INPUTS)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_run_uses_pytorchs_threads_and_starts_none(expected):
    program, before = on_openmp(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.ones(1 << 20).exp()
        threads = set(os.listdir("/proc/self/task"))
        assert np.array_equal(program.run(INPUTS)[0], expected)
        assert set(os.listdir("/proc/self/task")) <= threads
    finally:
        torch.set_num_threads(before)


def test_programs_run_concurrently_and_after_errors(expected):
    def run_often(program):
        with pytest.raises(sh.ShoalError, match="out of range"):
            program.run(INPUTS | {"x1": np.arange(192) + 1})
        return all(np.array_equal(program.run(INPUTS)[0], expected) for _ in range(20))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run_often, [on_openmp(), on_openmp(), on_openmp("no such library")]))


def test_a_forked_child_runs_without_the_openmp_threads(expected):
    program = on_openmp()
    program.run(INPUTS)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(program.run(INPUTS)[0], expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
