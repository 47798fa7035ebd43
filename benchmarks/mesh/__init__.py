"""The `mesh` suite: scaling from one rank to two, for pipelined MiniLM and data-parallel DiT training."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.dit.compare import CASES, write_initial_state
from benchmarks.mesh.job_driver import JobSpec, job_spec, time_jobs
from benchmarks.pretrained_models import MINILM
from benchmarks.report import RATIO, Metric, Row, Table
from benchmarks.timing import TimingConfig, check_outputs

_TARGET = 1.7
_ENGINES = {"mpi": "Shoal on MPI", "zmq": "Shoal on ZeroMQ"}
_SINGLE_PROCESS = "alone"


def run(config: TimingConfig) -> Iterator[Table]:
    MINILM.onnx_path()  # Download the model here, because the MPI ranks run without network access.
    seconds, _ = time_jobs({x: _shoal("pipeline", x) for x in (_SINGLE_PROCESS, *_ENGINES)}, config, _check)
    yield Table(
        "MiniLM in a pipeline",
        "Inputs of 1 x 128 tokens a second. One rank is a plain program, and every rank has one thread.",
        [
            _row(label, seconds[_SINGLE_PROCESS], seconds[engine], _TARGET)
            for engine, label in _ENGINES.items()
        ],
    )
    name, model, batch_size = CASES[0]
    with tempfile.TemporaryDirectory() as folder:
        write_initial_state(model, batch_size, Path(folder))
        jobs = {x: _shoal("training", x, folder) for x in (_SINGLE_PROCESS, *_ENGINES)}
        seconds, reports = time_jobs(jobs | {f"gloo {n}": _gloo(n, folder) for n in (1, 2)}, config, _check)
    rows = [
        _row(label, seconds[_SINGLE_PROCESS], seconds[engine], _TARGET)
        | {
            f"{part.capitalize()}, ms": Metric(
                1e3 * statistics.median(report[part] for report in reports[engine])
            )
            for part in ("compute", "communication")
        }
        for engine, label in _ENGINES.items()
    ]
    yield Table(
        f"{name} in data-parallel training",
        f"Steps a second, with AdamW on a batch of {batch_size} in all. One rank is a plain training loop, "
        "and every rank has one thread. Compute and communication are the mean rank's, in a step.",
        [*rows, _row("PyTorch DDP on Gloo", seconds["gloo 1"], seconds["gloo 2"])],
    )


def _shoal(workload: str, engine: str, folder: str = "") -> JobSpec:
    return job_spec("benchmarks.mesh.shoal_job", workload, engine, folder, on_mpi=engine == "mpi")


def _check(outputs: Mapping[str, Any]) -> None:
    check_outputs({name: [output] for name, output in outputs.items()}, [outputs[_SINGLE_PROCESS]])


def _gloo(world: int, folder: str) -> JobSpec:
    command = [sys.executable, "-m", "benchmarks.mesh.ddp_job", folder, str(world)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return [([*command, str(rank)], environment) for rank in range(world)]


def _row(label: str, one: list[float], two: list[float], target: float | None = None) -> Row:
    """Build a row of throughputs. The speedup is a median of per-round ratios, as machine speed drifts."""
    return {
        "Runtime": label,
        "One rank": Metric(1 / statistics.median(one)),
        "Two ranks": Metric(1 / statistics.median(two)),
        "Gain": Metric(statistics.median(a / b for a, b in zip(one, two)), RATIO, at_least=target),
    }
