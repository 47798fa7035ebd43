"""Runs `make gpu-check` on the CuPy stand-in, with tiny sizes and PyTorch on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import emulated_gpus
import pytest

ROOT = Path(emulated_gpus.__file__).parents[1]
MISSING = ["gguf", "ifaddr", "platformdirs", "zeroconf", "zmq"]
"""Shoal's dependencies that a machine with only PyTorch and CuPy installed is likely to lack."""


def gpu_check(folder, *arguments, without):
    for name in without:
        (folder / f"{name}.py").write_text(f"raise ImportError('{name} is missing')")
    paths = {"PYTHONPATH": os.pathsep.join([str(folder), emulated_gpus.environment()["PYTHONPATH"]])}
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | paths, capture_output=True, text=True)


def test_without_a_gpu_the_check_says_so(tmp_path):
    result = gpu_check(tmp_path, without=["cupy"])
    assert (result.returncode, result.stdout) == (1, "") and "needs an NVIDIA GPU" in result.stderr


def test_the_check_runs_without_optional_libraries(tmp_path):
    results = tmp_path / "results.json"
    result = gpu_check(tmp_path, "--quick", "parity", "join", f"--json={results}", without=MISSING)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(table["passed"] and table["rows"] for table in json.loads(results.read_text())["tables"])


def test_a_stage_that_fails_or_overruns_is_reported(cupy, monkeypatch, capsys):
    from benchmarks.gpu import __main__ as program
    from benchmarks.gpu import parity

    table, passed = parity.summary([parity.run_check(parity.Check("Sums", lambda: 1 / 0, 1))])
    assert not passed and "Sums: ZeroDivisionError" in table.note
    monkeypatch.setattr(program, "DEADLINE_SECONDS", 0)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "llama"])
    assert program.main() == 1 and "did not end within 0 s" in capsys.readouterr().out


@pytest.mark.parametrize("stage", ["ops", "step", "llama"])
def test_a_benchmark_checks_every_answer_and_gives_its_table(cupy, monkeypatch, stage):
    import torch

    from benchmarks.gpu import run_stage

    # Each real torch.compile would take many seconds.
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    rows = run_stage(stage, quick=True).rows
    assert rows and all(row[name].value > 0 for row in rows for name in ("Shoal", "PyTorch", "torch.compile"))
