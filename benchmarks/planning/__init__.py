"""The `planning` suite: predicted against measured times, and the chosen placement against others."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.planning.prediction_accuracy import predictions
from benchmarks.planning.scenarios import SCENARIOS
from benchmarks.report import PERCENT, RATIO, Metric, Row, Table
from benchmarks.timing import TimingConfig

_UNSHARE = ("unshare", "--map-root-user", "--net")
_SHORT_ROUNDS = TimingConfig(rounds=3, seconds=0.2, pause=0.04)
"""Short rounds and pauses, since there are many runners and Shoal's threads stop spinning in milliseconds."""
_CASES = {
    "a slower node": ["MiniLM 1x128", "MiniLM 1x128, a stream", "SmolLM2, a token"],
    "20 Mbit/s": ["MiniLM 1x128", "MiniLM 1x128, a stream"],
}


def run(config: TimingConfig) -> Iterator[Table]:
    config = config if config.quick else _SHORT_ROUNDS
    yield predictions(config)
    cases = {"a slower node": ["MiniLM 1x128"]} if config.quick else _CASES
    yield choices(
        [
            (scenario, x)
            for scenario, workloads in cases.items()
            for x in run_scenario(scenario, config, *workloads)
        ]
    )


def run_scenario(name: str, config: TimingConfig, *workloads: str) -> list[Any]:
    """Run a scenario's trials in a child process, since the scenario may need its own network namespace."""
    scenario = SCENARIOS[name]
    command = [
        sys.executable,
        "-m",
        "benchmarks.planning.placement_trials",
        name,
        json.dumps(config),
        *workloads,
    ]
    if scenario.isolated:
        if subprocess.run(
            ["sh", "-c", '"$@" tc qdisc show', "sh", *_UNSHARE], capture_output=True
        ).returncode:
            print(f"warning: {name} is skipped: it needs network namespaces and tc", file=sys.stderr)
            return []
        command = [*_UNSHARE, *command]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return list(map(json.loads, printed.splitlines()))


def choices(results: list[tuple[str, Any]]) -> Table:
    rows: list[Row] = []
    for scenario, result in results:
        tried, seconds = result["tried"], result["seconds"]
        best, is_local = min(tried, key=tried.get), result["layout"] == "0"
        rows.append(
            {
                "Scene": scenario,
                "Work": result["workload"],
                "Chosen": result["layout"],
                "Predicted": Metric(result["predicted"] * 1e3),
                "Measured": Metric(seconds * 1e3),
                "Best tried": best,
                "Time over the best": Metric(seconds / tried[best] - 1, PERCENT, at_most=0.1),
                "Speed over rank 0 alone": Metric(
                    tried["0"] / seconds, RATIO, at_least=None if is_local else 1
                ),
            }
        )
    return Table(
        "The planner's choice against measured alternatives",
        "Milliseconds for a run, or between the results of a stream, on two one-thread ranks. A slower rank "
        "is limited to SSE2. The alternatives are each rank alone, and pipeline and tensor parallelism in "
        "several proportions.",
        rows,
    )
