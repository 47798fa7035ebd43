"""Tensor parallelism: the join against Open MPI's, and two one-thread ranks against two threads."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.mesh.job_driver import Team, race_teams, team_of
from benchmarks.report import RATIO, SHARE, Figure, Row, Table
from benchmarks.timing import Pace
from shoal.llm import checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, JOINS = 4096, 20_000
PROMPT_TOKENS, NEW_TOKENS = 32, 64

_JOIN_TARGET, _DECODE_TARGET = 2.5, 0.8
_PEER, _TWO_THREADS = "Open MPI, persistent all-reduce", "One process, two threads"


def run(pace: Pace) -> Iterator[Table]:
    yield joining(pace)
    yield decoding(pace)


def joining(pace: Pace) -> Table:
    teams = {
        _PEER: team_of("benchmarks.tensor_parallel.mpi_job", on_mpi=True),
        "Shoal, ranks started by MPI": _shoal("join", "mpi"),
        "Shoal, ranks joined by ZeroMQ": _shoal("join", "zmq"),
    }
    seconds, _ = race_teams(teams, pace, _require_exact)
    rows: list[Row] = [
        {"Join": name, "Microseconds": Figure(1e6 * statistics.median(x))} for name, x in seconds.items()
    ]
    for row, own in list(zip(rows, seconds.values()))[1:]:
        headline = "A 16 KiB join, over Open MPI" if row is rows[1] else ""
        row["Over Open MPI"] = Figure(_ratio(seconds[_PEER], own), RATIO, _JOIN_TARGET, headline=headline)
    note = "Two processes sum 16 KiB of float32. Each join is one call from Python, on buffers prepared once."
    return Table("The join", note, rows)


def decoding(pace: Pace) -> Table:
    checkpoint.read(MODEL)  # ranks under MPI have no network to fetch it through
    teams = {
        _TWO_THREADS: _shoal("decode", "2"),
        "One process, one thread": _shoal("decode", "1"),
        "Two one-thread ranks on MPI": _shoal("decode", "mpi"),
        "Two one-thread ranks on ZeroMQ": _shoal("decode", "zmq"),
    }
    seconds, _ = race_teams(teams, pace, _require_same_tokens)
    rows: list[Row] = [
        {
            "Runs on": name,
            "Tokens a second": Figure(1 / statistics.median(own)),
            "Of two threads": Figure(
                _ratio(seconds[_TWO_THREADS], own),
                SHARE,
                at_least=_DECODE_TARGET if "ranks" in name else None,
            ),
        }
        for name, own in seconds.items()
    ]
    note = f"SmolLM2-135M in bfloat16. All decode the same {NEW_TOKENS} tokens after {PROMPT_TOKENS}."
    return Table("Decoding under tensor parallelism", note, rows)


def _shoal(work: str, where: str) -> Team:
    return team_of("benchmarks.tensor_parallel.shoal_job", work, where, on_mpi=where == "mpi")


def _ratio(theirs: list[float], ours: list[float]) -> float:
    """The machine's speed drifts, so it is taken within each round."""
    return statistics.median(a / b for a, b in zip(theirs, ours))


def _require_exact(answers: Mapping[str, Any]) -> None:
    if wrong := [name for name, exact in answers.items() if not exact]:
        raise SystemExit(f"wrong answers from: {', '.join(wrong)}")


def _require_same_tokens(answers: Mapping[str, Any]) -> None:
    _require_exact({name: tokens == answers[_TWO_THREADS] for name, tokens in answers.items()})
