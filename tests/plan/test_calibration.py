"""Tests of calibration, against a fake clock that only the simulated device or link advances."""

import functools
import types

import pytest
from planner_fixtures import device

import shoal as sh
from shoal.backends.base import Device
from shoal.backends.reference import Interpreter, ReferenceBackend
from shoal.ir.sizes import evaluate
from shoal.plan import calibration_folder
from shoal.plan.cost import calibration, calibration_cache
from shoal.plan.cost.cost_model import CostModel, op_seconds
from shoal.session import session_for_backend

GPU = Device("gpu", "a GPU", memory=1 << 30)
OVERHEADS = {"dispatch_seconds": 1e-4, "round_trip_seconds": 1e-3}
TRUTH = device(400, 50, copy_gigabytes_per_second=2, elementwise_gflops=90, **OVERHEADS)


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(calibration, "time", clock)
    return clock


@pytest.fixture
def gpu(clock):
    @functools.cache
    def true_seconds(graph, **sizes):
        copied = sum(evaluate(x.type.nbytes, sizes) for x in [*graph.inputs.values(), *graph.results])
        kernels = sum(op_seconds(cost, TRUTH) for cost in CostModel(graph, sizes).graph_costs())
        return TRUTH.run_overhead(copied) + kernels

    class Timed(Interpreter):
        def run(self, inputs, sizes):
            clock.now += true_seconds(self.graph, **sizes)
            return []

    class FakeGpu(ReferenceBackend):
        def compile(self, graph):
            if any(x.dtype == "bfloat16" for x in graph.params.values()):
                raise sh.ShoalError("no bfloat16")
            return Timed(graph)

    return session_for_backend(FakeGpu(3, GPU))


def test_a_device_profile_is_recovered_and_saved_by_hardware_and_version(gpu, clock, monkeypatch):
    assert calibration.local_machine(gpu, "me").device.calibration == "uncalibrated" and clock.now == 0
    machine = calibration.local_machine(gpu, "me", measure=True)
    assert (machine.name, machine.device.calibration, machine.device.threads) == ("me", "measured", 3)
    for field, truth in vars(TRUTH).items():
        if field.endswith(("gflops", "second", "seconds")):
            assert getattr(machine.device, field) == pytest.approx(truth, rel=0.07), field
    kinds = {"float32", "int8", "int6", "int4", "integer", "convolution", "attention"}
    assert {x.kind for x in machine.device.samples} == kinds
    took = clock.now
    assert calibration.local_machine(gpu, "me", measure=True) == machine and clock.now == took < 10
    assert [x.device for x in calibration_cache.accelerators()] == [machine.device]
    assert calibration_cache.find(Device("gpu", "another GPU"), 3) is None
    monkeypatch.setattr(calibration_cache.metadata, "version", lambda name: "99")
    assert calibration_cache.find(GPU, 3) is None and calibration_cache.accelerators() == []


def test_a_cpu_has_a_default_and_is_saved_for_each_number_of_threads():
    session = sh.Session("cpu", 1)
    cpu, machine = session.backend.device(), calibration.local_machine(session, "me")
    assert machine.device.calibration == "default" and not calibration_folder().exists()
    calibration_cache.save(cpu, machine)
    assert [calibration_cache.find(cpu, threads) for threads in (1, 2)] == [machine, None]
    assert calibration_cache.accelerators() == []


@pytest.mark.parametrize(
    "damage", [lambda x: "", lambda x: x[:40], lambda x: "[]", lambda x: x.replace("400", "-4")]
)
def test_a_damaged_file_is_a_cache_miss(damage):
    calibration_cache.save(GPU, calibration.Machine("gpu", 1, TRUTH))
    (path,) = calibration_folder().iterdir()
    assert calibration_cache.find(GPU, 1).device == TRUTH
    path.write_text(damage(path.read_text()))
    assert calibration_cache.find(GPU, 1) is None


@pytest.mark.parametrize(
    ("latency", "rate", "max_seconds"), [(1e-5, 5, 0.1), (2e-3, 0.01, 1), (0.1, 1e-4, 2)]
)
def test_a_link_profile_is_recovered_quickly_even_if_the_link_is_slow(clock, latency, rate, max_seconds):
    def exchange(nbytes):
        clock.now += 2 * latency + nbytes / rate / 1e9

    link = calibration.measure_link(exchange)
    assert (link.latency_seconds, link.gigabytes_per_second) == pytest.approx((latency, rate))
    assert clock.now < max_seconds
