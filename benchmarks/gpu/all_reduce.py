"""The `join` stage: times the all-reduce with `shoal mesh bench`, on two GPUs or two streams of one GPU."""

from __future__ import annotations

import json
import subprocess
import sys

from benchmarks.gpu import DEVICE
from benchmarks.report import Metric, Table
from shoal.backends.cuda import CudaBackend

_TIMEOUT_SECONDS = 35


def table(quick: bool) -> Table:
    devices = f"{DEVICE},{CudaBackend.devices('cuda')[:2][-1].name}"
    options = ["--devices", devices, *(["--width=64", "--repetitions=2"] if quick else [])]
    command = [sys.executable, "-m", "shoal", "mesh", "bench", "--json", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    if result.returncode or not (report := json.loads(result.stdout))["passed"]:
        raise SystemExit(result.stderr or result.stdout)
    return Table(
        "All-reduce between GPUs",
        f"From `shoal mesh bench {' '.join(options)}`, whose checks passed.",
        [{"Microseconds for a join": Metric(report["us_per_join"])}],
    )
