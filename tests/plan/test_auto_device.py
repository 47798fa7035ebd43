"""Tests of `Session("auto")` on fake GPUs, which compute with NumPy and have made-up profiles."""

import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from planner_fixtures import blocks, device
from testing_utils import assert_close

import shoal as sh
from shoal import backends, mesh
from shoal.backends.base import Device, require_dtypes
from shoal.backends.reference import ReferenceBackend
from shoal.cli import main
from shoal.ir import DType
from shoal.mesh.diagnostics.self_test import check_training
from shoal.plan.cost import calibration_cache
from shoal.plan.cost.hardware import Machine

RNG = np.random.default_rng(0)
GRAPH, LARGE = blocks(2, 64, RNG), {"batch": 1 << 20}


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Fake GPUs.

    `add` installs one, `compiled` lists each graph's GPU, and `probes` counts device queries.
    """
    monkeypatch.setattr("shoal.plan.cache_folder", lambda: tmp_path)

    class FakeGpu(ReferenceBackend):
        @classmethod
        def devices(cls, family):
            gpus.probes += 1
            return gpus.members

        def compile(self, graph):
            require_dtypes(graph, self.device())
            gpus.compiled.append(self.device().name)
            return super().compile(graph)

    def add(gflops=1e5, memory=1 << 40, calibrated=True, **fields):
        gpus.members.append(gpu := Device(f"gpu:{len(gpus.members)}", "a GPU", **fields))
        profile = device(gflops, gflops, name=gpu.name, description="a GPU", round_trip_seconds=1e-4)
        if calibrated:
            calibration_cache.save(gpu, Machine(gpu.name, memory, profile))

    gpus = types.SimpleNamespace(add=add, members=[], compiled=[], probes=0)
    monkeypatch.setitem(sys.modules, "shoal.backends.fake", types.SimpleNamespace(FakeGpu=FakeGpu))
    monkeypatch.setitem(backends._FAMILIES, "gpu", backends._Family("fake", "FakeGpu", "numpy", "GPUs"))
    return gpus


def assert_matches_reference(program, graph=GRAPH, shape=(5, 64)):
    inputs = {"x": RNG.normal(size=shape)}
    assert_close(outputs := program.run(inputs), sh.Session("reference").compile(graph).run(inputs))
    return inputs, outputs


def test_with_only_a_cpu_it_neither_calibrates_nor_imports_the_planner():
    script = """
import sys, shoal
assert shoal.Session("auto").device == "cpu"
assert not [name for name in sys.modules if name.startswith("shoal.plan.")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", [{"calibrated": False}, {"software": True}, {"alias_of": "cpu"}])
def test_an_uncalibrated_or_software_device_is_not_even_opened(gpus, kind):
    gpus.add(**kind)
    session = sh.Session()
    session.compile(GRAPH, LARGE)
    assert (session.device, session.plan, gpus.probes) == ("cpu", None, 0)


def test_each_graph_goes_where_it_is_fastest_and_a_gpu_is_opened_only_for_use(gpus):
    gpus.add()
    session = sh.Session()
    session.compile(GRAPH, {"batch": 1})
    assert (session.device, gpus.probes) == ("cpu", 0)
    session.compile(GRAPH)
    assert session.device == "cpu" and "'batch' has no hint" in session.plan.reason
    assert_matches_reference(session.compile(GRAPH, LARGE))
    assert (session.device, gpus.compiled) == ("gpu:0", ["gpu:0"])
    assert sh.Session().device == "gpu:0" and sh.Session("cpu").device == "cpu"


@pytest.mark.parametrize("command", ["run", "bench --runs 1", "inspect"])
def test_the_commands_plan_for_their_sizes(gpus, tmp_path, capsys, command):
    gpus.add()
    sh.save(GRAPH, path := tmp_path / "model.shoal")
    for batch, expected in ((1, "cpu"), (4096, "gpu:0")):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), str(path), f"--dim=batch={batch}", "--json"])
        assert json.loads(capsys.readouterr().out)["device"] == expected


def test_a_rank_trains_on_the_device_that_it_reports_whatever_auto_did_last(gpus):
    gpus.add()
    with mesh.connect(1) as ranks:
        ranks.session.compile(GRAPH, {"batch": 1})
        report = check_training(ranks)
    assert report.passed and report.ranks[0].device == ranks.nodes[0].device == "gpu:0"
    assert set(gpus.compiled) == {"gpu:0"}


def test_a_gpu_that_is_gone_changed_too_small_or_refuses_is_skipped(gpus):
    gpus.add(4e5), gpus.add(3e5), gpus.add(2e5, lacks=(DType.float32,)), gpus.add(1e5, memory=1000)
    gpus.members[:2] = [Device("gpu:1", "another model")]
    session = sh.Session()
    assert_matches_reference(session.compile(GRAPH, LARGE))
    assert (session.device, gpus.compiled) == ("cpu", [])


def test_matmuls_are_sharded_over_gpus_where_that_is_faster(gpus, monkeypatch):
    gpus.add(1e3), gpus.add(1e3)
    session, graph = sh.Session(), blocks(1, 1024, RNG)
    program = session.compile(graph, {"batch": 4096})
    assert set(gpus.compiled) == {"gpu:0", "gpu:1"} and "With 2 of its matmuls" in session.plan.reason
    inputs, outputs = assert_matches_reference(program, graph, (7, 1024))

    (ended := ThreadPoolExecutor()).shutdown()  # Python shuts down every pool when the main thread ends
    monkeypatch.setattr("shoal.plan.multi_device_executable._thread_pool", lambda pid: ended)
    assert_close(program.run(inputs), outputs, 0)


def test_a_model_that_fits_no_one_gpu_is_pipelined_over_two(gpus):
    gpus.add(memory=9 << 20), gpus.add(memory=9 << 20)
    session, graph = sh.Session(), blocks(2, 1024, RNG)
    program = session.compile(graph, {"batch": 32})
    assert (session.plan.chosen.layout, gpus.compiled) == ("1,2", ["gpu:0", "gpu:1"])
    assert_matches_reference(program, graph, (2, 1024))
