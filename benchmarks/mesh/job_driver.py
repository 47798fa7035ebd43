"""Racing teams of processes, whose leaders take a turn when they are told to."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.timing import Pace
from shoal.mesh.bootstrap.launch import mpiexec
from shoal.system.network_namespace import loopback_only

Team = list[tuple[list[str], Mapping[str, str]]]
"""The command and the environment of each process. The first takes a turn for each line that it reads."""


def team_of(module: str, *arguments: str, on_mpi: bool = False) -> Team:
    """One process, or two under MPI."""
    command = [sys.executable, "-m", module, *arguments]
    if not on_mpi:
        return [(command, os.environ)]
    command, environment = mpiexec(2, command)
    return [(loopback_only(command), environment)]


def race_teams(
    teams: Mapping[str, Team], pace: Pace, check: Callable[[dict[str, Any]], object]
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Each team's seconds for one piece of work in each round, and all that it reported.

    `check` is given their answers first.
    """
    with contextlib.ExitStack() as stack:
        leaders = {}
        for name, team in teams.items():
            for command, environment in reversed(team):
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                leaders[name] = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(_dismiss, leaders[name])
        check({name: _turn(leader)["answer"] for name, leader in leaders.items()})
        names = list(leaders)
        turns: dict[str, list[Any]] = {name: [] for name in names}
        for number in range(pace.rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                turns[name].append(_turn(leaders[name]))
    return {name: [turn["seconds"] for turn in turns[name]] for name in names}, turns


def _turn(leader: subprocess.Popen[str]) -> Any:
    assert leader.stdin and leader.stdout
    print(file=leader.stdin, flush=True)
    while not (line := leader.stdout.readline()).startswith("{"):
        if not line:
            raise SystemExit(f"{leader.args!r} ended early")
    return json.loads(line)


def _dismiss(leader: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError):
        print("stop", file=leader.stdin, flush=True)
