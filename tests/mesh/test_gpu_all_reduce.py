"""The join between cards, on the stand-in for CuPy, whose streams run as late as their order allows."""

import json
import sys

import emulated_gpus
import pytest

from shoal.mesh.diagnostics.gpu_all_reduce_bench import bench_gpus

BARE = """
import sys
sys.modules.update(dict.fromkeys(["zmq", "zeroconf", "ifaddr", "platformdirs", "gguf"]))
from shoal.cli import main
main()
"""


@pytest.mark.parametrize("devices", ["cuda:0,cuda:0", "cuda:1,cuda:0,cuda:1"])
def test_every_card_has_the_hosts_sums(devices):
    with emulated_gpus.stand_in():
        join, product = bench_gpus(devices.split(","), 1001, 3)
    assert join.passed and product.passed


def test_the_bench_fails_without_the_events(monkeypatch):
    with emulated_gpus.stand_in() as cupy:
        monkeypatch.setattr(cupy.cuda.Stream, "wait_event", lambda stream, event: None)
        join, product = bench_gpus(["cuda:0", "cuda:1"], 1001, 1)
    assert not join.passed and not product.passed


def test_a_join_allocates_nothing(monkeypatch):
    with emulated_gpus.stand_in() as cupy:
        from shoal.backends.cuda.all_reduce import PeerCopyAllReduce
        from shoal.backends.cuda.driver import CudaDriver

        join = PeerCopyAllReduce(pair := [CudaDriver(0), CudaDriver(1)], 1001)
        sources, targets = ([card.allocate(join.row_bytes, "a row") for card in pair] for _ in range(2))
        for name in ("alloc", "Event"):
            monkeypatch.setattr(cupy.cuda, name, None)
        before = cupy.cuda.streams.counts["kernels"]
        for _ in range(5):
            join(sources, targets)
        join.wait()
        assert cupy.cuda.streams.counts["kernels"] - before == 10


def test_the_command_needs_no_network_library(start):
    command = [
        sys.executable,
        "-c",
        BARE,
        "mesh",
        "bench",
        "--devices=cuda:0,cuda:1",
        "--repetitions=2",
        "--json",
    ]
    report = json.loads(start(command, emulated_gpus.environment()).finish())
    assert (report["passed"], report["world"], report["join"]["through"]) == (True, 2, "peer copies")
    assert report["us_per_join"] > 0
