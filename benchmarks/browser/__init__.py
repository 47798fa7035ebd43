"""The `browser` suite: MiniLM in headless Chromium on one thread, against onnxruntime-web's Wasm build."""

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
from benchmarks.report import ERROR, RATIO, Metric, Row, Table, milliseconds
from benchmarks.timing import TimingConfig, check_outputs, time_interleaved
from shoal.runtime.program import Program

BASELINE = "onnxruntime-web"
SHAPES = [(1, 128), (1, 16), (3, 37), (8, 128)]

_WARM_UP_RUNS = 3
"""The untimed runs that let the browser's tiered JIT optimise the WebAssembly code first."""


def run(config: TimingConfig) -> Iterator[Table]:
    path = MINILM.onnx_path()
    with contextlib.ExitStack() as stack:
        browser = stack.enter_context(chromium())
        baseline = stack.enter_context(onnxruntime_web.open_tab(browser, path))
        executable = stack.enter_context(shoal_tab(browser)).compile(graph := sh.load(path))
        program, oracle = Program(graph, executable), onnx_runtimes.open_onnx_runtime(path)

        def time_shoal(inputs: Inputs) -> float:
            program.run(inputs)
            return executable.seconds

        rows: list[Row] = []
        for batch, length in SHAPES[: 1 if config.quick else None]:
            inputs = tokens(batch, length)
            errors = check_outputs(
                {SHOAL: program.run(inputs), BASELINE: baseline.run(inputs)}, oracle(inputs)
            )
            seconds = _time_in_browser(
                {SHOAL: functools.partial(time_shoal, inputs), BASELINE: baseline.time_again}, config
            )
            label = f"{MINILM.name}, {batch}x{length} tokens"
            headline = "" if rows else f"{label} in a browser, over {BASELINE}"
            speed = Metric(seconds[BASELINE] / seconds[SHOAL], RATIO, at_least=1, headline=headline)
            speedups = {f"Speed over {BASELINE}": speed, "Error": Metric(errors[SHOAL], ERROR, at_most=1e-4)}
            rows.append({"Model": label, **milliseconds(seconds), **speedups})
        yield Table(
            "In a browser",
            f"Median milliseconds for a run by the browser's clock, in Chromium {browser.version} "
            f"with one thread each, against {BASELINE} {onnxruntime_web.VERSION}. "
            "The time with the link is by the coordinator's clock, over loopback, with Playwright watching.",
            rows,
        )


def _time_in_browser(runners: dict[str, Callable[[], float]], config: TimingConfig) -> dict[str, float]:
    """Time runners that each return the browser's own timing. Also report Shoal's time with the network."""
    times: dict[str, list[float]] = {name: [] for name in runners}

    def recorded(name: str) -> Callable[[], None]:
        return lambda: times[name].append(runners[name]())

    for runner in [*runners.values()] * _WARM_UP_RUNS:
        runner()
    with_network = time_interleaved({name: recorded(name) for name in runners}, config)[SHOAL]
    seconds = {name: statistics.median(samples) for name, samples in times.items()}
    return seconds | {f"{SHOAL} with the link": with_network}
