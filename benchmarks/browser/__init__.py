"""MiniLM in headless Chromium, against onnxruntime-web's WebAssembly build. Each has one thread."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator

import shoal as sh
from benchmarks import onnx_runtimes
from benchmarks.browser import onnxruntime_web
from benchmarks.browser.chromium_tab import chromium, shoal_tab
from benchmarks.onnx_runtimes import SHOAL, Inputs
from benchmarks.pretrained_models import MINILM, tokens
from benchmarks.report import ERROR, RATIO, Figure, Row, Table, milliseconds
from benchmarks.timing import Pace, check_answers, time_in_turns
from shoal.runtime.program import Program

PEER = "onnxruntime-web"
SHAPES = [(1, 128), (1, 16), (3, 37), (8, 128)]

_WARM_UP_RUNS = 3
"""A browser optimises the code that has run for a while."""


def run(pace: Pace) -> Iterator[Table]:
    path = MINILM.onnx_path()
    with contextlib.ExitStack() as stack:
        browser = stack.enter_context(chromium())
        rival = stack.enter_context(onnxruntime_web.opened(browser, path))
        executable = stack.enter_context(shoal_tab(browser)).compile(graph := sh.load(path))
        program, oracle = Program(graph, executable), onnx_runtimes.open_onnx_runtime(path)

        def time_shoal(inputs: Inputs) -> float:
            program.run(inputs)
            return executable.seconds

        rows: list[Row] = []
        for batch, length in SHAPES[: 1 if pace.quick else None]:
            inputs = tokens(batch, length)
            errors = check_answers({SHOAL: program.run(inputs), PEER: rival.answer(inputs)}, oracle(inputs))
            seconds = _race({SHOAL: functools.partial(time_shoal, inputs), PEER: rival.time_again}, pace)
            label = f"{MINILM.name}, {batch}x{length} tokens"
            headline = "" if rows else f"{label} in a browser, over {PEER}"
            speed = Figure(seconds[PEER] / seconds[SHOAL], RATIO, at_least=1, headline=headline)
            verdict = {f"Speed over {PEER}": speed, "Error": Figure(errors[SHOAL], ERROR, at_most=1e-4)}
            rows.append({"Model": label, **milliseconds(seconds), **verdict})
        yield Table(
            "In a browser",
            f"Median milliseconds for a run by the browser's clock, in Chromium {browser.version} "
            f"with one thread each, against {PEER} {onnxruntime_web.VERSION}. "
            "The time with the link is by the coordinator's clock, over loopback, with Playwright watching.",
            rows,
        )


def _race(contestants: dict[str, Callable[[], float]], pace: Pace) -> dict[str, float]:
    """Each contestant returns its own time."""
    times: dict[str, list[float]] = {name: [] for name in contestants}

    def recorded(name: str) -> Callable[[], None]:
        return lambda: times[name].append(contestants[name]())

    for contestant in [*contestants.values()] * _WARM_UP_RUNS:
        contestant()
    linked = time_in_turns({name: recorded(name) for name in contestants}, pace)[SHOAL]
    seconds = {name: statistics.median(each) for name, each in times.items()}
    return seconds | {f"{SHOAL} with the link": linked}
