"""The planner: its predictions against the clock, and its choices against placements that are tried."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.planning.prediction_accuracy import predictions
from benchmarks.planning.scenarios import SCENES
from benchmarks.report import RATIO, SHARE, Figure, Row, Table
from benchmarks.timing import Pace

_ISOLATED = ("unshare", "--map-root-user", "--net")
_BRISK = Pace(rounds=3, seconds=0.2, pause=0.04)
"""There are many contestants, and Shoal's threads stop spinning within milliseconds."""
_CASES = {
    "a slower node": ["MiniLM 1x128", "MiniLM 1x128, a stream", "SmolLM2, a token"],
    "20 Mbit/s": ["MiniLM 1x128", "MiniLM 1x128, a stream"],
}


def run(pace: Pace) -> Iterator[Table]:
    pace = pace if pace.quick else _BRISK
    yield predictions(pace)
    cases = {"a slower node": ["MiniLM 1x128"]} if pace.quick else _CASES
    yield choices([(scene, x) for scene, works in cases.items() for x in try_scene(scene, pace, *works)])


def try_scene(name: str, pace: Pace, *works: str) -> list[Any]:
    """In a process of its own, since a scene decides the coordinator's network."""
    scene = SCENES[name]
    command = [sys.executable, "-m", "benchmarks.planning.placement_trials", name, json.dumps(pace), *works]
    if scene.apart:
        if subprocess.run(
            ["sh", "-c", '"$@" tc qdisc show', "sh", *_ISOLATED], capture_output=True
        ).returncode:
            print(f"warning: {name} is left out, for want of network namespaces and tc", file=sys.stderr)
            return []
        command = [*_ISOLATED, *command]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return list(map(json.loads, printed.splitlines()))


def choices(results: list[tuple[str, Any]]) -> Table:
    rows: list[Row] = []
    for scene, result in results:
        tried, seconds = result["tried"], result["seconds"]
        best, stays = min(tried, key=tried.get), result["layout"] == "0"
        rows.append(
            {
                "Scene": scene,
                "Work": result["work"],
                "Chosen": result["layout"],
                "Predicted": Figure(result["predicted"] * 1e3),
                "Measured": Figure(seconds * 1e3),
                "Best tried": best,
                "Time over the best": Figure(seconds / tried[best] - 1, SHARE, at_most=0.1),
                "Speed over rank 0 alone": Figure(tried["0"] / seconds, RATIO, at_least=None if stays else 1),
            }
        )
    return Table(
        "The planner's choice against trying",
        "Milliseconds for a run, or between the results of a stream, on two one-thread ranks. A slower rank "
        "keeps to SSE2. Tried are each rank alone, and pipelines and teams in several proportions.",
        rows,
    )
