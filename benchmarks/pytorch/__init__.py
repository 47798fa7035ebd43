"""`torch.compile` with Shoal against Inductor and eager mode, each in its own process with empty caches."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

from benchmarks.isolation import fresh_process
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.pytorch import worker
from benchmarks.report import ERROR, RATIO, Figure, Row, Table, milliseconds
from benchmarks.timing import Pace, check_answers, time_in_turns

_EAGER, _INDUCTOR = "Eager", "Inductor"
_BACKENDS = {_EAGER: None, _INDUCTOR: "inductor", SHOAL: "shoal"}
_MOST_ROUNDS = 5
_LEAST_GENERATION_SPEEDUP = 1.2


def run(pace: Pace, cases: Iterable[str] = tuple(worker.CASES)) -> Iterator[Table]:
    """Inductor takes a minute to compile, so a quick run leaves it out."""
    rows = [_race(name, pace) for name in cases]
    yield Table(
        "Through torch.compile",
        "Median milliseconds. A training step is forward, backward and PyTorch's fused AdamW. "
        "The error is the largest in any output or gradient that is checked, relative to eager mode's.",
        [speed for speed, _ in rows],
    )
    yield Table(
        "Cold compile times under torch.compile",
        "Seconds for the first call in a new process with empty caches, PyTorch's tracing included.",
        [cold for _, cold in rows],
    )


def _race(case: str, pace: Pace) -> tuple[Row, Row]:
    sides = [side for side in _BACKENDS if side != _INDUCTOR or not pace.quick]
    with contextlib.ExitStack() as stack:
        steps, cold, answers = {}, {}, {}
        for side in sides:
            caches, process = stack.enter_context(tempfile.TemporaryDirectory()), fresh_process()
            started = stack.enter_context(process).submit(
                worker.start, case, _BACKENDS[side], caches, pace.quick
            )
            cold[side], answers[side] = started.result()
            steps[side] = functools.partial(_step, process)
        errors = check_answers(answers, answers[_EAGER])
        seconds = time_in_turns(steps, pace._replace(rounds=min(pace.rounds, _MOST_ROUNDS)))
    speed: Row = {"Work": case, **milliseconds(seconds), "Error": Figure(errors[SHOAL], ERROR)}
    compiling: Row = {"Work": case, **{side: Figure(cold[side]) for side in sides if side != _EAGER}}
    least = _LEAST_GENERATION_SPEEDUP if case == worker.GENERATION else None
    speed["Speed over eager"] = Figure(seconds[_EAGER] / seconds[SHOAL], RATIO, at_least=least)
    if _INDUCTOR in sides:
        ratio = seconds[_INDUCTOR] / seconds[SHOAL]
        speed["Speed over Inductor"] = Figure(ratio, RATIO, at_least=1, headline=f"{case}, over Inductor")
        compiling["Ratio"] = Figure(cold[SHOAL] / cold[_INDUCTOR], RATIO, at_most=1 / 3)
    return speed, compiling


def _step(process: Executor) -> None:
    process.submit(worker.step).result()
