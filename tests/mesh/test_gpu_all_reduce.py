"""Tests of the all-reduce between GPUs, on an emulated CuPy whose streams run as late as ordering allows."""

import sys

import emulated_gpus
import pytest

from shoal.mesh.diagnostics.gpu_all_reduce_bench import bench_gpus

MINIMAL_CLI = """
import sys
sys.modules.update(dict.fromkeys(["zmq", "zeroconf", "ifaddr", "platformdirs", "gguf"]))
from shoal.cli import main
main()
"""


@pytest.mark.parametrize("devices", ["cuda:0,cuda:0", "cuda:1,cuda:0,cuda:1"])
def test_every_gpu_gets_numpys_sums(devices):
    with emulated_gpus.stand_in():
        all_reduce, matmul = bench_gpus(devices.split(","), 1001, 3)
    assert all_reduce.passed and matmul.passed


def test_the_bench_fails_without_the_events(monkeypatch):
    with emulated_gpus.stand_in() as cupy:
        monkeypatch.setattr(cupy.cuda.Stream, "wait_event", lambda stream, event: None)
        all_reduce, matmul = bench_gpus(["cuda:0", "cuda:1"], 1001, 1)
    assert not all_reduce.passed and not matmul.passed


def test_an_all_reduce_allocates_nothing(monkeypatch):
    with emulated_gpus.stand_in() as cupy:
        from shoal.backends.cuda.all_reduce import PeerCopyAllReduce
        from shoal.backends.cuda.driver import CudaDriver

        all_reduce = PeerCopyAllReduce(pair := [CudaDriver(0), CudaDriver(1)], 1001)
        sources, targets = ([gpu.allocate(all_reduce.row_bytes, "a row") for gpu in pair] for _ in range(2))
        for name in ("alloc", "Event"):
            monkeypatch.setattr(cupy.cuda, name, None)
        before = cupy.cuda.streams.counts["kernels"]
        for _ in range(5):
            all_reduce(sources, targets)
        all_reduce.wait()
        assert cupy.cuda.streams.counts["kernels"] - before == 10


def test_the_command_needs_no_network_library(start):
    arguments = ["mesh", "bench", "--devices=cuda:0,cuda:1", "--repetitions=2", "--json"]
    report = start([sys.executable, "-c", MINIMAL_CLI, *arguments], emulated_gpus.environment()).json()
    assert (report["passed"], report["world"], report["join"]["through"]) == (True, 2, "peer copies")
    assert report["us_per_join"] > 0
