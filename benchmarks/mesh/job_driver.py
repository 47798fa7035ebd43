"""Launches multi-process benchmark jobs, and times them in interleaved rounds by signalling each leader."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.timing import TimingConfig
from shoal.mesh.bootstrap.launch import mpiexec
from shoal.system.network_isolation import loopback_only

JobSpec = list[tuple[list[str], Mapping[str, str]]]
"""The command and environment of each process in a job. The first process is the leader, which runs one
round for each empty line on its standard input."""


def job_spec(module: str, *arguments: str, on_mpi: bool = False) -> JobSpec:
    """Describe a job that runs `python -m module`, as one process or as two MPI ranks."""
    command = [sys.executable, "-m", module, *arguments]
    if not on_mpi:
        return [(command, os.environ)]
    command, environment = mpiexec(2, command)
    return [(loopback_only(command), environment)]


def time_jobs(
    jobs: Mapping[str, JobSpec], config: TimingConfig, check: Callable[[dict[str, Any]], object]
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Time the jobs in interleaved rounds. Return each job's seconds per round, and its full JSON reports.

    Before any timing, `check` is called with every job's output from a warm-up round.
    """
    with contextlib.ExitStack() as stack:
        leaders = {}
        for name, job in jobs.items():
            for command, environment in reversed(job):
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                leaders[name] = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(_stop, leaders[name])
        check({name: _request_round(leader)["output"] for name, leader in leaders.items()})
        names = list(leaders)
        reports: dict[str, list[Any]] = {name: [] for name in names}
        for number in range(config.rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                reports[name].append(_request_round(leaders[name]))
    return {name: [report["seconds"] for report in reports[name]] for name in names}, reports


def _request_round(leader: subprocess.Popen[str]) -> Any:
    assert leader.stdin and leader.stdout
    print(file=leader.stdin, flush=True)
    while not (line := leader.stdout.readline()).startswith("{"):
        if not line:
            raise SystemExit(f"{leader.args!r} ended early")
    return json.loads(line)


def _stop(leader: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError):
        print("stop", file=leader.stdin, flush=True)
