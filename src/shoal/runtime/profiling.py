"""Inspects and profiles a Program: its kernel launches, their generated code, and their run times."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.backends.base import KernelReport
from shoal.ir import Graph, Node
from shoal.runtime.program import Program


class TimedKernel(NamedTuple):
    kernel: KernelReport
    seconds: float


def optimised_graph(program: Program) -> Graph:
    return program._executable.graph


def kernels(program: Program, sizes: Mapping[str, int]) -> list[KernelReport]:
    """The kernel launches of a run, in order. A graph with host ops has no fixed order, and lists none."""
    return program._executable.kernels(sizes)


def host_ops(program: Program) -> list[Node]:
    """The nodes that the program's device leaves to the host."""
    return program._executable.host_ops()


def code(program: Program, form: str) -> dict[str, str]:
    """The source of each distinct kernel, by name. `Executable.code` lists the forms."""
    return program._executable.code(form)


def time_run(program: Program, inputs: Mapping[str, Any]) -> float:
    """Run the program once, and return the seconds that it took."""
    started = time.perf_counter()
    program.run(inputs)
    return time.perf_counter() - started


def time_kernels(program: Program, inputs: Mapping[str, Any], runs: int) -> list[TimedKernel]:
    """Each kernel launch with its median time over `runs` runs. The runs are real, so they update state."""

    def measure() -> list[TimedKernel]:
        arrays, sizes = program._check_inputs(inputs)
        if not (reports := kernels(program, sizes)):
            return []
        rounds = [program._executable.time_kernels(arrays, sizes) for _ in range(runs)]
        return list(map(TimedKernel, reports, np.median(rounds, axis=0).tolist()))

    return program._call_locked("timing the kernels", measure)


def chrome_trace(profile: Sequence[TimedKernel]) -> dict[str, Any]:
    """A profile in Chrome's Trace Event format, with the launches laid end to end. Times are microseconds."""
    events, start = [], 0.0
    for kernel, seconds in profile:
        span = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": seconds * 1e6}
        events.append({"name": " ".join(kernel.ops) or "copy", **span, "args": kernel._asdict()})
        start += seconds * 1e6
    return {"traceEvents": events, "displayTimeUnit": "ms"}
