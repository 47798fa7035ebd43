"""The `pytorch` suite: `torch.compile` on Shoal against Inductor and eager mode, each in a fresh process."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

from benchmarks.fresh_process import fresh_process
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.pytorch import worker
from benchmarks.report import ERROR, RATIO, Metric, Row, Table, milliseconds
from benchmarks.timing import TimingConfig, check_outputs, time_interleaved

_EAGER, _INDUCTOR = "Eager", "Inductor"
_BACKENDS = {_EAGER: None, _INDUCTOR: "inductor", SHOAL: "shoal"}
_MAX_ROUNDS = 5
_MIN_GENERATION_SPEEDUP = 1.2


def run(config: TimingConfig, cases: Iterable[str] = tuple(worker.CASES)) -> Iterator[Table]:
    """Yield tables of run times and cold compile times. A quick run skips Inductor, which compiles slowly."""
    rows = [_bench_case(name, config) for name in cases]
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


def _bench_case(case: str, config: TimingConfig) -> tuple[Row, Row]:
    backends = [backend for backend in _BACKENDS if backend != _INDUCTOR or not config.quick]
    with contextlib.ExitStack() as stack:
        steps, cold, outputs = {}, {}, {}
        for backend in backends:
            caches, process = stack.enter_context(tempfile.TemporaryDirectory()), fresh_process()
            started = stack.enter_context(process).submit(
                worker.start, case, _BACKENDS[backend], caches, config.quick
            )
            cold[backend], outputs[backend] = started.result()
            steps[backend] = functools.partial(_step, process)
        errors = check_outputs(outputs, outputs[_EAGER])
        seconds = time_interleaved(steps, config._replace(rounds=min(config.rounds, _MAX_ROUNDS)))
    speed: Row = {"Work": case, **milliseconds(seconds), "Error": Metric(errors[SHOAL], ERROR)}
    compiling: Row = {
        "Work": case,
        **{backend: Metric(cold[backend]) for backend in backends if backend != _EAGER},
    }
    target = _MIN_GENERATION_SPEEDUP if case == worker.GENERATION else None
    speed["Speed over eager"] = Metric(seconds[_EAGER] / seconds[SHOAL], RATIO, at_least=target)
    if _INDUCTOR in backends:
        ratio = seconds[_INDUCTOR] / seconds[SHOAL]
        speed["Speed over Inductor"] = Metric(ratio, RATIO, at_least=1, headline=f"{case}, over Inductor")
        compiling["Ratio"] = Metric(cold[SHOAL] / cold[_INDUCTOR], RATIO, at_most=1 / 3)
    return speed, compiling


def _step(process: Executor) -> None:
    process.submit(worker.step).result()
