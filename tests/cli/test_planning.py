"""Tests of `shoal calibrate` and `shoal plan`."""

import json
from pathlib import Path

import pytest
from planner_fixtures import blocks

import shoal as sh
from shoal.backends import find_device
from shoal.plan.cost import calibration, microbenchmarks

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "torch_dtype": "bfloat16",
}
WEIGHTS = 2 * 32000 * 4096 + 4 * 4096 * (4 * 4096 + 3 * 11008)


@pytest.fixture(autouse=True)
def models_and_machines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shoal.plan.cost.calibration_cache.calibration_folder", lambda: tmp_path / "saved")
    monkeypatch.setattr("shoal.backends.devices", lambda: [find_device("cpu"), find_device("reference")])
    sh.save(blocks(4), "mlp.shoal")
    Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps(CONFIG))
    machine = {"memory": "1.5 GB", "gflops": 100, "gigabytes_per_second": 20}
    machines = [
        machine | {"name": "a\x1b[31m"},
        machine,
        machine | {"gflops": 1e5, "calibration": "uncalibrated"},
    ]
    link = {"latency_seconds": 1e-3, "gigabytes_per_second": 1}
    Path("home.json").write_text(json.dumps({"machines": machines, "link": link}))


def test_calibrate_measures_once_and_plan_then_uses_its_profile(shoal, monkeypatch):
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    monkeypatch.setattr(
        microbenchmarks,
        "gemm_benchmarks",
        lambda *_, every=microbenchmarks.gemm_benchmarks, **__: every(1, 1)[:1],
    )
    assert "`shoal calibrate` measures this machine" in shoal("plan mlp.shoal")
    first = shoal("calibrate --json", may_warn=True)  # a busy machine gives a warning
    assert [(x["device"], x["calibration"]) for x in first["devices"]] == [("cpu", "measured")]
    assert (first["cached"], shoal("calibrate --json")) == ([], first | {"cached": ["cpu"]})
    assert "saved earlier" in shoal("calibrate")
    assert shoal("plan mlp.shoal --json")["machines"][0]["device"]["gflops"] == first["devices"][0]["gflops"]


def test_plan_prints_the_placement_the_prediction_and_the_alternatives(shoal):
    line = "plan mlp.shoal --machines home.json --dim batch=512 --objective throughput --shards"
    report, text = shoal(f"{line} --json"), shoal(line)
    assert (report["placement"]["strategy"], report["placement"]["layout"]) == ("pipeline", "0,1")
    assert report["placement"]["period_seconds"] == pytest.approx(4 * 2 * 512 * 2**20 / 100e9, rel=0.15)
    assert report["machines"][2]["left_out"] == "its device is uncalibrated"
    assert [x["split"] for x in report["shards"]] == ["rows"] * 8
    for expected in (
        "pipeline (0,1)",
        "times as long",
        "rank 2 cannot be ranked",
        "split by rows",
        r"a\x1b[31m",
    ):
        assert expected in text
    assert shoal(f"{line} --placement 1 --json")["placement"]["layout"] == "1"


def test_a_language_model_is_planned_from_its_config_alone(shoal):
    unquantised = shoal("plan llama --machines home.json --context 16 --json")
    memory = [size for stage in unquantised["placement"]["stages"] for size in stage["memory_bytes"]]
    assert unquantised["dimensions"] == {"seq": 1, "past": 15, "keep": 1}
    assert len(memory) == 2 and sum(memory) == pytest.approx(2 * WEIGHTS, rel=0.01)
    packed = shoal("plan llama --machines home.json --context 16 --quantize Q8_0 --placement single --json")
    assert packed["placement"]["stages"][0]["memory_bytes"] == [pytest.approx(WEIGHTS * 34 / 32, rel=0.01)]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("plan absent.onnx", 1, "no such file"),
        ("plan mlp.shoal --machines absent.json", 1, "no such file"),
        ("plan mlp.shoal --dim rows=2", 1, "unknown dimension 'rows'"),
        ("plan mlp.shoal --placement 0,1", 1, "names rank 1"),
        ("plan llama --machines home.json --placement single", 1, "no one device can hold"),
        ("plan llama --dim past=5000", 1, "more than the context of 2048"),
        ("plan mlp.shoal --placement best", 2, "must be auto"),
        ("plan mlp.shoal --quantize Q4_0", 2, "for language"),
        ("calibrate --device abacus", 1, "not available"),
    ],
)
def test_bad_arguments_give_clear_errors(shoal, line, status, message):
    assert message in shoal(line, status)
