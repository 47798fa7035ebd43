"""Compares the cost model's predicted run times with measured ones, on one CPU device."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator

import shoal as sh
from benchmarks import THREADS
from benchmarks.onnx_runtimes import Inputs
from benchmarks.planning.llm_workload import language_model, step_inputs
from benchmarks.pretrained_models import MINILM, RESNET, VIT, image, tokens
from benchmarks.report import PERCENT, Metric, Row, Table
from benchmarks.timing import TimingConfig, time_interleaved
from shoal.plan.cost.calibration import calibrate
from shoal.plan.cost.hardware import Cluster
from shoal.plan.planner import plan
from shoal.runtime.inputs import check_inputs

_MAX_ERROR = 0.25


def predictions(config: TimingConfig) -> Table:
    session = sh.Session("cpu", THREADS)
    cases: dict[str, tuple[sh.Graph, sh.Program, Inputs]] = {}
    for name, graph, feeds in _models(config):
        program = session.compile(graph)
        cases |= {f"{name}, {label}": (graph, program, inputs) for label, inputs in feeds.items()}
    runs = {name: functools.partial(program.run, inputs) for name, (_, program, inputs) in cases.items()}
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _round in range(config.rounds):
        cluster = Cluster((calibrate(session),))
        for name, measured in time_interleaved(runs, config._replace(rounds=1)).items():
            graph, _, inputs = cases[name]
            chosen = plan(graph, cluster, check_inputs(graph, inputs)[1]).chosen
            rounds[name].append((chosen.latency_seconds or 0, measured))
    return Table(
        "Predicted times",
        "Median milliseconds for a run. Each round calibrates afresh, since the machine's speed drifts, and "
        "the error is that of the median of the rounds' ratios. Calibration runs none of these models.",
        [_row(name, pairs) for name, pairs in rounds.items()],
    )


def _row(name: str, pairs: list[tuple[float, float]]) -> Row:
    predicted, measured = map(statistics.median, zip(*pairs))
    error = abs(statistics.median(guess / truth for guess, truth in pairs) - 1)
    return {
        "Model": name,
        "Predicted": Metric(predicted * 1e3),
        "Measured": Metric(measured * 1e3),
        "Error": Metric(error, PERCENT, at_most=_MAX_ERROR),
    }


def _models(config: TimingConfig) -> Iterator[tuple[str, sh.Graph, dict[str, Inputs]]]:
    texts = {
        f"{b}x{n} tokens": tokens(b, n) for b, n in ((1, 7), (1, 16), (3, 37), (1, 128), (5, 101), (8, 128))
    }
    yield MINILM.name, sh.load(MINILM.onnx_path()), texts
    if config.quick:
        return
    for model in (VIT, RESNET):
        yield model.name, sh.load(model.onnx_path()), {"one image": image()}
    for format in ("BF16", "Q8_0", "Q4_K_M", "Q4_0"):
        feeds = {"256 tokens": step_inputs(256, 0), "the next token": step_inputs(1, 256)}
        yield f"SmolLM2-135M {format}", language_model(format), feeds
