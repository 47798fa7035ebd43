"""Two one-thread ranks against one: MiniLM in a pipeline, and the digits DiT in data-parallel training."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.dit.compare import CASES, write_start
from benchmarks.mesh.job_driver import Team, race_teams, team_of
from benchmarks.pretrained_models import MINILM
from benchmarks.report import RATIO, Figure, Row, Table
from benchmarks.timing import Pace, check_answers

_TARGET = 1.7
_ENGINES = {"mpi": "Shoal on MPI", "zmq": "Shoal on ZeroMQ"}
_ALONE = "alone"


def run(pace: Pace) -> Iterator[Table]:
    MINILM.onnx_path()  # ranks under MPI have no network to fetch it through
    seconds, _ = race_teams({x: _shoal("pipeline", x) for x in (_ALONE, *_ENGINES)}, pace, _check)
    yield Table(
        "MiniLM in a pipeline",
        "Inputs of 1 x 128 tokens a second. One rank is a plain program, and every rank has one thread.",
        [_row(label, seconds[_ALONE], seconds[engine], _TARGET) for engine, label in _ENGINES.items()],
    )
    name, model, batch_size = CASES[0]
    with tempfile.TemporaryDirectory() as folder:
        write_start(model, batch_size, Path(folder))
        teams = {x: _shoal("training", x, folder) for x in (_ALONE, *_ENGINES)}
        seconds, turns = race_teams(teams | {f"gloo {n}": _gloo(n, folder) for n in (1, 2)}, pace, _check)
    rows = [
        _row(label, seconds[_ALONE], seconds[engine], _TARGET)
        | {
            f"{part.capitalize()}, ms": Figure(1e3 * statistics.median(turn[part] for turn in turns[engine]))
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


def _shoal(work: str, engine: str, folder: str = "") -> Team:
    return team_of("benchmarks.mesh.shoal_job", work, engine, folder, on_mpi=engine == "mpi")


def _check(answers: Mapping[str, Any]) -> None:
    check_answers({name: [answer] for name, answer in answers.items()}, [answers[_ALONE]])


def _gloo(world: int, folder: str) -> Team:
    command = [sys.executable, "-m", "benchmarks.mesh.ddp_job", folder, str(world)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return [([*command, str(rank)], environment) for rank in range(world)]


def _row(label: str, one: list[float], two: list[float], target: float | None = None) -> Row:
    """The machine's speed drifts, so the gain is taken within each round."""
    return {
        "Runtime": label,
        "One rank": Figure(1 / statistics.median(one)),
        "Two ranks": Figure(1 / statistics.median(two)),
        "Gain": Figure(statistics.median(a / b for a, b in zip(one, two)), RATIO, at_least=target),
    }
